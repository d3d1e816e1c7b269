"""Where a run starts: from its own newest whole checkpoint, from a named one, or from scratch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
from etils import epath

from MaxText.checkpoint import chunks, restore, save
from MaxText.checkpoint.metadata import BaseRecord, CheckpointMetadata, Damaged, has_lost_its_metadata, read_metadata
from MaxText.config import Config
from MaxText.config.paths import run_folder
from MaxText.sharding.weights import Params
from MaxText.system import job, reach, storage
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import is_hub_name
from MaxText.system.log import log, warn
from MaxText.training import compatibility, cooldown
from MaxText.training.lora import keys as lora_keys

Result = TypeVar("Result")


@dataclass(frozen=True)
class ResumePoint:
  items: epath.Path | None = None
  metadata: CheckpointMetadata | None = None
  whole: bool = False  # with the optimizer's state and the step
  step: int | None = None  # of a checkpoint in this run's own folder
  earlier: Sequence[int] = ()  # the steps to fall back on, newest first
  superseded: Sequence[int] = ()  # later steps, which the user has chosen to leave
  hf_model: str = ""
  peft_adapter: str = ""  # for the base that `items` or `hf_model` is
  given_weights: Params | None = None  # of a model that `fit` got. They take the place of any but a whole state's

  @property
  def source(self) -> str:
    """Empty if no stored weights are named."""
    return str(self.items or self.hf_model)

  @property
  def base(self) -> BaseRecord | None:
    """What `items` leaves out, if it holds LoRA's adapters."""
    return self.metadata.base if self.metadata else None

  @property
  def is_tuned(self) -> bool:
    """Whether the weights were last trained here, on conversations or on preferences between answers."""
    return bool(self.metadata and (self.metadata.config.get("use_sft") or self.metadata.config.get("use_dpo")))


def agreed(items: epath.Path, read: Callable[[], Result]) -> Result:
  """Reads something of a checkpoint. What one process cannot read is damaged for all."""
  try:
    result = read()
  except Damaged:
    job.gather(True)
    raise

  has_failed = job.gather(False)
  if any(has_failed):
    raise Damaged(items, f"process {has_failed.index(True)} cannot read its part")
  return result


def mend(items: epath.Path) -> None:
  """The one write to a checkpoint that is being read. Process 0 makes it, while the others wait."""
  agreed(items, lambda: restore.add_missing_index(items) if jax.process_index() == 0 else None)


def steps_done(point: ResumePoint) -> int | None:
  """Before the state is loaded. None unless the point is to give a whole state, and holds one."""
  if point.step is not None:
    return point.step + 1
  if not (point.whole and point.items):
    return None
  mend(point.items)
  return int(chunks.read_part(point.items, "step", ())) if "step" in restore.stored_tree(point.items) else None


def _named_model(config: Config, whole: bool) -> ResumePoint:
  for key in ("load_parameters_path", "load_full_state_path"):
    if config[key]:
      items = restore.find_items(config[key], config.cite(key))
      return ResumePoint(items, read_metadata(items), whole=whole and key == "load_full_state_path")
  return ResumePoint(hf_model=config.checkpoints.hf_model_path)


def named_start(config: Config, whole: bool = True) -> ResumePoint:
  """The checkpoint or the Hugging Face model that the keys name, if any. A checkpoint of adapters comes first."""
  model = _named_model(config, whole)
  path = config.lora.lora_restore_path
  if not path:
    return model

  cited = config.cite("lora.lora_restore_path")
  if model.base:
    raise UsageError(f"{cited} and {config.cite('load_parameters_path')} both name adapters. Keep one.")
  if not is_hub_name(path):
    reach.require(path, cited)
  if is_hub_name(path) or (storage.locate(path) / "adapter_config.json").exists():
    return dataclasses.replace(model, peft_adapter=path)

  items = restore.find_items(path, cited)
  adapters = ResumePoint(items, read_metadata(items))
  if not adapters.base:
    raise UsageError(f"{cited} holds a whole model, and no adapters. Name it with load_parameters_path.")
  return adapters


def _newest_of_run(config: Config) -> ResumePoint | None:
  folder = run_folder(config) / "checkpoints"
  for step in restore.saved_steps(folder):
    items = folder / str(step) / "items"
    with contextlib.suppress(Damaged):
      return ResumePoint(items, read_metadata(items))
  return None


