"""The `teacher.` keys, and the config that they make for the teacher of a distillation.

A run's settings hold them under their whole names, resolved as the run's own are.
"""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from MaxText.config.parsing import parse_sections
from MaxText.config.resolve import without_auto
from MaxText.config.schema import SECTION_OF, Config
from MaxText.config.sources import Layer, OriginKind, Setting, base_layer
from MaxText.system.errors import OutOfReach, UsageError
from MaxText.system.phrases import suggest

PREFIX = "teacher."
_RULES = "logical_axis_rules"


def _keys_of(*sections: str) -> set[str]:
  return {key for key, section in SECTION_OF.items() if section in sections}


# Unless they are given for the teacher, these follow the run's, and the next have their defaults.
_FOLLOWING = _keys_of("compute", "tiles") - {"weight_dtype"} | {"num_pipeline_microbatches", "auto_shard"}
_OWN = _keys_of("model", "attention", "experts", "family_keys", "lora", "pipeline") - _FOLLOWING | {
  *("weight_dtype", _RULES, "override_logical_axis_rules"),
  *("load_parameters_path", "hf_model_path", "tokenizer_path", "tokenizer_type"),
}
KEYS = _OWN | _FOLLOWING
_OF_TRAINING = _keys_of("optimizer", "remat", "checkpoints") | {"quickstart", "use_dpo"}


@contextlib.contextmanager
def naming_the_teacher() -> Iterator[None]:
  """For code that serves any model, and advises keys by their plain names."""
  try:
    yield
  except OutOfReach as error:
    raise OutOfReach(f"for the teacher, {error}") from None
  except UsageError as error:
    raise UsageError(f"For the teacher, whose keys start with `{PREFIX}`: {error}") from None


def of_the_run(layer: Mapping[str, Setting]) -> Layer:
  return {key: setting for key, setting in layer.items() if not key.startswith(PREFIX)}


def without_prefix(layer: Layer) -> Layer:
  """The layer's settings for the teacher, by their plain names."""
  names = {key: key.removeprefix(PREFIX) for key in layer if key.startswith(PREFIX)}
  for key, name in names.items():
    if name not in KEYS:
      hint = suggest(key, [PREFIX + known for known in KEYS]) if name not in SECTION_OF else ""
      raise UsageError(
        f"{layer[key]} is no key of the teacher.{hint} It takes those that name, size, load or shard a model, and "
        "shares the run's mesh, data and batch."
      )
  return {name: replace(layer[key], key=name) for key, name in names.items()}


def with_prefix(settings: Layer, given: Layer) -> Layer:
  """Those of the teacher's settings that the run keeps: its own, and those `given` that would follow the run's."""

  def renamed(name: str) -> Setting:
    return settings[name] if name == _RULES else replace(settings[name], key=PREFIX + name)  # rules are found by key

  return {PREFIX + name: renamed(name) for name in SECTION_OF if name in _OWN or (name in KEYS and name in given)}


def cite_teacher(config: Config) -> str:
  """The key that names the teacher, or else any that turns distillation on."""
  first = ["model_name", "load_parameters_path", "hf_model_path"]
  keys = [PREFIX + name for name in (*first, *SECTION_OF) if PREFIX + name in config.settings]
  return config.cite(next(filter(config.is_set, keys), keys[0]))


@functools.cache
def _untrained() -> Layer:
  return {key: without_auto(base_layer()[key]) for key in _OF_TRAINING}


def teacher_config(config: Config) -> Config:
  """That of a model which is only evaluated, on the run's mesh and batches."""
  own = {key.removeprefix(PREFIX): setting for key, setting in config.settings.items() if key.startswith(PREFIX)}
  shared = of_the_run(config.settings)
  for key in _FOLLOWING - own.keys():
    if shared[key].origin.kind is OriginKind.PRESET:  # the student's
      shared[key] = without_auto(base_layer()[key])

  settings = shared | _untrained() | own
  if settings["weight_dtype"].is_auto:  # nothing is added to its weights, so a wider type would only take memory
    settings["weight_dtype"] = replace(settings["weight_dtype"], value=settings["dtype"].value)
  sections = parse_sections(settings, {SECTION_OF[key] for key in (*KEYS, *_OF_TRAINING)})
  return replace(config, **sections, settings=settings, command="evaluate")


def with_teacher(config: Config, teacher: Config) -> Config:
  """The run's config, with what a checkpoint has added to its teacher's."""
  return replace(config, settings={**config.settings, **with_prefix(dict(teacher.settings), {})})
