"""Gathers the layers of a command line: its files, its overrides and the environment. Later ones win."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from MaxText.config import teacher, unsupported, validation
from MaxText.config.copies import given_to_a_run, without_copied_defaults
from MaxText.config.maxtext import defaults, rule_sets
from MaxText.config.parsing import parse
from MaxText.config.refusal import ConfigProblems
from MaxText.config.schema import SECTION_OF
from MaxText.config.sources import (
  CONFIGS,
  Layer,
  Origin,
  OriginKind,
  Setting,
  base_layer,
  find_config,
  maxtext_defaults,
  read_arguments,
  read_environment,
  read_yaml_chain,
)
from MaxText.system.errors import UsageError
from MaxText.system.log import warn
from MaxText.system.parts import name_of
from MaxText.system.phrases import suggest
from MaxText.system.problems import Problems

ALIASES = {
  "learning_rate_final_fraction": "cosine_learning_rate_final_fraction",
  "hf_lora_adapter_path": "lora.lora_restore_path",
  "dpo_beta": "dpo.dpo_beta",
  "dpo_label_smoothing": "dpo.dpo_label_smoothing",
}
RULES = "logical_axis_rules"


class Files(NamedTuple):
  """The YAML file on the command line and its parents, oldest first."""

  packaged: list[Layer]  # without base.yml, which lies below everything anyway
  own: list[Layer]  # the user's, without what a copy of base.yml leaves unchanged
  as_written: Layer  # all that the user's say
  offered: Layer  # MaxText's data and tokenizer, if the file is named by its path

  def without(self, keys: Collection[str]) -> "Files":
    packaged = [without(layer, keys) for layer in self.packaged]
    own = [without(layer, keys) for layer in self.own]
    return Files(packaged, own, without(self.as_written, keys), self.offered)


def without(layer: Layer, keys: Collection[str]) -> Layer:
  return {name: setting for name, setting in layer.items() if ALIASES.get(name, name) not in keys}


def flatten(layers: Sequence[Layer]) -> Layer:
  """One layer, in which later settings win and aliases have their keys' names."""
  flat = {}
  for layer in layers:
    for name, setting in layer.items():
      if name in ALIASES:
        setting = replace(setting, key=ALIASES[name])
      flat[setting.key] = setting
  return flat


def _read_base() -> Layer:
  base = base_layer()
  missing = [key for key in SECTION_OF if key not in base]
  if missing:
    raise UsageError(f"{CONFIGS / 'base.yml'} has no default for {', '.join(missing)}. Add a line for each key.")
  return base


def read_files(path: str | None, base: Layer) -> Files:
  chain: list[Layer] = []
  if path:
    found = find_config(path)
    chain = [*maxtext_defaults(path, found), *read_yaml_chain(found)]
  own = [layer for layer in chain if not layer or any(setting.origin.is_users for setting in layer.values())]
  packaged, offered = defaults.split_off([layer for layer in chain if layer not in own and layer != base])
  return Files(packaged, without_copied_defaults(own, base), flatten(own), offered)


def _environment_layer() -> Layer:
  variables = [name for name in os.environ if name.startswith("M_")]
  if not variables:  # spares reading the list of unsupported keys
    return {}

  layer = read_environment({*SECTION_OF, *ALIASES, *unsupported.keys()})
  for name in variables:
    hint = "" if name[2:].lower() in layer else suggest(name[2:], SECTION_OF)
    if hint:
      warn(f"the environment variable {name} names no key.{hint}")
  return layer


def _parts_layer(parts: Mapping[str, object]) -> Layer:
  origin = Origin(OriginKind.COMMAND_LINE, "argument of fit")
  return {key: Setting(key, name_of(part), origin, part=part) for key, part in parts.items()}


def _joined(first: Layer, second: Layer, problems: Problems) -> Layer:
  """The settings of two sources, of which neither wins over the other."""
  problems.add(
    *(f"{first[key]} is also given as {second[key]}. Set it in one place." for key in first if key in second)
  )
  return second | first


def merge_rules(files: Sequence[Layer], preset: Layer, overrides: Layer, replace_all: bool) -> Setting:
  """The user's YAML states the whole list, and so does a preset or a rule set with mesh axes of its own.

  Any other preset, and an override, replaces only the rules of the names that it mentions.
  """
  rules: list[tuple[validation.Rule, Origin]] = []
  cited = files[0][RULES]  # the setting that messages name
  for layer in (*files, preset, overrides):
    if RULES not in layer:
      continue
    new = layer[RULES]
    added = list(zip(parse(new), new.item_origins or itertools.repeat(new.origin)))

    if layer is preset and "mesh_axes" in preset:
      rules = added
      cited = new
    elif new.origin.is_users and (replace_all or layer is not overrides):
      rules = added
    elif not (replace_all and cited.origin.is_users):
      names = {name for (name, _), _ in added}
      rules = [(rule, origin) for rule, origin in rules if rule[0] not in names] + added
    if new.origin.is_users:
      cited = new
  merged = replace(cited, value=[rule for rule, _ in rules], item_origins=tuple(origin for _, origin in rules))
  return rule_sets.with_decembers_names(merged)


def read_sources(
  arguments: Sequence[str], parts: Mapping[str, object], problems: ConfigProblems
) -> tuple[Files, Layer]:
  """The files, and the overrides. Neither has a key that is not known."""
  path, typed = read_arguments(arguments, problems)
  overrides = flatten([_joined(typed, _environment_layer(), problems)])
  overrides = _joined(overrides, _parts_layer(parts), problems)
  base = _read_base()
  files = Files([], [], {}, {})
  with problems.doubting(SECTION_OF.keys() - overrides.keys()):
    files = read_files(path, base)
  overrides = given_to_a_run(flatten(files.own)) | overrides

  given = teacher.of_the_run(flatten([*files.packaged, *files.own, overrides]))
  with problems.noting():
    unsupported.refuse_unknown(given)
  unknown = given.keys() - {*SECTION_OF, *unsupported.keys()}
  return files.without(unknown), without(overrides, unknown)