def _as_cooldown(config: Config) -> Config:
  own = _newest_of_run(config)
  if own:
    return cooldown.resuming(config, own)
  parent = named_start(config)
  return cooldown.branching(config, parent, steps_done(parent))


def with_named_model(config: Config) -> Config:
  """A config that names a checkpoint gets the model and the adapters that it leaves open from there.

  A cool-down gets its schedule, and the rest of the way of training, too.
  """
  if config.optimizer.cooldown_steps and config.trains:
    return _as_cooldown(config)

  keys = config.lora
  is_at_hand = keys.lora_restore_path and not storage.is_remote(keys.lora_restore_path)
  may_name_adapters = keys.enable_lora and (config.command == "train" or not keys.lora_rank or is_at_hand)
  if not (compatibility.names_no_model(config) or may_name_adapters):  # so that compiling ahead needs no bucket
    return config

  try:
    named = named_start(config)
    config = compatibility.inherit_model(config, named.source, named.metadata)
  except UsageError:  # only if the run really starts from it must it be readable
    if not keys.lora_restore_path:
      return config
    own = _newest_of_run(config)
    if own is None:
      raise
    named = own
    config = compatibility.inherit_model(config, named.source, named.metadata)
  return lora_keys.inherit(config, named)


def _own_metadata(items: epath.Path) -> CheckpointMetadata | None:
  metadata = read_metadata(items)
  if metadata is None and has_lost_its_metadata(items):
    raise Damaged(items, "run/metadata beside it is missing")
  restore.stored_tree(items)
  return metadata


def own_checkpoints(config: Config, steps: Sequence[int]) -> Iterator[ResumePoint]:
  """Those of these steps whose descriptions can be read. Never ends: once they run out, the run is refused."""
  folder = run_folder(config) / "checkpoints"
  for index, step in enumerate(steps):
    items = folder / str(step) / "items"
    try:
      mend(items)
      metadata = agreed(items, functools.partial(_own_metadata, items))
    except Damaged as damage:
      warn(str(damage))
      continue

    changes = compatibility.model_changes(config, metadata) if metadata else []
    if changes:
      problem = f"{config.cite('run_name')} has a checkpoint of another model, {items}:"
      remedy = "Give the keys it was trained with to resume it, or another run_name to start anew."
      raise UsageError("\n".join([problem, *changes, remedy]))
    yield ResumePoint(items, metadata, whole=True, step=step, earlier=steps[index + 1 :])

  raise UsageError(
    f"There is no sound checkpoint to resume from in {folder}; nothing there was changed.\n"
    "Restore one from a copy, or choose another run_name to start anew."
  )


def find_start(config: Config) -> ResumePoint:
  """The run's newest checkpoint, unless `load_full_state_path` takes it back to an earlier one; or `named_start`."""
  folder = run_folder(config) / "checkpoints"
  lists = config.checkpoints.enable_checkpointing and jax.process_index() == 0
  steps = job.gather(restore.saved_steps(folder) if lists else [])[0]
  if not steps:
    return named_start(config)

  newest = next(own_checkpoints(config, steps))
  named = config.checkpoints.load_full_state_path
  if not named or storage.locate(str(folder)) not in storage.locate(named).parents:
    return newest

  # The same command must go back only once, or each preemption would undo the work since.
  if newest.metadata and not compatibility.changes(config, newest.metadata, ["load_full_state_path"]):
    log(f"This run has gone back to {named} before, and now goes on from where that led.")
    return newest

  name = restore.find_items(named, config.cite("load_full_state_path")).parent.name
  if not name.isdecimal():
    raise UsageError(f"{config.cite('load_full_state_path')} was set aside. Start another run_name from it.")
  later = [step for step in steps if step > int(name)]
  return dataclasses.replace(next(own_checkpoints(config, [int(name)])), superseded=later)


def set_later_checkpoints_aside(config: Config, point: ResumePoint) -> None:
  """Those after the one that the run resumes from, whose steps it will save again."""
  folder = run_folder(config) / "checkpoints"
  if point.step is not None and jax.process_index() == 0:
    # The newest goes last, so that a restart in between still goes back.
    for step in sorted(step for step in restore.saved_steps(folder) if step > point.step):
      save.set_aside(folder, step, "superseded" if step in point.superseded else "damaged")
  job.gather()
