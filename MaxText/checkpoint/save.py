"""A run's folder of checkpoints: `<step>/items` is MaxText's tree, and `<step>/run` is this project's metadata.

Orbax is imported where it is used, since it is slow to load and most dry runs need none of it.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath

from MaxText.checkpoint import literal_paths
from MaxText.checkpoint.checksums import checksums
from MaxText.checkpoint.metadata import CheckpointMetadata
from MaxText.system import storage
from MaxText.system.errors import RunError
from MaxText.system.log import warn


def set_aside(folder: epath.Path, step: int, reason: str) -> None:
  """Keeps a checkpoint under a name that neither resuming nor retention looks at."""
  names = (f"{step}.{reason}{f'-{count}' if count > 1 else ''}" for count in itertools.count(1))
  target = next(folder / name for name in names if not (folder / name).exists())
  with _reporting_errors(folder):
    (folder / str(step)).rename(target)
  warn(f"the checkpoint of step {step} is {reason}, and is kept as {target}.")


def _cannot_save(folder: epath.Path, error: BaseException) -> RunError:
  remedy = "Once it answers again, run" if storage.remote_trouble(error) else "Make room or mend the folder, then run"
  return RunError(
    f"Cannot save a checkpoint in {folder}: {storage.reason(error)[:400]}.\n"
    f"Earlier ones are whole. {remedy} again with the same run_name."
  )


@contextlib.contextmanager
def _reporting_errors(folder: epath.Path) -> Iterator[None]:
  try:
    yield
  except Exception as error:  # a bucket's errors have many types
    if not (isinstance(error, OSError | ValueError) or storage.remote_trouble(error)):
      raise
    raise _cannot_save(folder, error) from error


class _WatchedWrite:
  """One of Orbax's commit futures, which tells of its failure at once.

  Orbax itself may keep the error until the next save, or wait for the other processes for twenty minutes.
  """

  def __init__(self, write: Any, tell: Callable[[Exception], None]) -> None:
    self._write = write
    self._tell = tell

  def __getattr__(self, name: str) -> Any:
    return getattr(self._write, name)

  def result(self, timeout: float | None = None) -> Any:
    try:
      return self._write.result(timeout=timeout)
    except Exception as error:
      self._tell(error)
      raise


class Saver:
  """Orbax deletes an old checkpoint only once the new one is whole. `on_failure` is called from any thread."""

  def __init__(
    self, folder: epath.Path, asynchronous: bool, keep: int | None, on_failure: Callable[[RunError], None]
  ) -> None:
    import orbax.checkpoint as ocp

    options = ocp.CheckpointManagerOptions(
      max_to_keep=keep, enable_async_checkpointing=asynchronous, cleanup_tmp_directories=True
    )
    items = ocp.PyTreeCheckpointHandler(use_zarr3=True)
    begin_saving = items.async_save
    self.folder = folder
    self._failures: list[RunError] = []

    def tell(error: Exception) -> None:
      self._failures.append(_cannot_save(folder, error))
      on_failure(self._failures[0])

    async def begin_and_watch(*arguments: Any, **keywords: Any) -> list[_WatchedWrite]:
      return [_WatchedWrite(write, tell) for write in await begin_saving(*arguments, **keywords) or ()]

    items.async_save = begin_and_watch  # a subclass would put its own name in the checkpoint
    literal_paths.install()
    with _reporting_errors(folder):
      handlers = {"items": items, "run": ocp.JsonCheckpointHandler()}
      self._manager = ocp.CheckpointManager(folder, options=options, item_handlers=handlers)

  def save(self, step: int, state: Any, metadata: CheckpointMetadata) -> None:
    """Returns once the state is copied off the devices, so the next step may overwrite it."""
    import orbax.checkpoint as ocp

    stored = metadata.stored() | {"checksums": checksums(state)}
    # A chunk is the least that a reader can take, whether it is another mesh or an export.
    in_chunks = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=2**27), state)
    parts = ocp.args.Composite(items=ocp.args.PyTreeSave(state, in_chunks), run=ocp.args.JsonSave(stored))
    with _reporting_errors(self.folder):
      self._manager.save(step, args=parts, force=True)

  def check(self) -> None:
    """Raises if a save has failed in the background, so that no more work is done that cannot be kept."""
    if self._failures:
      raise self._failures[0]
    with _reporting_errors(self.folder):
      self._manager.check_for_errors()

  def close(self) -> None:
    """Waits until the last checkpoint is whole."""
    with _reporting_errors(self.folder):
      self._manager.close()
