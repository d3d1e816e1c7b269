"""Reads settings, still as text, from YAML files, the command line and the environment."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from MaxText.hardware.host import expand
from MaxText.messages import Refusal, first_line

YamlLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
SECRET_KEYS = ("hf_access_token",)

_PACKAGE = Path(__file__).resolve().parents[1]
# A checkout made without symbolic links has the configs only beside the package.
CONFIGS = (_PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs").resolve()
_PACKAGED_PREFIXES = ("configs/", "MaxText/configs/", "src/MaxText/configs/")


@dataclass(frozen=True)
class Setting:
  key: str
  value: Any  # text, or lists and dicts of text
  origin: str
  by_user: bool = True
  item_origins: tuple[str, ...] = ()  # of a list in a file

  def __str__(self) -> str:
    # The value of a misspelt secret key is still a secret.
    text = "***" if self.key.endswith("_token") else str(self.value)
    return f"{self.key}={text if len(text) <= 200 else text[:200] + '...'} ({self.origin})"


Layer = dict[str, Setting]


def find_config(name: str) -> Path:
  path = expand(name)
  if path.is_file():
    return path
  for prefix in _PACKAGED_PREFIXES:
    relative = path.as_posix().removeprefix(prefix)
    if relative != path.as_posix() and (CONFIGS / relative).is_file():
      return CONFIGS / relative
  raise Refusal(f"The config file {name} does not exist. Name a YAML file, or leave it out to use configs/base.yml.")


def _packaged_name(path: Path) -> str | None:
  """The name of the packaged config that this file is, or is an exact copy of."""
  if path.resolve().parent == CONFIGS / "models":
    return f"configs/models/{path.name}"
  twin = CONFIGS / path.name
  is_twin = path.name in ("base.yml", "quickstart.yml") and path.read_bytes() == twin.read_bytes()
  return f"configs/{path.name}" if is_twin else None


def _plain(node: yaml.Node, depth: int = 0) -> Any:
  if depth > 8:
    raise yaml.MarkedYAMLError(problem="this value is nested too deeply", problem_mark=node.start_mark)
  if isinstance(node, yaml.SequenceNode):
    return [_plain(item, depth + 1) for item in node.value]
  if isinstance(node, yaml.MappingNode):
    return {str(name.value): _plain(item, depth + 1) for name, item in node.value}
  return "" if node.tag.endswith(":null") else node.value


def read_yaml(path: Path) -> Layer:
  try:
    packaged = _packaged_name(path)
    root = yaml.compose(path.read_bytes(), YamlLoader)
    if root is not None and not isinstance(root, yaml.MappingNode):
      raise Refusal(f"{path}:{root.start_mark.line + 1}: a config is made of `key: value` lines.")
    layer: Layer = {}
    for name, value in root.value if root else ():
      items = value.value if isinstance(value, yaml.SequenceNode) else ()
      origin, *item_origins = (f"{packaged or path}:{node.start_mark.line + 1}" for node in (name, *items))
      setting = Setting(str(name.value), _plain(value), origin, not packaged, tuple(item_origins))
      if setting.key in layer:
        raise Refusal(f"{setting} is a duplicate of {layer[setting.key]}. Keep one of them.")
      layer[setting.key] = setting
    return layer
  except yaml.MarkedYAMLError as error:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    raise Refusal(f"{path}:{line}: not valid YAML: {error.problem}.") from None
  except (yaml.YAMLError, OSError) as error:
    raise Refusal(f"Cannot read {path} as UTF-8 YAML: {first_line(error)}.") from None


def read_yaml_chain(path: Path, children: tuple[Path, ...] = ()) -> list[Layer]:
  """The file and its `base_config` ancestors, oldest first."""
  layer = read_yaml(path)
  parent = layer.pop("base_config", None)
  if parent is None or not parent.value:
    return [layer]
  name = str(parent.value)
  packaged = [name.removeprefix(prefix) for prefix in _PACKAGED_PREFIXES]
  places = [path.parent / expand(name), *(CONFIGS / relative for relative in packaged)]
  found = next((place for place in places if place.is_file()), None)
  if found is None:
    raise Refusal(f"{parent} is neither beside that file nor among the packaged configs. Correct the path.")
  children = (*children, path.resolve())
  if found.resolve() in children:
    cycle = " -> ".join(file.name for file in (*children, found))
    raise Refusal(f"{parent} makes a cycle: {cycle}. Remove one base_config.")
  return [*read_yaml_chain(found, children), layer]


def read_arguments(arguments: Sequence[str]) -> tuple[str | None, Layer]:
  """The config path, if the first argument is one, and the `key=value` overrides."""
  has_path = bool(arguments) and ("=" not in arguments[0] or os.path.isfile(arguments[0]))
  has_path = has_path and not arguments[0].startswith("-")
  layer: Layer = {}
  for argument in arguments[has_path:]:
    name, equals, value = argument.partition("=")
    if not equals or not name or name.startswith("-"):
      raise Refusal(
        f"Cannot read the argument {name!r}. Give an optional YAML file first, then key=value pairs, "
        "without dashes or spaces around the =."
      )
    # Scripts pass key='""' for an empty value, and repeat a key to override it: the last one wins.
    layer[name] = Setting(name, "" if value in ('""', "''") else value, "command line")
  return (arguments[0] if has_path else None), layer


def read_environment(keys: Collection[str]) -> Layer:
  """`M_<KEY>` variables. Other programs use the prefix too, so only names of keys count."""
  return {
    name[2:].lower(): Setting(name[2:].lower(), value, f"environment variable {name}")
    for name, value in os.environ.items()
    if name.startswith("M_") and name[2:].lower() in keys
  }
