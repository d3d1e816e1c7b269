"""Layers the sources of settings in MaxText's order, and parses the result into a Config."""

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from MaxText.config import resolve, unsupported, unused, validation
from MaxText.config.copies import warn_of_values_read_as_auto, without_copied_defaults
from MaxText.config.hf import architecture
from MaxText.config.parsing import parse, parse_sections
from MaxText.config.schema import SECTION_OF, Command, Config
from MaxText.config.sources import (
  CONFIGS,
  Layer,
  Origin,
  OriginKind,
  Setting,
  find_config,
  read_arguments,
  read_environment,
  read_yaml,
  read_yaml_chain,
)
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository
from MaxText.system.log import warn
from MaxText.system.parts import name_of
from MaxText.system.phrases import suggest

ALIASES = {"learning_rate_final_fraction": "cosine_learning_rate_final_fraction"}
_RULES = "logical_axis_rules"
_NAMES_MODEL_OR_DATA = re.compile(
  r"model_name|model_class|decoder_block|base_.*_dim|base_num_.*|global_parameter_scale|load_.*_path|hf_model_path"
  r"|dataset_type|(eval_)?dataset_(path|name)|hf_(path|.*_files)|grain_.*_(files|path)"
)


def preset_names() -> list[str]:
  return sorted(path.stem for path in (CONFIGS / "models").glob("*.yml"))


@functools.cache
def default_rules() -> tuple[validation.Rule, ...]:
  return parse(read_yaml(CONFIGS / "base.yml")[_RULES])


def _flatten(layers: Sequence[Layer]) -> Layer:
  return {
    ALIASES.get(name, name): replace(setting, key=ALIASES.get(name, name))
    for layer in layers
    for name, setting in layer.items()
  }


def _read_overrides(arguments: Layer) -> Layer:
  if not any(name.startswith("M_") for name in os.environ):
    return arguments
  environment = read_environment({*SECTION_OF, *ALIASES, *unsupported.keys()})
  for name in os.environ:
    if name.startswith("M_") and name[2:].lower() not in environment and (hint := suggest(name[2:], SECTION_OF)):
      warn(f"the environment variable {name} names no key.{hint}")
  for name in environment.keys() & arguments.keys():
    raise UsageError(f"{arguments[name]} is also given as {environment[name]}. Set it in one place.")
  return environment | arguments


def _parts_layer(parts: Mapping[str, object], overrides: Layer) -> Layer:
  origin = Origin(OriginKind.COMMAND_LINE, "argument of fit")
  layer = {key: Setting(key, name_of(part), origin, part=part) for key, part in parts.items()}
  for key in layer.keys() & overrides.keys():
    raise UsageError(f"{overrides[key]} is also given as {layer[key]}. Set it in one place.")
  return layer


def _quickstart_layer(given: Layer, own_yaml: bool, command: Command) -> Layer:
  forced = parse(given["quickstart"]) if "quickstart" in given else None
  named = own_yaml or any(_NAMES_MODEL_OR_DATA.fullmatch(name) for name in given)
  if not (command == "train" and not named if forced is None else forced):
    return {}
  layer = read_yaml(CONFIGS / "quickstart.yml")
  if any(name.startswith("ici_") and setting.origin.is_users for name, setting in given.items()):
    return {name: setting for name, setting in layer.items() if not name.startswith("ici_")}
  return layer


def _preset_layer(settings: Layer, files: Layer, overrides: Layer) -> Layer:
  chosen = settings["model_name"]
  name = parse(chosen)
  if name == "default":
    return {}
  if name.startswith("hf:"):
    token = parse(settings["hf_access_token"]).get_secret_value()
    keys = architecture.to_keys(Repository(name[3:], str(chosen), token).config(), str(chosen))
    origin = Origin(OriginKind.PRESET, f"config.json of {name[3:]}")
    preset = {key: Setting(key, value, origin) for key, value in keys.items()}
  elif name in preset_names():
    preset = read_yaml(CONFIGS / "models" / f"{name}.yml")
  else:
    hint = f" For a Hugging Face model, write model_name=hf:{name}." if "/" in name else suggest(name, preset_names())
    raise UsageError(f"{chosen} is not one of the presets.{hint}\nThe presets: default, {', '.join(preset_names())}.")

  def changes(layer: Layer) -> list[Setting]:
    shared = [key for key in layer if key in preset and key != _RULES]
    return [
      layer[key] for key in shared if layer[key].value != preset[key].value and parse(layer[key]) != parse(preset[key])
    ]

  if (changed := changes(overrides)) and not parse(settings["override_model_config"]):
    lines = [f"{setting} changes the preset's {preset[setting.key]}." for setting in changed]
    raise UsageError("\n".join([*lines, "Add override_model_config=true if you mean it."]))
  if lost := [str(setting) for setting in changes(files) if setting.key not in overrides]:
    warn(
      f"the preset {name} wins over {', '.join(lost)}. "
      "To change a preset's key, give it on the command line with override_model_config=true."
    )
  return preset


