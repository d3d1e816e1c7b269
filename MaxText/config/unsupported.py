"""MaxText's keys that this project does not implement: accepted at their defaults, and never silently otherwise."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import yaml

from MaxText.config.bounded_yaml import YamlLoader, check_bounds
from MaxText.config.schema import SECTION_OF
from MaxText.config.sections.values import is_nothing
from MaxText.config.sources import Layer, Setting, base_layer
from MaxText.system.errors import UsageError
from MaxText.system.log import warn
from MaxText.system.phrases import suggest

MOST_PROBLEMS = 50  # in one error: finding a hint for each takes time
# Values of keys that work. They choose a profiler, or another way to the same attention, that is not here.
IDLE_VALUES = {"profiler": ("nsys",), "context_parallel_strategy": ("ulysses", "usp")}
_TRUTH = {"true": 1.0, "yes": 1.0, "on": 1.0, "false": 0.0, "no": 0.0, "off": 0.0}


@dataclass(frozen=True)
class Group:
  status: Literal["no effect", "refused"]
  reason: str
  defaults: dict[str, Any]
  about_data: bool = False  # such keys cannot change a run that reads no data


@functools.cache
def groups() -> list[Group]:
  """Those of unsupported.yml, without the keys that a family has come to implement."""
  found = []
  for entry in yaml.load(Path(__file__).with_name("unsupported.yml").read_bytes(), YamlLoader):
    entry["defaults"] = {key: value for key, value in entry["defaults"].items() if key not in SECTION_OF}
    if entry["defaults"]:
      found.append(Group(**entry))
  return found


@functools.cache
def keys() -> dict[str, Group]:
  return {name: group for group in groups() for name in group.defaults}


def _comparable(value: Any, is_item: bool = False) -> Any:
  """The same result for every spelling of a value, typed or as text."""
  if isinstance(value, str) and value.startswith(("[", "{")) and not is_item:
    try:
      check_bounds(value)
      value = yaml.load(value, yaml.BaseLoader)
    except (ValueError, yaml.YAMLError):
      return value
  if isinstance(value, dict):
    return {name: _comparable(item, is_item=True) for name, item in value.items()} or None
  if isinstance(value, list):
    return [_comparable(item, is_item=True) for item in value] or None
  if is_nothing(value):
    return None
  try:
    return float(_TRUTH.get(str(value).lower(), value))
  except ValueError:
    return value


def _hint(name: str) -> str:
  group = [key for key in SECTION_OF if key.startswith(name.partition(".")[0] + ".")]
  if group:
    return f" Those of its group are {', '.join(group)}."
  dotted = [key for key in SECTION_OF if key.endswith(f".{name}")]
  return suggest(dotted[0] if dotted else name, [*SECTION_OF, *keys()]) or " `python -m MaxText keys` lists them."


def refuse_unknown(settings: Layer) -> None:
  unknown = [setting for name, setting in settings.items() if name not in SECTION_OF and name not in keys()]
  lines = [f"{setting} is not a known key.{_hint(setting.key)}" for setting in unknown[:MOST_PROBLEMS]]
  if lines:
    raise UsageError("\n".join(lines))


def without_idle_values(settings: Layer) -> tuple[Layer, list[Setting]]:
  """The settings with the default in place of each of IDLE_VALUES, and those that had one."""
  idle = [settings[key] for key, values in IDLE_VALUES.items() if settings[key].value in values]
  return settings | {setting.key: base_layer()[setting.key] for setting in idle}, idle


def screen(settings: Sequence[Setting], reads_text: bool) -> None:
  """Refuses or warns of those of these unsupported keys and idle values that are not at their defaults."""
  without_effect = []
  refused = []
  for setting in settings:
    if setting.key in IDLE_VALUES:
      without_effect.append(str(setting))
      continue
    group = keys()[setting.key]
    default = group.defaults[setting.key]
    if _comparable(setting.value) == _comparable(default):
      continue
    if group.status == "no effect" or (group.about_data and not reads_text):
      without_effect.append(str(setting))
    else:
      refused.append(f"{setting} is not supported. {group.reason} Remove it, or leave it at {default!r}.")

  if refused:
    raise UsageError("\n".join(refused))
  if without_effect:
    warn(f"no effect here: {', '.join(without_effect)}. The config reference says why.")
