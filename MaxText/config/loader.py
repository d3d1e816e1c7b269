"""Puts a command's layers and its preset in MaxText's order, and parses and checks the result as a Config."""

import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from MaxText.config import datasets, limits, resolve, teacher, unsupported, unused, validation
from MaxText.config.copies import (
  shown_of_a_preset,
  warn_of_values_read_as_auto,
)
from MaxText.config.effects import Effect, keys_affecting
from MaxText.config.hf.adapter import adapter_layer
from MaxText.config.layering import ALIASES, RULES, Files, flatten, merge_rules, read_files, read_sources, without
from MaxText.config.maxtext import defaults, rule_sets
from MaxText.config.parsing import BadValues, parse, parse_sections
from MaxText.config.presets import preset_layer, preset_names
from MaxText.config.quickstart import quickstart_layer
from MaxText.config.refusal import ConfigProblems, Refusal
from MaxText.config.schema import SECTION_OF, Command, Config
from MaxText.config.sources import (
  Layer,
  Origin,
  OriginKind,
  Setting,
  base_layer,
  read_arguments,
)
from MaxText.system import reach
from MaxText.system.log import warn
from MaxText.system.problems import Problems

__all__ = [
  "ALIASES",
  "after_a_look_into_bucket",
  "default_rules",
  "load_config",
  "preset_names",
  "to_arguments",
  "with_settings",
]

_OF_A_PRESET = {*keys_affecting(Effect.MODEL), "tokenizer_path", "tokenizer_type"}
# The keys on which the checks of a model on its mesh rest. The optimizer's matter only by the size of its state.
_OF_THE_STEP = {
  *(key for key in keys_affecting(Effect.COMPILED_STEP) if SECTION_OF[key] != "optimizer"),
  *("opt_type", "mu_dtype"),
  *(key for key, section in SECTION_OF.items() if section in ("mesh", "parallelism", "compile", "planning")),
}


@functools.cache
def default_rules() -> tuple[validation.Rule, ...]:
  return parse(base_layer()[RULES])


def _changed(config: Config, changes: Layer) -> Config:
  """Parses only the sections that change, since the planner tries thousands of configs."""
  if not changes:
    return config
  settings = {**config.settings, **changes}
  sections = parse_sections(settings, {SECTION_OF[key] for key in changes})
  return replace(config, **sections, settings=settings)


def with_settings(
  config: Config, values: Mapping[str, Any], place: str, kind: OriginKind = OriginKind.DERIVED
) -> Config:
  """The same config with some keys changed, and those that follow them. Messages cite `place` as their origin."""
  origin = Origin(kind, place)
  config = _changed(config, {key: resolve.without_auto(Setting(key, value, origin)) for key, value in values.items()})
  return _changed(config, resolve.following(config))


def _as_typed(value: object) -> str:
  if isinstance(value, float):
    return f"{value:.10g}"
  return str(value).lower() if isinstance(value, bool) else str(value)


def to_arguments(overrides: Mapping[str, object]) -> list[str]:
  """The `key=value` arguments for these values."""
  return [f"{key}={_as_typed(value)}" for key, value in overrides.items()]


def _reads_text(settings: Layer, command: Command, has_own_data: bool) -> bool:
  if has_own_data:
    return parse(settings["eval_interval"]) > 0
  return command in ("train", "prepare_data", "evaluate") and settings["dataset_type"].value != "synthetic"


def _with_maxtexts_defaults(
  config: Config, offered: Layer, reads_text: bool, looks_into_buckets: bool = False
) -> Config:
  if reads_text:
    config = _changed(config, defaults.implied_data(config, offered, looks_into_buckets))
  if reads_text or config.command in ("decode", "harness"):
    config = _changed(config, defaults.implied_tokenizer(config, offered))
  return config


def after_a_look_into_bucket(config: Config) -> Config:
  """The config once it is known what a `dataset_path` in a bucket holds. Only a run that will read it asks."""
  if config.run.dry_run or not defaults.unseen_root(config):
    return config
  base = base_layer()
  offered = read_files(read_arguments(config.arguments, Problems())[0], base).offered
  guessed = [key for key in defaults.IMPLIED_KEYS if config.origin(key).kind is OriginKind.DEFAULT]
  found = _changed(config, {key: resolve.without_auto(base[key]) for key in guessed})
  found = _with_maxtexts_defaults(found, offered, reads_text=True, looks_into_buckets=True)
  found = _changed(found, resolve.following(found))
  if found.data.kind != config.data.kind:
    validation.check(found, reads_text=True)
  return found


def _check(config: Config, users_layers: Sequence[Layer], reads_text: bool, problems: ConfigProblems) -> bool:
  """Adds the problems that span keys, and tells whether the step could be laid out despite them."""
  users_rules = [(layer[RULES], parse(layer[RULES])) for layer in users_layers if RULES in layer]
  found = itertools.chain(
    validation.rule_axis_problems(config, users_rules, default_rules()),
    () if config.model.is_custom else validation.rule_name_problems(config),
    validation.step_problems(config),
  )
  of_step = list(itertools.islice(found, unsupported.MOST_PROBLEMS))
  problems.add_certain([*of_step, *validation.other_problems(config, reads_text)])
  return not of_step


def _teacher_layer(in_files: Layer, overrides: Layer, token: Setting, problems: Problems) -> Layer:
  """The teacher's settings, from those that are given for it by their plain names. They are layered as the run's."""
  base = base_layer()
  below_preset = [base, {token.key: token}, in_files]
  preset = preset_layer(flatten([*below_preset, overrides]), in_files, overrides, problems)
  settings = flatten([*below_preset, preset, overrides])
  settings[RULES] = merge_rules(below_preset, preset, overrides, parse(settings["override_logical_axis_rules"]))
  return teacher.with_prefix(resolve.filled_in(settings, base), in_files | preset | overrides)


