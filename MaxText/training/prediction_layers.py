"""What `mtp_num_layers` means for a command that starts from a checkpoint with another number of such layers."""

from MaxText.checkpoint import prediction_layers, restore
from MaxText.config import Config
from MaxText.config.hf import matching
from MaxText.config.loader import with_settings
from MaxText.system.errors import UsageError
from MaxText.system.log import log, warn
from MaxText.training import compatibility, resume
from MaxText.training.resume import ResumePoint


def stored_depth(point: ResumePoint) -> int:
  """How many layers of multi-token prediction the point's checkpoint has. All processes call this together."""
  items = point.items
  if not items:
    return 0
  resume.mend(items)
  return prediction_layers.depth_of(restore.stored_tree(items).get("params", {}))


def check_start(config: Config, point: ResumePoint) -> None:
  """Weights may have more or fewer layers than the run. A whole state may not, since it has their moments too."""
  if not config.trains or config.model.model_class:
    return
  is_given = bool(point.given_weights) and not point.whole
  stored = prediction_layers.depth_of(point.given_weights or {}) if is_given else stored_depth(point)
  wanted = config.mtp.mtp_num_layers

  if point.whole and stored != wanted:
    raise UsageError(
      f"{config.cite('mtp_num_layers')}, but {point.items} was trained with mtp_num_layers={stored}.\n"
      f"Give that to resume it, or start another run_name with load_parameters_path={point.items}."
    )
  if stored > wanted:
    log(f"Leaving out {stored - wanted} layer(s) of multi-token prediction, since {config.cite('mtp_num_layers')}.")


def as_stored(config: Config, point: ResumePoint) -> Config:
  """For `convert`: with all of the checkpoint's layers, unless the key asks for fewer."""
  if not point.items or point.base or point.peft_adapter:
    return config
  stored = stored_depth(point)
  if config.mtp.mtp_num_layers > stored:
    raise UsageError(f"{config.cite('mtp_num_layers')}, but {point.items} has {stored} such layers. Leave the key out.")
  return compatibility.inherit_prediction_layers(config, point.source, stored)


def as_exported(config: Config) -> Config:
  """Without the layers, if transformers' architecture has no place for them."""
  if not config.mtp.mtp_num_layers or matching.exports_prediction_layers(config):
    return config
  warn(
    f"the export leaves out the layers of {config.cite('mtp_num_layers')}, since this architecture has no place "
    "for them in transformers. The logits do not depend on them."
  )
  return with_settings(config, {"mtp_num_layers": 0}, "for the export")
