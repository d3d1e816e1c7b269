"""Where a run starts: from its own newest sound checkpoint, from a named one, or from scratch."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import jax
import numpy as np
from etils import epath

from MaxText.checkpoint import restack, restore, save
from MaxText.checkpoint.metadata import CheckpointMetadata, Damaged, has_lost_its_record, read_metadata
from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.config.paths import run_folder
from MaxText.model.transformer import Transformer
from MaxText.sharding.weights import Params
from MaxText.system import job, storage
from MaxText.system.errors import UsageError
from MaxText.system.log import log, warn
from MaxText.training import compatibility
from MaxText.training.hf_import import import_params, open_importer
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.step import State, StepFunctions, stored_part

Result = TypeVar("Result")


@dataclass(frozen=True)
class ResumePoint:
  items: epath.Path | None = None
  record: CheckpointMetadata | None = None
  whole: bool = False  # with the optimizer's state and the step
  step: int | None = None  # of a checkpoint in this run's own folder
  earlier: Sequence[int] = ()  # the steps to fall back on, newest first
  superseded: Sequence[int] = ()  # later steps, which the user has chosen to leave
  hf_model: str = ""

  @property
  def source(self) -> str:
    """Empty if the weights are to be drawn."""
    return str(self.items or self.hf_model)

  @property
  def is_tuned(self) -> bool:
    """Whether the weights were last trained here, on conversations."""
    return bool(self.record and self.record.config.get("use_sft"))


def _agreed(items: epath.Path, work: Callable[[], Result]) -> Result:
  """What one process cannot read is damaged for all."""
  try:
    result = work()
  except Damaged:
    job.gather(True)
    raise
  if any(verdicts := job.gather(False)):
    raise Damaged(items, f"process {verdicts.index(True)} cannot read its part")
  return result


def _mend(items: epath.Path) -> None:
  """The one write to a checkpoint that is being read. Process 0 makes it, while the others wait."""
  _agreed(items, lambda: restore.add_missing_index(items) if jax.process_index() == 0 else None)


def named_start(config: Config, whole: bool = True) -> ResumePoint:
  for key in ("load_parameters_path", "load_full_state_path"):
    if config[key]:
      items = restore.find_items(config[key], config.cite(key))
      return ResumePoint(items, read_metadata(items), whole=whole and key == "load_full_state_path")
  return ResumePoint(hf_model=config.checkpoints.hf_model_path)


def with_named_model(config: Config) -> Config:
  """A config that names a checkpoint and no model gets the checkpoint's."""
  with contextlib.suppress(UsageError):  # only if the run really starts from it must it be readable
    if compatibility.names_no_model(config) and (named := named_start(config)):
      return compatibility.inherit_model(config, named.source, named.record)
  return config


def _own_record(items: epath.Path) -> CheckpointMetadata | None:
  if (record := read_metadata(items)) is None and has_lost_its_record(items):
    raise Damaged(items, "run/metadata beside it is missing")
  restore.stored_tree(items)
  return record


def _own_starts(config: Config, steps: Sequence[int]) -> Iterator[ResumePoint]:
  """Those of these steps whose descriptions can be read. Never ends: once they run out, the run is refused."""
  folder = run_folder(config) / "checkpoints"
  for index, step in enumerate(steps):
    items = folder / str(step) / "items"
    try:
      _mend(items)
      record = _agreed(items, lambda: _own_record(items))  # noqa: B023
    except Damaged as damage:
      warn(str(damage))
      continue
    if record and (changes := compatibility.model_changes(config, record)):
      remedy = "Give the keys it was trained with to resume it, or another run_name to start anew."
      raise UsageError(
        "\n".join([f"{config.cite('run_name')} has a checkpoint of another model, {items}:", *changes, remedy])
      )
    yield ResumePoint(items, record, whole=True, step=step, earlier=steps[index + 1 :])
  raise UsageError(
    f"There is no sound checkpoint to resume from in {folder}; nothing there was changed.\n"
    "Restore one from a copy, or choose another run_name to start anew."
  )


