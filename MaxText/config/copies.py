"""A user's copy of base.yml counts only for the values that differ, and so does most of a run's config.yml."""

from collections.abc import Sequence
from dataclasses import replace

from MaxText.config import unsupported
from MaxText.config.parsing import parse
from MaxText.config.resolve import USUAL
from MaxText.config.schema import Config
from MaxText.config.sections.model import TILE_SIZES
from MaxText.config.sources import CONFIGS, Layer, OriginKind, Setting, read_yaml
from MaxText.system.errors import UsageError
from MaxText.system.log import warn

# A file that repeats fewer defaults means each of them, as with a size of 1 that the planner is to keep.
DEFAULTS_IN_A_COPY = 30

_TELLING_KEYS = USUAL.keys() - set(TILE_SIZES)  # those who have no TPU delete the tiles' lines
_ONLY_PRINT = ("debug_sharding", "log_config")
_ONLY_IN_MAXTEXTS_BASE = ("max_prefill_predict_length",)  # no release of ours had a value for these
_FROM_A_COOLDOWN = ("steps", "learning_rate_schedule_steps", "lr_schedule_type", "warmup_steps")


def _has_value(setting: Setting, value: object) -> bool:
  """Whether the setting has this value, however either is spelt."""
  if setting.value == value:
    return True
  if "auto" in (setting.value, value):
    return False
  try:
    return bool(parse(setting) == parse(Setting(setting.key, value, setting.origin)))
  except UsageError:  # reported later, with the other keys' problems
    return False


def _unchanged_keys(layer: Layer, base: Layer) -> set[str]:
  unchanged = {key for key in layer if key in base and _has_value(layer[key], base[key].value)}
  # MaxText's base.yml, and that of earlier releases, have the usual values where ours has `auto`.
  usual = {key for key in layer if key in USUAL and _has_value(layer[key], USUAL[key])}
  return unchanged | usual if len(usual & _TELLING_KEYS) > len(_TELLING_KEYS) / 2 else unchanged


def given_to_a_run(layer: Layer) -> Layer:
  """The first part of a run's config.yml, which counts as a command line does."""
  return {key: setting for key, setting in layer.items() if setting.origin.is_given}


def shown_of_a_preset(layer: Layer) -> Layer:
  """Its second part, which only shows what `model_name` brings."""
  return {key: setting for key, setting in layer.items() if setting.origin.kind is OriginKind.PRESET}


def _unchanged_in_a_runs_file(layer: Layer, base: Layer) -> set[str]:
  if "quickstart" in layer and parse(layer["quickstart"]):
    base = base | read_yaml(CONFIGS / "quickstart.yml")
  unchanged = {key for key in layer if key in base and _has_value(layer[key], base[key].value)}
  return (unchanged | shown_of_a_preset(layer).keys()) - given_to_a_run(layer).keys()


def _with_cooldown_as_derived(layer: Layer) -> Layer:
  """A cool-down's file shows the schedule that followed from `cooldown_steps`, which the user has not set."""
  if "cooldown_steps" not in layer or _has_value(layer["cooldown_steps"], "0"):
    return layer
  shown = [layer[key] for key in _FROM_A_COOLDOWN if key in layer and not layer[key].origin.is_given]
  return layer | {one.key: replace(one, origin=replace(one.origin, kind=OriginKind.DERIVED)) for one in shown}


def _maxtexts_defaults(layer: Layer, unchanged: set[str]) -> Layer:
  """Those of a copy's unchanged lines that hold as they do under MaxText's path: as defaults."""
  if layer.keys().isdisjoint(unsupported.keys()):  # only a copy of MaxText's own file has some
    return {}
  kept = [layer[key] for key in _ONLY_IN_MAXTEXTS_BASE if key in unchanged and layer[key].value != "auto"]
  return {one.key: replace(one, origin=replace(one.origin, kind=OriginKind.DEFAULT)) for one in kept}


def without_copied_defaults(files: Sequence[Layer], base: Layer) -> list[Layer]:
  """The user's files, oldest first, without what a copy leaves unchanged, unless that undoes a parent's value."""
  layers: list[Layer] = []
  for layer in files:
    is_a_runs = bool(given_to_a_run(layer))
    unchanged = _unchanged_in_a_runs_file(layer, base) if is_a_runs else _unchanged_keys(layer, base)
    if is_a_runs or len(unchanged) >= DEFAULTS_IN_A_COPY:
      unchanged -= {key for parent in layers for key in parent}
      changed = {key: setting for key, setting in layer.items() if key not in unchanged}
      layer = changed | _maxtexts_defaults(layer, unchanged)
    layers.append(_with_cooldown_as_derived(layer) if is_a_runs else layer)
  return layers


def warn_of_values_read_as_auto(config: Config, dropped: Layer) -> None:
  """Names the lines of a copy whose values the run does not take. `steps=auto` has a line of its own in the log."""
  changed = []
  for key, setting in dropped.items():
    if key not in USUAL or key in _ONLY_PRINT or setting.value == "auto":
      continue
    if config[key] != parse(setting) or (key == "add_bos" and config.leaves_bos_to_tokenizer):
      changed.append(str(setting))

  if changed:
    warn(
      f"these defaults in a copy of base.yml are read as auto, which means something else here: {', '.join(changed)}. "
      "To keep one, give it on the command line."
    )
