"""A run's folder of checkpoints: `<step>/items` is MaxText's tree, and `<step>/run` is this project's record."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from MaxText.messages import Failure, Refusal, first_line

FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class Record:
  config: dict[str, Any]
  rows_consumed: int
  data_checksum: int | None  # CRC-32 of the training tokens; None for synthetic ones
  format_version: int = FORMAT_VERSION


def read_record(items: Path) -> Record | None:
  """The record beside an `items` folder. Checkpoints of Google's MaxText have none."""
  path = items.parent / "run" / "metadata"
  if not path.exists():
    return None
  try:
    stored = json.loads(path.read_bytes())
    if stored["format_version"] <= FORMAT_VERSION:
      return Record(**stored)
  except (OSError, ValueError, KeyError, TypeError) as error:
    raise Refusal(
      f"{path} is damaged: {first_line(error)}. Move that step's folder away to use an earlier one."
    ) from None
  raise Refusal(f"{items} has format version {stored['format_version']}, newer than this release reads. Upgrade it.")


def newest_items(folder: Path) -> Path | None:
  """Orbax gives a step's folder its plain number only once it is whole."""
  steps = [path for path in folder.glob("*") if path.name.isdecimal() and path.is_dir()]
  return max(steps, key=lambda path: int(path.name)) / "items" if steps else None


class Saver:
  def __init__(self, folder: Path, asynchronous: bool, keep: int | None) -> None:
    options = ocp.CheckpointManagerOptions(
      max_to_keep=keep, enable_async_checkpointing=asynchronous, cleanup_tmp_directories=True
    )
    handlers = {"items": ocp.PyTreeCheckpointHandler(use_zarr3=True), "run": ocp.JsonCheckpointHandler()}
    self.folder = folder
    with self._reporting_errors():
      self._manager = ocp.CheckpointManager(folder, options=options, item_handlers=handlers)

  @contextlib.contextmanager
  def _reporting_errors(self) -> Iterator[None]:
    try:
      yield
    except (OSError, ValueError) as error:
      raise Failure(
        f"Cannot save a checkpoint in {self.folder}: {first_line(error)}.\n"
        "Earlier ones are whole. Make room or mend the folder, then run again with the same run_name."
      ) from error

  def save(self, step: int, state: Any, record: Record) -> None:
    """Returns once the state is copied off the devices, so the next step may overwrite it."""
    parts = ocp.args.Composite(items=ocp.args.PyTreeSave(state), run=ocp.args.JsonSave(dataclasses.asdict(record)))
    with self._reporting_errors():
      self._manager.save(step, args=parts, force=True)

  def close(self) -> None:
    """Waits until the last checkpoint is whole."""
    with self._reporting_errors():
      self._manager.close()