def find_start(config: Config) -> ResumePoint:
  folder = run_folder(config) / "checkpoints"
  lists = config.checkpoints.enable_checkpointing and jax.process_index() == 0
  if not (steps := job.gather(restore.saved_steps(folder) if lists else [])[0]):
    return named_start(config)
  newest, named = next(_own_starts(config, steps)), config.checkpoints.load_full_state_path
  if not named or storage.locate(str(folder)) not in storage.locate(named).parents:
    return newest
  # The same command must go back only once, or each preemption would undo the work since.
  if newest.record and not compatibility.changes(config, newest.record, ["load_full_state_path"]):
    log(f"This run has gone back to {named} before, and now goes on from where that led.")
    return newest
  if not (name := restore.find_items(named, config.cite("load_full_state_path")).parent.name).isdecimal():
    raise UsageError(f"{config.cite('load_full_state_path')} was set aside. Start another run_name from it.")
  later = [step for step in steps if step > int(name)]
  return dataclasses.replace(next(_own_starts(config, [int(name)])), superseded=later)


def _wanted(steps: StepFunctions, start: ResumePoint) -> State:
  return stored_part(steps.abstract_state) if start.whole else {"params": steps.abstract_state["params"]}


def stacked_as_stored(config: Config, model: Transformer, start: ResumePoint) -> Config:
  assert start.items
  _mend(start.items)
  axis = start.record.config.get("param_scan_axis") if start.record else None
  keys = restack.stacking_keys(restore.stored_tree(start.items), model, axis)
  return (
    config if all(config[key] == value for key, value in keys.items()) else with_settings(config, keys, "as stored")
  )


def _as_stored(steps: StepFunctions, start: ResumePoint) -> StepFunctions:
  config = stacked_as_stored(steps.config, steps.spec.model, start)
  return steps if config is steps.config else StepFunctions(make_run_spec(config, steps.spec.target), steps.ctx)


def check_start(steps: StepFunctions, start: ResumePoint) -> None:
  if start.items:
    restore.check_fits(start.items, _wanted(_as_stored(steps, start), start))
  elif start.hf_model:
    open_importer(steps)
  if start.record and (changes := compatibility.model_changes(steps.config, start.record)):
    warn(f"these weights were trained as another model: {'; '.join(changes)}.")


def _restore(steps: StepFunctions, start: ResumePoint) -> State:
  items, stored = start.items, _as_stored(steps, start)
  assert items
  state = _agreed(items, lambda: restore.restore(items, _wanted(stored, start)))
  if start.record:
    restore.verify(items, state, start.record.checksums)
  if stored is steps:
    return state
  return restack.restacked(state, stored.spec.model, steps.spec.model, _wanted(steps, start))


def load_params(steps: StepFunctions, start: ResumePoint) -> Params:
  if start.items:
    return _restore(steps, dataclasses.replace(start, whole=False))["params"]
  return import_params(steps) if start.hf_model else steps.initial_params()


def _with_recent_steps(state: State, steps: StepFunctions, record: CheckpointMetadata | None) -> State:
  if not (like := steps.abstract_state.get("recent")):
    return state
  recorded = np.array(record.recent if record and record.recent else [[], []], np.float32)
  recent = np.concatenate([np.full(like.shape, np.nan, np.float32), recorded], 1)[:, -like.shape[1] :]
  return state | {"recent": jax.make_array_from_callback(like.shape, like.sharding, recent.__getitem__)}


def load_state(steps: StepFunctions, start: ResumePoint) -> tuple[State, ResumePoint]:
  """The state, and the start that it came from, which is an earlier one if this one proves damaged."""
  if not start.whole:
    if start.source:
      log(f"Starting from the weights in {start.source}.")
    return steps.initial_state(load_params(steps, start)), start
  fallbacks = _own_starts(steps.config, start.earlier)
  while True:
    try:
      return _with_recent_steps(_restore(steps, start), steps, start.record), start
    except Damaged as damage:
      if start.step is None:
        raise
      warn(str(damage))
    check_start(steps, start := next(fallbacks))


def clear_the_way(config: Config, start: ResumePoint) -> None:
  """Sets aside the checkpoints after the one that the run resumes from."""
  folder = run_folder(config) / "checkpoints"
  if start.step is not None and jax.process_index() == 0:
    # The newest goes last, so that a restart in between still goes back.
    for step in sorted(step for step in restore.saved_steps(folder) if step > start.step):
      save.set_aside(folder, step, "superseded" if step in start.superseded else "damaged")
  job.gather()
