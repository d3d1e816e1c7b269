"""The log, warnings and errors as the user reads them."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from MaxText.system.errors import RunError
from MaxText.system.secrets import without_tokens

_muted = False


def mute() -> None:
  """Silences this process, so that a job of many logs once."""
  global _muted
  _muted = True


@contextlib.contextmanager
def silence() -> Iterator[None]:
  global _muted
  before, _muted = _muted, True
  try:
    yield
  finally:
    _muted = before


def is_muted() -> bool:
  return _muted


def print_error(error: object) -> None:
  with contextlib.suppress(OSError, RunError):  # the error may be that it cannot be written
    sys.stdout.flush()
  print("error: " + str(error).replace("\n", "\n       "), file=sys.stderr, flush=True)


def log(text: str) -> None:
  if not _muted:
    print(without_tokens(text), flush=True)


def warn(text: str) -> None:
  if not _muted:
    print(f"warning: {without_tokens(text)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def log_progress(what: str, period: float = 15) -> Iterator[None]:
  """For work that says nothing for minutes."""
  is_over, began = threading.Event(), time.monotonic()

  def speak() -> None:
    with contextlib.suppress(OSError, RunError):
      while not is_over.wait(period):
        log(f"{what}: {time.monotonic() - began:.0f} s so far.")

  threading.Thread(target=speak, name="signs of life", daemon=True).start()
  try:
    yield
  finally:
    is_over.set()