def _merge_rules(files: Sequence[Layer], preset: Layer, overrides: Layer, replace_all: bool) -> Setting:
  """The user's YAML states the whole list. A preset or an override replaces only the rules of the names it mentions."""
  rules: list[tuple[validation.Rule, Origin]] = []
  setting = files[0][_RULES]
  for layer in (layer for layer in (*files, preset, overrides) if _RULES in layer):
    new = layer[_RULES]
    added = list(zip(parse(new), new.item_origins or itertools.repeat(new.origin)))
    if new.origin.is_users and (replace_all or layer is not overrides):
      rules, setting = added, new
    elif not (replace_all and setting.origin.is_users):
      names = {name for (name, _), _ in added}
      rules = [*((rule, origin) for rule, origin in rules if rule[0] not in names), *added]
      setting = new if new.origin.is_users else setting
  return replace(setting, value=[rule for rule, _ in rules], item_origins=tuple(origin for _, origin in rules))


def _typed(settings: Layer, arguments: Sequence[str], command: Command, has_own_data: bool) -> Config:
  sections = parse_sections(settings)
  first = Config(**sections, settings=settings, arguments=tuple(arguments), command=command, has_own_data=has_own_data)
  settings = settings | resolve.following(first)
  return replace(first, **parse_sections(settings), settings=settings)


def with_settings(
  config: Config, values: Mapping[str, Any], place: str, kind: OriginKind = OriginKind.DERIVED
) -> Config:
  """The same config with some keys changed. Messages cite `place` as their origin."""
  changed = {name: resolve.without_auto(Setting(name, value, Origin(kind, place))) for name, value in values.items()}
  return _typed({**config.settings, **changed}, config.arguments, config.command, config.has_own_data)


def to_arguments(overrides: Mapping[str, object]) -> list[str]:
  """As they would be typed."""

  def text(value: object) -> str:
    return (
      f"{value:.10g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
    )

  return [f"{key}={text(value)}" for key, value in overrides.items()]


def load_config(
  arguments: Sequence[str],
  command: Command = "train",
  parts: Mapping[str, object] | None = None,
  has_own_data: bool = False,
) -> Config:
  """Reads a command line: an optional YAML path, then `key=value` overrides. `parts` are objects in place of names."""
  path, overrides = read_arguments(arguments)
  overrides = _flatten([_read_overrides(overrides)])
  overrides |= _parts_layer(parts or {}, overrides)
  base = read_yaml(CONFIGS / "base.yml")
  chain = read_yaml_chain(find_config(path)) if path else []
  own = [layer for layer in chain if not layer or any(setting.origin.is_users for setting in layer.values())]
  # A packaged file in the chain: base.yml lies below everything anyway, and quickstart.yml is layered by its own key.
  packaged = [layer for layer in chain if layer not in own and layer != base]
  written = _flatten(own)
  own = without_copied_defaults(own, base)

  given = _flatten([*packaged, *own, overrides])
  quickstart = _quickstart_layer(given, bool(own) or has_own_data, command)
  files = [base, quickstart, *(layer for layer in packaged if "quickstart" not in layer), *own]

  unsupported.refuse_unknown(given)
  preset = _preset_layer(_flatten([*files, overrides]), _flatten(own), overrides)
  settings = _flatten([*files, preset, overrides])
  settings[_RULES] = _merge_rules(files, preset, overrides, parse(settings["override_logical_axis_rules"]))
  settings = resolve.filled_in(settings, base)

  reads_text = command in ("train", "prepare_data", "evaluate") and settings["dataset_type"].value != "synthetic"
  if has_own_data:
    reads_text = parse(settings["eval_interval"]) > 0
  unsupported.screen([setting for name, setting in settings.items() if name not in SECTION_OF], reads_text)
  config = _typed(settings, arguments, command, has_own_data)
  user_rules = [(layer[_RULES], parse(layer[_RULES])) for layer in (*own, overrides) if _RULES in layer]
  validation.check_rule_axes(config, user_rules, known=default_rules())
  if not config.model.is_custom:
    validation.check_rule_names(config)
  validation.check(config, command, reads_text)
  warn_of_values_read_as_auto(config, {key: written[key] for key in written if key not in given and key not in preset})
  unused.warn_of_unused_keys(config, differs=lambda name: config[name] != parse(base[name]))
  return config
