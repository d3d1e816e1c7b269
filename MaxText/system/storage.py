"""Files that may be local or in a bucket, and why one cannot be reached.

A path is a str. Local files go through `os`, which alone has links, pipes and atomic renames, and all others through
fsspec. `locate` gives the kind of path that Orbax takes, and is only for a run's folder and its checkpoints.
"""

import contextlib
import errno
import io
import os
import re
import secrets
import shutil
import socket
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from MaxText.system.errors import RunError, UsageError, first_line

if TYPE_CHECKING:
  from etils import epath

DOWN = "the server is down or cannot be reached"
SLOW = "the server is too slow to answer"
RATE_LIMITED = "the server is limiting its rate"

_NO_DAMAGE = (
  *(errno.EACCES, errno.EPERM, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE),
  *(errno.EROFS, errno.ENOSPC, errno.EDQUOT),  # for a checkpoint that needs its index written
)
_MOST_LINKS = 40  # in a chain, as for the kernel
_LONGEST_REASON = 400  # characters: TensorStore's run to pages

# The errors of httpx, requests, aiohttp and google-auth, by the names of their classes, which need no imports.
_TIMEOUTS = {"TimeoutError", "TimeoutException", "Timeout"}
_OUTAGES = {
  *("ConnectionError", "NetworkError", "RemoteProtocolError", "ProxyError", "ChunkedEncodingError"),
  *("ClientConnectionError", "ClientPayloadError"),
}


def is_remote(path: object) -> bool:
  return "://" in str(path)


def absolute(text: str) -> str:
  """The path as it holds from any working folder."""
  return text if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def resolved(text: str) -> str:
  """One spelling for all paths that lead to the same place, links too."""
  return text if is_remote(text) else os.path.realpath(os.path.expanduser(text))


def locate(text: str) -> "epath.Path":
  """A path of Orbax's own path layer, which holds from any working folder."""
  from etils import epath

  return epath.Path(resolved(text))


def obstacle_to_checkpoints(folder: str) -> str | None:
  """Why Orbax and TensorStore could not keep checkpoints in a folder, if so."""
  path = folder if is_remote(folder) else os.path.realpath(folder)
  if is_remote(path) and re.search(r"[][*?#]", path):
    return "the clients of a bucket take * ? [ ] and # for a pattern or the end of the name"
  if re.search("[\ud800-\udfff]", path):
    return "the name is not valid UTF-8 in this locale"
  if not is_remote(path) and (taken := re.search(r"^/(gs|s3|az|hf)(/|$)|gs:(/|$)", path)):
    return f"Orbax takes {taken[0]} for the start of a URL"
  if "\\" in path:
    return "TensorStore takes a backslash for a slash"
  if re.search(r"\.__lock(/|$)", path):
    return "TensorStore keeps names that end in .__lock for itself"
  return None


def _descriptor(path: str) -> int | None:
  """The open file that a path such as /dev/stdout stands for."""
  for _ in range(_MOST_LINKS):
    folder, name = os.path.split(path)
    if name.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
      return int(name)
    if not os.path.islink(path):
      break
    path = os.path.join(folder, os.readlink(path))
  return None


def is_stream(path: str) -> bool:
  """Whether this is a terminal, a pipe or the like, which is written to and never replaced."""
  try:
    return _descriptor(path) is not None or stat.S_IFMT(os.stat(path).st_mode) in (stat.S_IFCHR, stat.S_IFIFO)
  except OSError:
    return False


def open_for_appending(path: str) -> io.FileIO:
  """Unbuffered. /dev/stdout is not opened anew: if it leads to a file, the log would then overwrite this."""
  descriptor = _descriptor(path)
  return io.FileIO(path, "a") if descriptor is None else io.FileIO(os.dup(descriptor), "w")


def file_system(url: str, **options: Any) -> Any:
  """fsspec's, for listing files and for a bucket's other operations."""
  import fsspec

  # Listings are not remembered, since other machines write to the same folders.
  return fsspec.filesystem(url.partition("://")[0] if is_remote(url) else "file", use_listings_cache=False, **options)


def causes(error: BaseException) -> list[BaseException]:
  """The error, and then those that led to it."""
  chain = [error]
  while (earlier := chain[-1].__cause__ or chain[-1].__context__) and earlier not in chain:
    chain.append(earlier)
  return chain


def http_status(error: BaseException) -> int | None:
  """The status of the response that an error reports, wherever its client keeps it."""
  candidates = [
    getattr(getattr(error, "response", None), "status_code", None),  # httpx and requests
    getattr(error, "status", None),  # aiohttp
    getattr(error, "code", None),  # gcsfs and Google's clients
    *re.findall(r"(?:\[HTTP code |http_response_code=')(\d+)", str(error)),  # TensorStore
  ]
  return next((int(text) for text in map(str, candidates) if re.fullmatch(r"[1-5]\d\d", text)), None)


