"""How the project speaks to its user: errors, warnings, the log and the phrases they share."""

import contextlib
import difflib
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping

_TOKEN_VARIABLES = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "M_HF_ACCESS_TOKEN")
# The hub's tokens have 34 characters after their prefix. The last form is a mistyped hf_access_token=VALUE.
_TOKEN = re.compile(
  r"(?<![A-Za-z0-9])(?:(?:hf|api_org)_[A-Za-z0-9]{34}(?![A-Za-z0-9])|hf_(?:oauth|jwt)_[\w.-]{30,})"
  r"|(?<=hf_access_token:)\S+"
)

_muted = False
_secrets: set[str] = set()
_names: set[str] = set()


def keep_secret(value: str) -> None:
  """Masks a value in all later messages, whatever it looks like."""
  _secrets.add(value)


def show_name(name: str) -> None:
  """Leaves a name unmasked even if it has the form of a token, unless it is a known secret."""
  _names.add(name)


@contextlib.contextmanager
def own_secrets() -> Iterator[None]:
  """Forgets the secrets of a command once it has ended."""
  try:
    yield
  finally:
    _secrets.clear()
    _names.clear()


def _masked(match: re.Match[str]) -> str:
  return match[0] if any(match[0] in name for name in _names) else "***"


def without_tokens(text: str) -> str:
  """Masks the access tokens in use, and all that has the form of one: a mistyped command can put it anywhere."""
  values = {value.strip() for value in (*_secrets, *(os.environ.get(name, "") for name in _TOKEN_VARIABLES))}
  for value in sorted(values, key=len, reverse=True):
    if len(value) >= 8:
      text = text.replace(value, "***")
    elif len(value) >= 4:  # it may be part of other words; one that is shorter still would hide the figures
      text = re.sub(rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])", "***", text)
  return _TOKEN.sub(_masked, text)


class Refusal(ValueError):
  """Input that cannot work. The message names the cause and the remedy; commands exit with `status`."""

  status = 2

  def __init__(self, message: str) -> None:
    super().__init__(without_tokens(message))


class Failure(RuntimeError):
  """Work that began and could not finish. Commands print the message and exit with `status`."""

  status = 1

  def __init__(self, message: str) -> None:
    super().__init__(without_tokens(message))


class Diverged(Failure):
  """A step went wrong, and would again if the run were restarted as it is."""

  status = 3


class Interrupted(Failure):
  """The run was stopped from outside, and the same command will go on with it."""

  status = 75  # EX_TEMPFAIL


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
  with contextlib.suppress(OSError, Failure):  # the error may be that it cannot be written
    sys.stdout.flush()
  print("error: " + str(error).replace("\n", "\n       "), file=sys.stderr, flush=True)


def log(text: str) -> None:
  if not _muted:
    print(without_tokens(text), flush=True)


def warn(text: str) -> None:
  if not _muted:
    print(f"warning: {without_tokens(text)}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def signs_of_life(what: str, period: float = 15) -> Iterator[None]:
  """For work that says nothing for minutes."""
  is_over, began = threading.Event(), time.monotonic()

  def speak() -> None:
    with contextlib.suppress(OSError, Failure):
      while not is_over.wait(period):
        log(f"{what}: {time.monotonic() - began:.0f} s so far.")

  threading.Thread(target=speak, name="signs of life", daemon=True).start()
  try:
    yield
  finally:
    is_over.set()


def suggest(name: str, known: Iterable[str]) -> str:
  """A sentence that offers the nearest known name, with a leading space; empty if none is near."""
  nearest = difflib.get_close_matches(name.lower(), list(known), n=1)
  return f" Did you mean {nearest[0]}?" if nearest else ""


def some(items: Iterable[object], most: int = 8) -> str:
  """The first few items, and a count of the rest."""
  names = [str(item) for item in items]
  return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def human_bytes(count: float) -> str:
  for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
    if abs(count) < 1024 or unit == "TiB":
      break
    count /= 1024
  return f"{count:.0f} B" if unit == "B" else f"{count:.2f} {unit}"


def first_line(error: BaseException) -> str:
  if isinstance(error, OSError) and error.errno:
    return os.strerror(error.errno)
  return (str(error).strip() or type(error).__name__).splitlines()[0]


def shape_differences(stored: Mapping[str, tuple[int, ...]], needed: Mapping[str, tuple[int, ...]]) -> list[str]:
  """Lines on how stored arrays differ from those that a model needs."""
  differences = {
    "missing from it": sorted(needed.keys() - stored.keys()),
    "only in it": sorted(stored.keys() - needed.keys()),
    "of another shape": [
      f"{path} (stored {list(stored[path])}, needed {list(shape)})"
      for path, shape in needed.items()
      if stored.get(path, shape) != shape
    ],
  }
  return [f"{kind}: {some(paths, 12)}" for kind, paths in differences.items() if paths]
