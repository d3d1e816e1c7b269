"""Standard output and error that may be closed, on a full disk or a pipe without a reader.

The streams themselves are wrapped, so that this holds for all that any library prints.
"""

import contextlib
import io
import itertools
import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

from MaxText.system.errors import RunError, first_line
from MaxText.system.log import warn
from MaxText.system.secrets import without_tokens

_STALL_SECONDS = 1  # that the log's reader may pause once the run is asked to stop
_PAUSE_SECONDS = 60  # that the reader of metrics may pause
_PAUSE_SECONDS_IN_A_STOP = 5

_stopping = threading.Event()


class LostOutput(RunError):
  """Standard output cannot be written."""

  def __init__(self, error: Exception) -> None:
    super().__init__(f"Cannot write to standard output: {first_line(error)}. Make room, or send it elsewhere.")
    self.reader_has_gone = isinstance(error, BrokenPipeError)


def _point_at_nothing(descriptor: int, flags: int = os.O_WRONLY) -> None:
  nothing = os.open(os.devnull, flags)
  if nothing != descriptor:
    os.dup2(nothing, descriptor)
    os.close(nothing)
  os.set_inheritable(descriptor, True)


class _Stream:
  """Hands the errors of writing to `on_error`. Each write is tried anew, since a disk may get room again."""

  def __init__(self, stream: TextIO, on_error: Callable[[Exception], None], clean: Callable[[str], str] = str) -> None:
    self._stream = stream
    self._on_error = on_error
    self._clean = clean

  def __getattr__(self, name: str) -> Any:
    return getattr(self._stream, name)

  def write(self, text: str) -> int:
    _drop_stalled()
    try:
      self._stream.write(self._clean(text))
    except (OSError, ValueError) as error:  # the latter if it is closed
      self._on_error(error)
    return len(text)

  def flush(self) -> None:
    _drop_stalled()
    try:
      self._stream.flush()
    except (OSError, ValueError) as error:
      self._on_error(error)


def _open_closed_streams() -> None:
  """The next file to be opened would take a closed stream's descriptor, and get all that native code prints."""
  # Standard output is opened for reading, so that writing still fails.
  for descriptor, flags in ((0, os.O_RDONLY), (1, os.O_RDONLY), (2, os.O_WRONLY)):
    try:
      os.fstat(descriptor)
    except OSError:
      _point_at_nothing(descriptor, flags)

  sys.stdout = sys.stdout or open(1, "w", closefd=False)  # noqa: SIM115
  sys.stderr = sys.stderr or open(2, "w", closefd=False)  # noqa: SIM115


def _drop_unwritten(stream: TextIO) -> None:
  """Python's own last flush would fail too, and change the exit status."""
  try:
    stream.flush()
  except (OSError, ValueError):
    with contextlib.suppress(OSError, ValueError):
      _point_at_nothing(stream.fileno())


def has_room(descriptor: int, seconds: float = 0) -> bool:
  """Whether a write of up to PIPE_BUF bytes would not wait. O_NONBLOCK would change all that share the descriptor."""
  poller = select.poll()  # select.select takes no descriptor above 1023
  poller.register(descriptor, select.POLLOUT)
  return bool(poller.poll(1000 * seconds))


def wait_for_room(descriptor: int) -> bool:
  """False if the reader has stalled."""
  for waited in itertools.count(1):
    if has_room(descriptor, 1):
      return True
    if waited >= (_PAUSE_SECONDS_IN_A_STOP if _stopping.is_set() else _PAUSE_SECONDS):
      break
  return False


def _drop_stalled() -> None:
  if not _stopping.is_set():
    return
  for descriptor in (1, 2):
    with contextlib.suppress(OSError):
      if not has_room(descriptor, _STALL_SECONDS):
        _point_at_nothing(descriptor)


def abandon_stalled() -> None:
  """From now on, gives up a pipe or terminal that takes no more, such as a pager's, so that a run can go on to save."""
  _stopping.set()
  _drop_stalled()


def wait_for_readers() -> None:
  """Ends what `abandon_stalled` began. A stream that was given up stays so."""
  _stopping.clear()


@contextlib.contextmanager
def guarded(needs_output: bool) -> Iterator[list[LostOutput]]:
  """Gives a list that gets the first loss of standard output. With `needs_output`, each loss is raised too.

  Trouble with standard error ends nothing.
  """
  losses: list[LostOutput] = []

  def lose(error: Exception) -> None:
    if not losses:
      losses.append(LostOutput(error))
      if not needs_output:
        warn(f"cannot write the log: {first_line(error)}. The run goes on, and saves its checkpoints.")
    if needs_output:
      raise losses[0]

  _open_closed_streams()
  out = sys.stdout
  err = sys.stderr
  for stream in (out, err):
    if isinstance(stream, io.TextIOWrapper):
      with contextlib.suppress(OSError, ValueError):
        stream.reconfigure(errors="backslashreplace")  # for text that the locale lacks

  sys.stdout = cast(TextIO, _Stream(out, lose))
  sys.stderr = cast(TextIO, _Stream(err, lambda _: None, without_tokens))
  try:
    yield losses
  finally:
    sys.stdout = out
    sys.stderr = err
    _drop_unwritten(out)
    _drop_unwritten(err)
    wait_for_readers()
