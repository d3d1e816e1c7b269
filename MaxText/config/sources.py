"""Reads settings, still as text, from YAML files, the command line and the environment."""

import enum
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from MaxText.config.bounded_yaml import MOST_CHARACTERS, Unbounded, YamlLoader, check_bounds
from MaxText.config.maxtext.config_paths import packaged
from MaxText.system.errors import UsageError, first_line
from MaxText.system.file_kinds import RUN_CONFIG_HEADING
from MaxText.system.hardware.host import expand
from MaxText.system.parts import import_part
from MaxText.system.problems import Problems

SECRET_KEYS = ("hf_access_token",)
MOST_FILES_IN_A_CHAIN = 100
GROUPS = ("lora", "dpo", "teacher")  # of dotted keys, which YAML may nest
# These lines begin the second and the third part of a run's config.yml.
PRESET_PART = "# --- What model_name brings. To change one, move it up and set override_model_config."
REST_PART = "# --- The rest: defaults, and what followed from other keys."

_PACKAGE = Path(__file__).resolve().parents[1]
# A checkout made without symbolic links has the configs only beside the package.
CONFIGS = (_PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs").resolve()
_QUOTED = re.compile(r"'(?:[^'\n]|'')*'" + r'|"(?:[^"\\\n]|\\.)*"')
_DEFAULTS = ("base.yml", "quickstart.yml", "quickstart_recipe.yml")
# How the SHA-256 of each earlier release's base.yml starts. An exact copy of one stands for today's.
_EARLIER_BASES = (
  "391b4e1b32f77699179bcf7599741e4f",
  "3b095ed2cd9781f34032b9055f1b9e5f",
  "67bf76e91fa05e6d4f6eeeda2d4657ee",
  "113cbcb82871337af85f9837111a4bfa",
  "c07df04c1764e2b2a4663ab44341d49a",
  "7411c1f9ac979ae94f2db7e3c3fc9ee2",
)


class OriginKind(enum.Enum):
  DEFAULT = enum.auto()  # configs/base.yml, configs/quickstart.yml, or one of MaxText's
  PRESET = enum.auto()  # or a Hugging Face model's config.json
  FILE = enum.auto()
  ENVIRONMENT = enum.auto()
  COMMAND_LINE = enum.auto()
  PLANNER = enum.auto()
  CHECKPOINT = enum.auto()
  DERIVED = enum.auto()  # from other keys


@dataclass(frozen=True)
class Origin:
  """Where a setting came from."""

  kind: OriginKind
  place: str  # for messages only
  is_given: bool = False  # in the first part of a run's config.yml

  def __str__(self) -> str:
    return self.place

  @property
  def is_users(self) -> bool:
    """The planner's choices count too, since they stand for words on the command line."""
    return self.kind in (OriginKind.FILE, OriginKind.ENVIRONMENT, OriginKind.COMMAND_LINE, OriginKind.PLANNER)


COMMAND_LINE = Origin(OriginKind.COMMAND_LINE, "command line")


@dataclass(frozen=True)
class Setting:
  """A key as it was written, and where. Its text cites it in messages."""

  key: str
  value: Any  # text, or lists and dicts of text
  origin: Origin
  item_origins: tuple[Origin, ...] = ()  # of a list in a file
  is_auto: bool = False  # it was left to us, and `value` is what that came to
  part: Any = field(default=None, compare=False)  # the object that `fit` was given, of which `value` is the name

  def load_part(self) -> Any:
    return import_part(self.value, str(self)) if self.part is None else self.part

  def __str__(self) -> str:
    # The value of a misspelt secret key is still a secret.
    text = "***" if self.key.lower().endswith("_token") else str(self.value)
    return f"{self.key}={text if len(text) <= 200 else text[:200] + '...'} ({self.origin})"


Layer = dict[str, Setting]


def find_config(name: str) -> Path:
  """The file itself, or the packaged config that MaxText has at that path."""
  path = expand(name)
  if os.path.isfile(path):
    return path
  ours = packaged(path.as_posix())
  if ours and os.path.isfile(CONFIGS / ours.config):
    return CONFIGS / ours.config
  if ours and ours.defaults:
    raise UsageError(
      f"The config file {name} does not exist. Of MaxText's own, only base.yml, sft.yml, dpo.yml and the presets in "
      "models/ are known here. Copy the file from MaxText, and name the copy. To keep MaxText's defaults, give its "
      f"base_config as {ours.package}/configs/base.yml."
    )
  raise UsageError(f"The config file {name} does not exist. Name a YAML file, or leave it out to use configs/base.yml.")


def _file_origin(path: Path, content: bytes) -> Origin:
  """An exact copy of a packaged config, under its name, is that config."""
  folder = path.resolve().parent
  if folder in (CONFIGS / "models", CONFIGS / "maxtext" / "rule_sets"):
    return Origin(OriginKind.PRESET, f"configs/{folder.relative_to(CONFIGS).as_posix()}/{path.name}")
  if folder == CONFIGS / "maxtext":
    return Origin(OriginKind.DEFAULT, f"configs/maxtext/{path.name}")
  if path.name in _DEFAULTS and content == (CONFIGS / path.name).read_bytes():
    return Origin(OriginKind.DEFAULT, f"configs/{path.name}")
  return Origin(OriginKind.FILE, str(path))


def _plain(node: yaml.Node) -> Any:
  if isinstance(node, yaml.SequenceNode):
    return [_plain(item) for item in node.value]
  if isinstance(node, yaml.MappingNode):
    return {str(_plain(name)): _plain(item) for name, item in node.value}
  return "" if node.tag.endswith(":null") else node.value


def _preset_part(content: bytes) -> range:
  """The lines of the second part of a run's config.yml, from 0. None for any other file."""
  lines = content.decode(errors="replace").splitlines()
  if lines[:1] != [RUN_CONFIG_HEADING] or PRESET_PART not in lines or REST_PART not in lines:
    return range(0)
  return range(lines.index(PRESET_PART), lines.index(REST_PART))


def _compose(path: Path) -> tuple[yaml.Node | None, Origin, range]:
  try:
    if path.stat().st_size > MOST_CHARACTERS:
      raise UsageError(f"{path} has more than {MOST_CHARACTERS:,} bytes, so it is no config. Name a YAML file of keys.")
    content = path.read_bytes()
    if path.name == "base.yml" and hashlib.sha256(content).hexdigest().startswith(_EARLIER_BASES):
      content = (CONFIGS / path.name).read_bytes()
    check_bounds(content)
    return yaml.compose(content, YamlLoader), _file_origin(path, content), _preset_part(content)
  except Unbounded as error:
    raise UsageError(f"{path}:{error.line}: {error}.") from None
  except yaml.MarkedYAMLError as error:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    raise UsageError(f"{path}:{line}: not valid YAML: {error.problem}.") from None
  except (yaml.YAMLError, OSError) as error:
    raise UsageError(f"Cannot read {path} as UTF-8 YAML: {first_line(error)}.") from None


def _entries(mapping: yaml.MappingNode, prefix: str = "") -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
  """Each key's dotted name, with the nodes of its name and its value."""
  for name, value in mapping.value:
    key = f"{prefix}{_plain(name)}"
    is_group = key.rpartition(".")[2] in GROUPS
    if is_group and isinstance(value, yaml.MappingNode):
      yield from _entries(value, f"{key}.")
    elif not is_group or _plain(value):  # an empty group sets nothing
      yield key, name, value


def read_yaml(path: Path) -> Layer:
  """The settings of one file, each with its line."""
  root, file, preset_part = _compose(path)
  if root is not None and not isinstance(root, yaml.MappingNode):
    raise UsageError(f"{path}:{root.start_mark.line + 1}: a config is made of `key: value` lines.")

  def origin(node: yaml.Node) -> Origin:
    line = node.start_mark.line
    kind = OriginKind.PRESET if line in preset_part else file.kind
    return Origin(kind, f"{file.place}:{line + 1}", is_given=line < preset_part.start)

  layer: Layer = {}
  for key, name, value in _entries(root) if root else ():
    items = value.value if isinstance(value, yaml.SequenceNode) else ()
    setting = Setting(key, _plain(value), origin(name), tuple(map(origin, items)))
    if setting.key in layer:
      raise UsageError(f"{setting} is a duplicate of {layer[setting.key]}. Keep one of them.")
    layer[setting.key] = setting
  return layer


@functools.cache
def base_layer() -> Layer:
  """The defaults, from configs/base.yml. All callers share the result, so none may change it."""
  return read_yaml(CONFIGS / "base.yml")


def _is_in_our_checkout(path: Path, within_configs: str) -> bool:
  """A path to its configs/ looks like one of MaxText's if the checkout's own folder has that name."""
  above_configs = path.absolute().parents[len(Path(within_configs).parts)]
  return os.path.isfile(path) and above_configs.resolve() == CONFIGS.parent != _PACKAGE


def maxtext_defaults(name: str, found: Path, folder: Path = Path()) -> list[Layer]:
  """The defaults that go with a config, if MaxText's path names it from `folder`, and `found` is our file for that."""
  ours = packaged(expand(name).as_posix())
  if (
    ours is None or found.resolve() != CONFIGS / ours.config or _is_in_our_checkout(folder / expand(name), ours.config)
  ):
    return []
  return [read_yaml(CONFIGS / file) for file in ours.defaults]


def read_yaml_chain(path: Path, children: tuple[Path, ...] = ()) -> list[Layer]:
  """The file and its `base_config` ancestors, oldest first."""
  layer = read_yaml(path)
  parent = layer.pop("base_config", None)
  if parent is None or not parent.value:
    return [layer]

  name = str(parent.value)
  ours = packaged(name)
  places = [path.parent / expand(name), CONFIGS / (ours.config if ours else name)]
  found = next(filter(os.path.isfile, places), None)
  if found is None:
    raise UsageError(f"{parent} is neither beside that file nor among the packaged configs. Correct the path.")

  children = (*children, path.resolve())
  if found.resolve() in children:
    cycle = " -> ".join(file.name for file in (*children, found))
    raise UsageError(f"{parent} makes a cycle: {cycle}. Remove one base_config.")
  if len(children) == MOST_FILES_IN_A_CHAIN:
    raise UsageError(f"{parent} makes a chain of more than {MOST_FILES_IN_A_CHAIN} files. Merge some of them.")
  return [*maxtext_defaults(name, found, path.parent), *read_yaml_chain(found, children), layer]


def _is_path(argument: str) -> bool:
  return not argument.startswith("-") and ("=" not in argument or os.path.isfile(argument))


def _unquoted(value: str) -> str:
  """MaxText reads a value as YAML, so its scripts pass quotes that the shell leaves in it."""
  if not _QUOTED.fullmatch(value):
    return value
  try:
    return str(yaml.load(value, yaml.BaseLoader))
  except yaml.YAMLError:  # a backslash that starts no escape
    return value


def read_arguments(arguments: Sequence[str], problems: Problems) -> tuple[str | None, Layer]:
  """The config path, if the first argument is one, and the `key=value` overrides."""
  path = None
  if arguments and _is_path(arguments[0]):
    path, *arguments = arguments

  layer: Layer = {}
  for previous, argument in itertools.pairwise(["", *arguments]):
    name, equals, value = argument.partition("=")
    if not equals or not name or name.startswith("-"):
      shown = "***" if previous.lower().endswith("_token=") else name  # a secret, after a stray space
      problems.add(
        f"Cannot read the argument {shown!r}. Give an optional YAML file first, then key=value pairs, "
        "without dashes or spaces around the =."
      )
      continue
    # Scripts repeat a key to override it: the last one wins.
    layer[name] = Setting(name, _unquoted(value), COMMAND_LINE)
  return path, layer


def read_environment(keys: Collection[str]) -> Layer:
  """`M_<KEY>` variables. Other programs use the prefix too, so only names of keys count."""
  layer: Layer = {}
  for name, value in os.environ.items():
    key = name.removeprefix("M_").lower()
    if name.startswith("M_") and key in keys:
      layer[key] = Setting(key, _unquoted(value), Origin(OriginKind.ENVIRONMENT, f"environment variable {name}"))
  return layer
