"""What a checkpoint says of the objective that it was trained with, and DPO's reference in it."""

from collections.abc import Mapping
from typing import Any

from MaxText.checkpoint import restore
from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.config.sections.fine_tuning import DpoKeys
from MaxText.config.sources import OriginKind
from MaxText.config.teacher import PREFIX, cite_teacher
from MaxText.sharding.weights import Params
from MaxText.system.errors import UsageError
from MaxText.system.log import warn
from MaxText.training import resume
from MaxText.training.resume import ResumePoint
from MaxText.training.setup.run_spec import abstract_model
from MaxText.training.stacking import stacked_as_stored
from MaxText.training.step import StepFunctions


def _way_of_training(keys: Mapping[str, Any]) -> str:
  """`keys` are a config as checkpoints record it."""
  if keys.get("use_dpo"):
    return f"with use_dpo=true dpo.algo={keys['dpo.algo']}"
  has_teacher = any(key.startswith(PREFIX) for key in keys)
  return "with a teacher" if has_teacher else "without use_dpo or a teacher"


def refuse_another_objective(config: Config, point: ResumePoint) -> None:
  """A whole state holds the reference, or knows the teacher, and its moments are those of one loss."""
  if not (point.whole and point.items):
    return
  before = _way_of_training(point.metadata.config if point.metadata else {})
  now = _way_of_training(config.to_dict())
  if before == now:
    return

  start = config.cite("load_full_state_path" if point.step is None else "run_name")
  cited = cite_teacher(config) if config.has_teacher else config.cite("use_dpo")
  raise UsageError(
    f"{start} resumes from {point.items}, which was trained {before}. This run trains {now}: {cited}.\n"
    f"Give the keys that it was trained with, or start another run_name with load_parameters_path={point.items}."
  )


def refuse_inherited_pairs(asked: Config, inherited: Config) -> None:
  """The step is laid out before the checkpoint supplies its data."""
  if inherited.data.use_dpo and not asked.data.use_dpo:
    raise UsageError(
      f"No data is named, and the checkpoint's is preferences: {inherited.cite('use_dpo')}. "
      "Add use_dpo=true to train on those, or name other data."
    )


def as_trained(config: Config, point: ResumePoint) -> Config:
  """For `evaluate`: the config with a DPO checkpoint's loss, and with the keys that shape its reference."""
  recorded = point.metadata.config if point.metadata else {}
  if not (config.data.use_dpo and recorded.get("use_dpo")):
    return config
  values = {key: recorded[key] for key in DpoKeys.declared() if not config.is_set(key)}
  values["trainable_parameters_mask"] = recorded["trainable_parameters_mask"]
  config = with_settings(config, values, f"recorded in {point.source}", OriginKind.CHECKPOINT)
  return stacked_as_stored(config, abstract_model(config), point)


def stored_reference(steps: StepFunctions, point: ResumePoint, weights: Params) -> Params | None:
  """For `evaluate`: the checkpoint's. Without one, `weights` are their own, as they would be when training began."""
  items = point.items
  if steps.abstract_reference is None:
    return None
  if not items or "reference" not in restore.stored_tree(items):
    warn("these weights have no reference, so every reward is 0. The answers' log-probabilities still compare models.")
    return steps.copy_as_reference(weights)

  wanted = {"reference": steps.abstract_reference}
  restore.check_fits(items, wanted)
  arrays = resume.agreed(items, lambda: restore.restore(items, wanted))
  if point.metadata:
    restore.verify(items, arrays, point.metadata.checksums)
  return arrays["reference"]