def _with_teacher(config: Config, files: Sequence[Layer], overrides: Layer, of_run: ConfigProblems) -> Config:
  """Adds the `teacher.` settings, if there are any, and checks them."""
  in_files = teacher.without_prefix(flatten(files))
  typed = teacher.without_prefix(overrides)
  if not any(setting.value for setting in (in_files | typed).values()):
    return config

  problems = ConfigProblems()
  with teacher.naming_the_teacher():
    layer = _teacher_layer(in_files, typed, config.settings["hf_access_token"], problems)
    config = replace(config, settings={**config.settings, **layer})
    own = teacher.teacher_config(config)
    limits.check(own)
    _check(replace(own, command=config.command, has_own_data=False), [in_files, typed], False, problems)
    # It shares the run's mesh and batch, and so their problems.
    Problems(message for message in problems.messages if message not in of_run.messages).refuse()

  if config.command in ("decode", "evaluate", "harness", "convert"):
    warn(f"no effect in {config.command}: {teacher.cite_teacher(config)}.")
  reasons = unused.unused_keys(own)
  unused.warn_of_unused_keys(own, {key: reasons[key] for key in reasons if key in in_files or key in typed})
  return config


def _layered(files: Files, overrides: Layer, quickstart: Layer, problems: ConfigProblems) -> tuple[Layer, Layer]:
  """The run's settings, and those of its preset."""
  base = base_layer()
  # If quickstart.yml is among the files, its own key has layered it already.
  packaged = [layer for layer in files.packaged if "quickstart" not in layer]
  below_preset = [base, quickstart, *packaged, *files.own]
  in_files = shown_of_a_preset(files.as_written) | flatten(files.own)
  preset: Layer = {}
  if not problems.has_lost_the_model:  # an earlier attempt may have waited long for the hub
    with problems.losing_the_model(_OF_A_PRESET - overrides.keys()):
      below_preset.append(adapter_layer(flatten([*below_preset, overrides])))
      preset = preset_layer(flatten([*below_preset, overrides]), in_files, overrides, problems)

  preset = preset | rule_sets.rule_set_layer(flatten([*below_preset, preset, overrides]))
  settings = teacher.of_the_run(flatten([*below_preset, preset, overrides]))
  settings[RULES] = merge_rules(below_preset, preset, overrides, parse(settings["override_logical_axis_rules"]))
  return resolve.filled_in(settings, base), preset


def _attempt(files: Files, overrides: Layer, problems: ConfigProblems, **facts: Any) -> Config:
  """The config without the values that are known to be bad. Raises BadValues if it finds others."""
  base = base_layer()
  given = flatten([*files.packaged, *files.own, overrides])
  given |= {key: base[key] for key in problems.bad & given.keys()}
  files = files.without(problems.bad)
  overrides = without(overrides, problems.bad)
  quickstart = quickstart_layer(given, facts["command"] == "train" and not files.own, facts["has_own_data"])

  with reach.this_host_only() if parse((base | given)["dry_run"]) else contextlib.nullcontext():
    settings, preset = _layered(files, overrides, quickstart, problems)
    settings, idle = unsupported.without_idle_values(settings)
    reads_text = _reads_text(settings, facts["command"], facts["has_own_data"])
    config = Config(**parse_sections(settings), settings=settings, **facts)
    config = _with_maxtexts_defaults(config, files.offered, reads_text)
    config = _changed(config, resolve.following(config))
    limits.check(config)

    with problems.noting():
      unsupported.screen([*idle, *(setting for key, setting in settings.items() if key not in SECTION_OF)], reads_text)
    has_step = _check(config, [*files.own, overrides], reads_text, problems)
    with problems.losing_the_model(()):
      config = _with_teacher(config, [*files.packaged, *files.own], overrides, problems)
  problems.add_certain([*datasets.objective_problems(config), *defaults.problems(config, files.offered)])

  config = replace(config, out_of_reach=tuple(problems.out_of_reach))
  if problems:
    is_as_meant = has_step and not problems.has_lost_the_model and problems.doubted.isdisjoint(_OF_THE_STEP)
    raise Refusal(problems, config if is_as_meant else None)

  dropped = {key: setting for key, setting in files.as_written.items() if key not in given and key not in preset}
  warn_of_values_read_as_auto(config, dropped)
  rule_sets.warn_of_rules_without_effect(config.settings[RULES])
  defaults.warn_of_implied_data(config, files.offered)
  defaults.warn_of_implied_tokenizer(config, reads_text)
  if not config.out_of_reach:
    unused.warn_of_unused_keys(config, unused.unused_keys(config))
  return config


def load_config(
  arguments: Sequence[str],
  command: Command = "train",
  parts: Mapping[str, object] | None = None,
  has_own_data: bool = False,
) -> Config:
  """Reads and checks a command line: an optional YAML path, then `key=value` overrides. One error lists all problems.

  `fit` passes the other two arguments: `parts` are objects for the keys that would name them, and `has_own_data` says
  that it was given the training data.
  """
  problems = ConfigProblems()
  files, overrides = read_sources(arguments, parts or {}, problems)
  while True:
    try:
      return _attempt(
        files, overrides, problems, arguments=tuple(arguments), command=command, has_own_data=has_own_data
      )
    except BadValues as error:
      problems.add(*error.by_key.values())
      if error.by_key.keys() <= problems.bad:  # they come from a preset, so leaving them out has not helped
        raise Refusal(problems) from None
      problems.bad.update(error.by_key)
