"""Where a run starts: from its own newest sound checkpoint, from a named one, or from scratch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import numpy as np
from etils import epath

from MaxText import storage
from MaxText.checkpoint import restore, store
from MaxText.checkpoint.record import Damaged, Record, has_lost_its_record, read_record
from MaxText.config import Config
from MaxText.messages import Refusal, log, warn
from MaxText.program.step import State, Steps, stored_part
from MaxText.runtime import job
from MaxText.training import continuity

Result = TypeVar("Result")


@dataclass(frozen=True)
class Start:
  items: epath.Path | None = None
  record: Record | None = None
  whole: bool = False  # with the optimizer's state and the step
  step: int | None = None  # of a checkpoint in this run's own folder
  earlier: Sequence[int] = ()  # the steps to fall back on, newest first
  superseded: Sequence[int] = ()  # later steps, which the user has chosen to leave


def run_folder(config: Config) -> epath.Path:
  return storage.locate(config.run.base_output_directory) / config.run.run_name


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


def named_start(config: Config) -> Start:
  for key in ("load_parameters_path", "load_full_state_path"):
    if config[key]:
      items = restore.find_items(config[key], config.cite(key))
      return Start(items, read_record(items), whole=key == "load_full_state_path")
  return Start()


def _own_record(items: epath.Path) -> Record | None:
  if (record := read_record(items)) is None and has_lost_its_record(items):
    raise Damaged(items, "run/metadata beside it is missing")
  restore.stored_tree(items)
  return record


def _own_starts(config: Config, steps: Sequence[int]) -> Iterator[Start]:
  """Those of these steps whose descriptions can be read. Never ends: once they run out, the run is refused."""
  folder = run_folder(config) / "checkpoints"
  for index, step in enumerate(steps):
    items = folder / str(step) / "items"
    try:
      record = _agreed(items, lambda: _own_record(items))  # noqa: B023
    except Damaged as damage:
      warn(str(damage))
      continue
    if record and (changes := continuity.changes(config, record, continuity.MODEL_KEYS)):
      remedy = "Give the keys it was trained with to resume it, or another run_name to start anew."
      raise Refusal(
        "\n".join([f"{config.cite('run_name')} has a checkpoint of another model, {items}:", *changes, remedy])
      )
    yield Start(items, record, whole=True, step=step, earlier=steps[index + 1 :])
  raise Refusal(
    f"There is no sound checkpoint to resume from in {folder}; nothing there was changed.\n"
    "Restore one from a copy, or choose another run_name to start anew."
  )


def find_start(config: Config) -> Start:
  folder = run_folder(config) / "checkpoints"
  lists = config.checkpoints.enable_checkpointing and jax.process_index() == 0
  if not (steps := job.gather(store.saved_steps(folder) if lists else [])[0]):
    return named_start(config)
  newest, named = next(_own_starts(config, steps)), config.checkpoints.load_full_state_path
  if not named or storage.locate(str(folder)) not in storage.locate(named).parents:
    return newest
  # The same command must go back only once, or each preemption would undo the work since.
  if newest.record and not continuity.changes(config, newest.record, ["load_full_state_path"]):
    log(f"This run has gone back to {named} before, and now goes on from where that led.")
    return newest
  if not (name := restore.find_items(named, config.cite("load_full_state_path")).parent.name).isdecimal():
    raise Refusal(f"{config.cite('load_full_state_path')} was set aside. Start another run_name from it.")
  later = [step for step in steps if step > int(name)]
  return dataclasses.replace(next(_own_starts(config, [int(name)])), superseded=later)


def _wanted(steps: Steps, start: Start) -> State:
  return stored_part(steps.abstract_state) if start.whole else {"params": steps.abstract_state["params"]}


def check_start(steps: Steps, start: Start) -> None:
  if start.items:
    restore.check_fits(start.items, _wanted(steps, start))
  if start.record and (changes := continuity.changes(steps.config, start.record, continuity.MODEL_KEYS)):
    warn(f"these weights were trained as another model: {'; '.join(changes)}.")


def _restore(steps: Steps, start: Start) -> State:
  items = start.items
  assert items
  state = _agreed(items, lambda: restore.restore(items, _wanted(steps, start)))
  if start.record:
    restore.verify(items, state, start.record.checksums)
  return state


def load_params(steps: Steps, start: Start) -> Any:
  if start.items is None:
    return steps.initial_params()
  return _restore(steps, dataclasses.replace(start, whole=False))["params"]


def _with_recent_steps(state: State, steps: Steps, record: Record | None) -> State:
  if not (like := steps.abstract_state.get("recent")):
    return state
  recorded = np.array(record.recent if record and record.recent else [[], []], np.float32)
  recent = np.concatenate([np.full(like.shape, np.nan, np.float32), recorded], 1)[:, -like.shape[1] :]
  return state | {"recent": jax.make_array_from_callback(like.shape, like.sharding, recent.__getitem__)}


def load_state(steps: Steps, start: Start) -> tuple[State, Start]:
  """The state, and the start that it came from, which is an earlier one if this one proves damaged."""
  if not start.whole:
    if start.items:
      log(f"Starting from the weights in {start.items}.")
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


def clear_the_way(config: Config, start: Start) -> None:
  """Sets aside the checkpoints after the one that the run resumes from."""
  folder = run_folder(config) / "checkpoints"
  if start.step is not None and jax.process_index() == 0:
    # The newest goes last, so that a restart in between still goes back.
    for step in sorted(step for step in store.saved_steps(folder) if step > start.step):
      store.set_aside(folder, step, "superseded" if step in start.superseded else "damaged")
  job.gather()
