"""Whose weights the optimizer moves in a run: ours, or those of transformers. `unfolding.py` does the arithmetic."""

import contextlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from MaxText.config import Config
from MaxText.config.hf import matching
from MaxText.config.hf.architecture import is_published
from MaxText.config.loader import with_settings
from MaxText.config.paths import run_folder
from MaxText.config.sources import OriginKind
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.log import log

if TYPE_CHECKING:  # it loads Orbax, which train_compile seldom needs
  from MaxText.training.resume import ResumePoint

_KEY = "optimizer_convention"


def is_import(recorded: Mapping[str, Any]) -> bool:
  """Whether `convert` wrote a checkpoint with this config. It records no optimizer."""
  return "opt_type" not in recorded


def _descends_from_published(recorded: Mapping[str, Any]) -> bool:
  """Earlier releases record no convention."""
  is_imported = bool(recorded.get("hf_model_path")) or is_import(recorded)
  return recorded.get(_KEY) == "torch" or is_published(recorded.get("model_name", ""), is_imported)


def _of_new_run(config: Config, recorded: Mapping[str, Any]) -> Config:
  """`recorded` is the config of the checkpoint whose weights the run starts from, if any."""
  if not config.is_auto(_KEY):
    return config

  name = config.model.model_name
  names_another_preset = name not in ("default", recorded.get("model_name")) and not name.startswith("hf:")
  is_inherited = bool(recorded) and _descends_from_published(recorded) and not names_another_preset
  is_torchs = is_inherited or is_published(name, bool(config.checkpoints.hf_model_path))
  value = "torch" if is_torchs and matching.has_counterpart(config) else "maxtext"
  return with_settings(config, {_KEY: value}, "for this model")


def _of_resumed_run(config: Config, recorded: Mapping[str, Any], source: str) -> Config:
  """The optimizer's state is in the units of the convention that the run began with."""
  value = recorded.get(_KEY, "maxtext")
  if not config.is_auto(_KEY) and config.optimizer.optimizer_convention != value:
    raise UsageError(
      f"{config.cite(_KEY)}, but {source} was trained with {value}, and its optimizer's state fits no other. Leave "
      f"the key out to go on as the run began, or start another run_name with load_parameters_path={source}."
    )
  return with_settings(config, {_KEY: value}, f"recorded in {source}", OriginKind.CHECKPOINT)


def settled(config: Config, point: "ResumePoint | None") -> Config:
  """The config with the `optimizer_convention` that `auto` comes to for a run that starts here."""
  recorded = point.metadata.config if point and point.metadata else {}
  resumed = point.source if point and point.whole else ""
  result = _of_resumed_run(config, recorded, resumed) if resumed else _of_new_run(config, recorded)
  if result[_KEY] != config[_KEY]:  # which the log has shown, with log_config
    log(f"The optimizer follows {result.cite(_KEY)}.")
  return result


def _expected_start(config: Config) -> "ResumePoint | None":
  """Where `train` would start, as far as this host can tell. Only a saved step is worth a look into a bucket."""
  keys = config.checkpoints

  def is_in_reach(path: object) -> bool:
    return bool(path) and (bool(config.compile.compiled_trainstep_file) or not storage.is_remote(path))

  folder = run_folder(config) / "checkpoints"
  may_resume = keys.enable_checkpointing and not config.is_auto("run_name") and is_in_reach(folder) and folder.exists()
  names_checkpoint = config.stored_weights_key and is_in_reach(config[config.stored_weights_key])
  if not (may_resume or names_checkpoint):
    return None

  from MaxText.checkpoint import restore
  from MaxText.checkpoint.metadata import read_metadata
  from MaxText.training import resume

  for step in restore.saved_steps(folder) if may_resume else ():
    items = folder / str(step) / "items"
    with contextlib.suppress(UsageError):  # `train` falls back on an earlier one too
      return resume.ResumePoint(items, read_metadata(items), whole=True)
  with contextlib.suppress(UsageError):  # it may be written only later
    return resume.named_start(config) if names_checkpoint else None
  return None


def settled_ahead(config: Config) -> Config:
  """`settled` for `train_compile`, which changes nothing in the run's folder."""
  return settled(config, _expected_start(config))
