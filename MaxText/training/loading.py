"""Puts the weights or the whole state of a ResumePoint on the devices."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from MaxText.checkpoint import restack, restore
from MaxText.checkpoint.checksums import by_path
from MaxText.checkpoint.metadata import Damaged
from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.sharding.weights import Params, WeightInfo, describe, merged, subset
from MaxText.system.errors import UsageError
from MaxText.system.log import log, warn
from MaxText.system.phrases import abbreviate, shape_differences
from MaxText.training import compatibility, resume
from MaxText.training.hf_import import import_params, open_importer
from MaxText.training.resume import ResumePoint
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.state import TrainState
from MaxText.training.step import StepFunctions


def stacked_as_stored(config: Config, model: Any, point: ResumePoint) -> Config:
  """The config with the checkpoint's `scan_layers` and `param_scan_axis`."""
  assert point.items
  resume.mend(point.items)
  recorded_axis = point.metadata.config.get("param_scan_axis") if point.metadata else None
  stored = restore.stored_tree(point.items)
  keys = restack.stacking_keys(stored, describe(model), config.model.param_scan_axis, recorded_axis)
  if all(config[key] == value for key, value in keys.items()):
    return config
  return with_settings(config, keys, "as stored")


def _as_stored(steps: StepFunctions, point: ResumePoint) -> StepFunctions:
  config = stacked_as_stored(steps.config, steps.spec.model, point)
  if config is steps.config:
    return steps

  # Masks name this run's paths. Only that of the trainable weights shapes what is stored, in the optimizer's state.
  masks = ["adamw_mask"] if point.whole else ["adamw_mask", "trainable_parameters_mask"]
  config = with_settings(config, dict.fromkeys(masks, ()), "as stored")
  try:
    stored = StepFunctions(make_run_spec(config, steps.spec.target), steps.ctx)
    if point.whole:
      restack.check_restackable(stored.abstract_state.opt_state, stored.spec.weights)
  except UsageError as error:
    keys = " and ".join(map(config.cite, ("scan_layers", "param_scan_axis")))
    raise UsageError(f"{point.items} cannot be restacked from {keys}: {error}\nResume with those keys.") from None
  return stored


def _has_added_weights(stored: StepFunctions, items: Any) -> bool:
  """Whether the checkpoint was saved with the weights that `model_transform` adds."""
  added = {weight.path for weight in stored.spec.weights if weight.is_added}
  return bool(added) and not added.isdisjoint(by_path(restore.stored_tree(items).get("params", {})))


def _wanted(steps: StepFunctions, point: ResumePoint, with_added: bool) -> dict[str, Any]:
  """The abstract arrays to read."""
  if point.whole:
    return steps.abstract_state.stored()
  weights = [weight for weight in steps.spec.weights if with_added or not weight.is_added]
  return {"params": subset(steps.abstract_weights, weights)}


def _check_given(weights: Sequence[WeightInfo], given: Params) -> None:
  shapes = {path: array.shape for path, array in by_path(given).items()}
  needed = {weight.path: weight.shape for weight in weights if weight.path in shapes or not weight.is_added}
  differences = shape_differences(shapes, needed)
  if differences:
    remedy = "Give fit the model keys that it was made with."
    raise UsageError("\n".join(["The model that fit was given is not the one of these keys.", *differences, remedy]))


def check_start(steps: StepFunctions, point: ResumePoint) -> None:
  """Refuses weights that do not fit the model, before anything is compiled or read."""
  if point.metadata:  # first, since a change of keys may be why they do not
    compatibility.warn_of_changes(steps.config, point.metadata, point.whole)

  if point.given_weights and not point.whole:
    _check_given(steps.spec.weights, point.given_weights)
  elif point.items:
    stored = _as_stored(steps, point)
    restore.check_fits(point.items, _wanted(stored, point, _has_added_weights(stored, point.items)))
  elif point.hf_model:
    open_importer(steps)


def _restore(steps: StepFunctions, point: ResumePoint) -> dict[str, Any]:
  items = point.items
  assert items
  stored = _as_stored(steps, point)
  with_added = _has_added_weights(stored, items)
  arrays = resume.agreed(items, lambda: restore.restore(items, _wanted(stored, point, with_added)))
  if point.metadata:
    restore.verify(items, arrays, point.metadata.checksums)

  if stored is steps:
    return arrays
  return restack.restacked(arrays, stored.spec.weights, steps.spec.weights, _wanted(steps, point, with_added))


def _copied_to_devices(steps: StepFunctions, given: Params) -> Params:
  """A copy, since the step overwrites its weights."""

  def copied(array: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    return jax.device_put(array, like.sharding).astype(like.dtype).copy()

  paths = by_path(given)
  weights = [weight for weight in steps.spec.weights if weight.path in paths]
  return jax.tree.map(copied, subset(given, weights), subset(steps.abstract_weights, weights))


def load_params(steps: StepFunctions, point: ResumePoint) -> Params:
  """All weights. Those that `model_transform` adds are drawn, if the source lacks them."""
  if point.given_weights:
    loaded = _copied_to_devices(steps, point.given_weights)
  elif point.items:
    loaded = _restore(steps, dataclasses.replace(point, whole=False))["params"]
  elif point.hf_model:
    loaded = import_params(steps)
  else:
    return steps.initial_params()

  paths = by_path(loaded)
  lacking = [weight for weight in steps.spec.weights if weight.path not in paths]
  if not lacking:
    return loaded
  log(f"These weights are new, and start at their initial values: {abbreviate((one.path for one in lacking), 3)}.")
  return merged(loaded, steps.initial_params(only=lacking))


def _restore_state(steps: StepFunctions, point: ResumePoint) -> TrainState:
  arrays = _restore(steps, point)
  params, frozen = steps.split(arrays["params"])
  state = TrainState(step=arrays["step"], params=params, frozen=frozen, opt_state=arrays["opt_state"])

  like = steps.abstract_state.recent
  if like is None:
    return state
  recorded = np.array((point.metadata and point.metadata.recent) or [[], []], np.float32)
  padded = np.concatenate([np.full(like.shape, np.nan, np.float32), recorded], 1)
  return dataclasses.replace(state, recent=steps.replicate(padded[:, -like.shape[1] :]))


def load_state(steps: StepFunctions, point: ResumePoint) -> tuple[TrainState, ResumePoint]:
  """The state, and the point that it came from, which is an earlier one if this one proves damaged."""
  if not point.whole:
    if point.given_weights:
      log(f"Starting from the weights of the model that fit was given{point.source and f', not {point.source}'}.")
    elif point.source:
      log(f"Starting from the weights in {point.source}.")
    return steps.initial_state(load_params(steps, point)), point

  if point.given_weights:
    warn(f"the weights of the model that fit was given are not used: the run resumes from {point.items}.")
  fallbacks = resume.own_checkpoints(steps.config, point.earlier)
  while True:
    try:
      return _restore_state(steps, point), point
    except Damaged as damage:
      if point.step is None:
        raise
      warn(str(damage))
    point = next(fallbacks)
    check_start(steps, point)
