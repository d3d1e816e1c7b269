"""The log, warnings and errors as the user reads them. The first two go through the logger "MaxText"."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from MaxText.system.errors import RunError
from MaxText.system.secrets import without_tokens

LOGGER_NAME = "MaxText"


@dataclass
class _Quiet:
  is_muted: bool = False  # another process of the job speaks for this one
  silences: int = 0  # the `silence` blocks that are open


class _Console(logging.Handler):
  """Prints to the standard streams as they are at that moment. An error in writing reaches whoever logged."""

  def handle(self, record: logging.LogRecord) -> bool:
    # Without the handler's lock: a thread that waits on a full stdout must not keep the watchdog from stderr.
    self.emit(record)
    return True

  def emit(self, record: logging.LogRecord) -> None:
    if record.levelno >= logging.WARNING:
      print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
    else:
      print(record.getMessage(), flush=True)


_quiet = _Quiet()
_console = _Console()


def _logger() -> logging.Logger:
  """Sets the logger up when it is first used. A level or further handlers that the user gave it stay."""
  logger = logging.getLogger(LOGGER_NAME)
  if _console not in logger.handlers:
    logger.addHandler(_console)
    logger.propagate = False  # the root's handlers would print each line again
    logger.setLevel(logger.level or logging.INFO)
  return logger


@contextlib.contextmanager
def restoring_log() -> Iterator[None]:
  """Undoes `mute`, and the logger's set-up, at the end."""
  logger = logging.getLogger(LOGGER_NAME)
  was_set_up = _console in logger.handlers
  was_muted = _quiet.is_muted
  level = logger.level
  propagates = logger.propagate
  try:
    yield
  finally:
    _quiet.is_muted = was_muted
    if not was_set_up:
      logger.removeHandler(_console)
      logger.setLevel(level)
      logger.propagate = propagates


def mute() -> None:
  """Leaves the log to process 0 from now on, so that a job of many processes logs once."""
  _quiet.is_muted = True


def is_muted() -> bool:
  """Whether this process leaves the job's output to process 0."""
  return _quiet.is_muted


@contextlib.contextmanager
def silence() -> Iterator[None]:
  """Drops the log and warnings for a while, in all threads."""
  _quiet.silences += 1
  try:
    yield
  finally:
    _quiet.silences -= 1


def is_heard(level: int = logging.INFO) -> bool:
  """Whether a message of this level would be shown now."""
  return not (_quiet.is_muted or _quiet.silences) and _logger().isEnabledFor(level)


def log(text: str) -> None:
  if is_heard(logging.INFO):
    _logger().info(without_tokens(text), stacklevel=2)


def warn(text: str) -> None:
  if is_heard(logging.WARNING):
    _logger().warning(without_tokens(text), stacklevel=2)


def print_error(error: object) -> None:
  """Says what ends a command. Nothing silences this."""
  with contextlib.suppress(OSError, RunError):  # the error may be that it cannot be written
    sys.stdout.flush()
  print("error: " + str(error).replace("\n", "\n       "), file=sys.stderr, flush=True)


@contextlib.contextmanager
def log_progress(what: str, period: float = 15) -> Iterator[None]:
  """Logs the time taken every `period` seconds, for work that says nothing for minutes."""
  is_over = threading.Event()
  began = time.monotonic()

  def speak() -> None:
    with contextlib.suppress(OSError, RunError):
      while not is_over.wait(period):
        log(f"{what}: {time.monotonic() - began:.0f} s so far.")

  threading.Thread(target=speak, name="progress", daemon=True).start()
  try:
    yield
  finally:
    is_over.set()
