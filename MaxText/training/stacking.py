"""How a checkpoint's layers are stacked."""

from typing import Any

from MaxText.checkpoint import restack, restore
from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.sharding.weights import describe
from MaxText.training import resume
from MaxText.training.resume import ResumePoint


def stacked_as_stored(config: Config, model: Any, point: ResumePoint) -> Config:
  """The config with the checkpoint's `scan_layers` and `param_scan_axis`."""
  assert point.items
  resume.mend(point.items)
  recorded = point.metadata.config if point.metadata else {}
  if point.base:  # adapters need not lie in the stack that would tell
    keys = {key: recorded[key] for key in ("scan_layers", "param_scan_axis")}
  else:
    stored = restore.stored_tree(point.items)
    keys = restack.stacking_keys(stored, describe(model), config.model.param_scan_axis, recorded.get("param_scan_axis"))

  if all(config[key] == value for key, value in keys.items()):
    return config
  return with_settings(config, keys, "as stored")