def _own_trouble(error: BaseException) -> str | None:
  status = http_status(error)
  if status == 429:
    return RATE_LIMITED
  if status in (408, 504):
    return SLOW
  if status is not None:
    return DOWN if status >= 500 else None

  kinds = {kind.__name__ for kind in type(error).__mro__}
  if "OfflineModeIsEnabled" in kinds:
    return "HF_HUB_OFFLINE forbids asking the server"
  if kinds & _TIMEOUTS or "curl_code='28'" in str(error):
    return SLOW
  if isinstance(error, BrokenPipeError):  # a ConnectionError, but most often of a pipe
    return None
  return DOWN if kinds & _OUTAGES or isinstance(error, socket.gaierror) or "curl_code=" in str(error) else None


def remote_trouble(error: BaseException) -> str | None:
  """A phrase for the outage, timeout or rate limit in an error or its causes. None for any other error."""
  return next(filter(None, map(_own_trouble, causes(error))), None)


def system_code(error: BaseException) -> int | None:
  """The errno in an error or its causes. TensorStore has it only in its text, after long paths."""
  for cause in causes(error):
    if isinstance(cause, OSError) and cause.errno:
      return cause.errno
    if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(cause)):
      return int(code[1] or code[2])
  return None


def is_denied(error: BaseException) -> bool:
  """Whether a server refused the credentials, or there were none to be had."""
  return any(
    http_status(cause) in (401, 403)
    or str(cause).startswith(("Forbidden: ", "UNAUTHENTICATED: "))  # gcsfs's 403, and TensorStore without a token
    or type(cause).__module__.startswith("google.auth")
    for cause in causes(error)
  )


def is_no_damage(error: BaseException) -> bool:
  """Whether a read failed for a cause that says nothing about the file."""
  return bool(remote_trouble(error)) or is_denied(error) or system_code(error) in _NO_DAMAGE


def reason(error: BaseException) -> str:
  """Why a file could not be read or written, as a phrase."""
  if trouble := remote_trouble(error):
    return trouble
  code = system_code(error)
  return os.strerror(code) if code else first_line(error).rstrip(".")


def open_for_reading(path: str) -> IO[bytes]:
  if is_remote(path):
    return io.BufferedReader(file_system(path).open(path, "rb"))  # a bucket's own readline takes no limit
  return open(os.path.expanduser(path), "rb")


def read_bytes(path: str) -> bytes:
  if is_remote(path):
    return file_system(path).cat_file(path)
  with open_for_reading(path) as file:
    return file.read()


def read_ranges(url: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
  """The bytes at each start and size. A bucket is asked for all of them at once."""
  if is_remote(url):
    starts = [start for start, _ in ranges]
    ends = [start + size for start, size in ranges]
    parts = file_system(url).cat_ranges([url] * len(ranges), starts, ends)
    for part in parts:
      if isinstance(part, Exception):
        raise OSError(reason(part)) from part
  else:
    with open(url, "rb", buffering=0) as file:
      parts = [os.pread(file.fileno(), size, start) for start, size in ranges]
  if any(len(part) != size for part, (_, size) in zip(parts, ranges)):
    raise OSError(f"{url} ends early")
  return parts


@contextlib.contextmanager
def replacing(url: str) -> Iterator[IO[bytes]]:
  """A file that appears under its name whole or not at all, however many write it at once."""
  if is_remote(url):
    with tempfile.NamedTemporaryFile() as staged:
      yield staged
      staged.flush()
      file_system(url).put_file(staged.name, url)
    return
  if is_stream(url):
    with io.BufferedWriter(open_for_appending(url)) as stream:
      yield stream
    return

  path = Path(os.path.realpath(url))  # a link stays, and leads to the new file
  path.parent.mkdir(parents=True, exist_ok=True)
  partial = path.with_name(f"{path.name[:56]}.{secrets.token_hex(6)}.partial")
  try:
    with partial.open("wb") as file:
      yield file
      file.flush()
      os.fsync(file.fileno())
    partial.replace(path)
  finally:
    partial.unlink(missing_ok=True)


def upload(local: Path, url: str) -> None:
  with local.open("rb") as source, replacing(url) as target:
    shutil.copyfileobj(source, target)


@contextlib.contextmanager
def writing(what: object, remedy: str, error_type: type[UsageError | RunError] = UsageError) -> Iterator[None]:
  """Turns any library's error into "Cannot write WHAT: the cause. REMEDY". Put only the writing inside."""
  try:
    yield
  except (UsageError, RunError):
    raise
  except Exception as error:  # a bucket's errors have many types, and TensorStore raises ValueError
    remedy = "Try again later." if remote_trouble(error) else remedy
    raise error_type(f"Cannot write {what}: {reason(error)[:_LONGEST_REASON]}. {remedy}") from None


def write_output(
  path: str,
  content: bytes,
  what: object,
  remedy: str = "Name another file.",
  error_type: type[UsageError | RunError] = UsageError,
) -> None:
  """Writes a whole file that the user asked for, or says why it cannot as `writing` does."""
  with writing(what, remedy, error_type), replacing(absolute(path)) as file:
    file.write(content)
