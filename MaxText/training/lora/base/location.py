"""Where a LoRA run's base is: where the keys say, where its checkpoint says, or in the run's own folder."""

import contextlib

import jax
from etils import epath

from MaxText.checkpoint import restore
from MaxText.checkpoint.metadata import BaseRecord, CheckpointMetadata, read_metadata
from MaxText.checkpoint.save import Saver
from MaxText.config import Config
from MaxText.config.paths import run_folder
from MaxText.sharding.weights import Params
from MaxText.system import job, reach, storage
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository, is_hub_name
from MaxText.system.log import log
from MaxText.training import compatibility
from MaxText.training.resume import ResumePoint


def _recorded_items(record: BaseRecord, adapters: epath.Path) -> epath.Path | None:
  """The checkpoint that is the base, if it is still there. `adapters` is RUN/checkpoints/STEP/items."""
  if record.kind == "hf":
    return None
  places = [storage.locate(record.source)]
  if record.within_run:  # first, since the run's folder may have been moved or copied
    places.insert(0, adapters.parent.parent.parent / record.within_run)
  return next((place for place in places if reach.exists(place / "_METADATA")), None)


def _named_checkpoint(config: Config, recorded: epath.Path | None) -> ResumePoint | None:
  """That of `load_parameters_path`, if it is a whole model."""
  path = config.checkpoints.load_parameters_path
  if not path or (recorded and storage.locate(path) in recorded.parents):  # that run may have newer ones by now
    return None
  with contextlib.suppress(UsageError):  # a run that resumes no longer needs what it started from
    items = restore.find_items(path, config.cite("load_parameters_path"))
    point = ResumePoint(items, read_metadata(items))
    return None if point.base else point
  return None


def find_base(config: Config, point: ResumePoint) -> ResumePoint:
  """The whole model under the adapters of a run that starts at this point. A base that the keys name comes first."""
  record = point.base
  if record is None:
    return point
  assert point.items
  recorded = _recorded_items(record, point.items)
  is_kept = record.within_run and point.step is not None  # whatever the keys name, this run did not start from it
  named = None if is_kept else _named_checkpoint(config, recorded)
  if named:
    return named

  # model_name=hf:NAME may only mean the architecture of a base that was tuned since.
  hf_model = config.checkpoints.hf_model_path
  if hf_model and not (recorded and (is_kept or config.is_auto("hf_model_path"))):
    return ResumePoint(hf_model=hf_model)
  if recorded:
    return ResumePoint(recorded, read_metadata(recorded))
  if record.kind == "hf" and (is_hub_name(record.source) or storage.locate(record.source).is_dir()):
    return ResumePoint(hf_model=record.source)

  reach.require(record.source, "the adapters' base")
  key = "hf_model_path" if record.kind == "hf" else "load_parameters_path"
  adapters = "" if point.whole else f" lora.lora_restore_path={point.items}"
  raise UsageError(
    f"{point.items} holds only adapters, and their base is no longer at {record.source}.\n"
    f"Put it back, or say where it is now: {key}=FOLDER{adapters}"
  )


def record_of(config: Config, base: ResumePoint, fingerprint: dict[str, str]) -> BaseRecord:
  """With a path that holds from any working folder."""
  name = base.hf_model
  if base.items is None:
    source = name if is_hub_name(name) else storage.absolute(name)
    return BaseRecord(kind="hf", source=source, revision=Repository(name, name).revision(), fingerprint=fingerprint)

  run = storage.locate(str(run_folder(config)))
  within_run = str(base.items).removeprefix(f"{run}/") if run in base.items.parents else ""
  return BaseRecord(kind="checkpoint", source=str(base.items), within_run=within_run, fingerprint=fingerprint)


def keep_with_run(config: Config, weights: Params) -> ResumePoint:
  """Saves a base that could not be found again, once, beside the run's checkpoints."""
  folder = storage.locate(str(run_folder(config))) / "base"
  earlier = job.gather(restore.saved_steps(folder) if jax.process_index() == 0 else [])[0]
  number = max(earlier, default=-1) + 1  # of starts that ended before their first checkpoint

  recorded = compatibility.recorded_config(config) | {"lora.enable_lora": False}
  saver = Saver(folder, asynchronous=False, keep=None, on_failure=job.end_if_shared)
  with contextlib.closing(saver):
    saver.save(number, {"params": weights}, CheckpointMetadata(config=recorded, rows_consumed=0))
  log(f"The base comes from no file, so it is saved once, in {folder}.")
  return ResumePoint(folder / str(number) / "items")
