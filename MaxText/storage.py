"""Files that may be local or in a bucket."""

import contextlib
import os
import re
import secrets
import shutil
import socket
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from etils import epath

from MaxText.messages import first_line

DOWN = "the server is down or cannot be reached"
SLOW = "the server is too slow to answer"
RATE_LIMITED = "the server is limiting its rate"

# The errors of httpx, requests, aiohttp and google-auth, by the names of their classes, which need no imports.
_TIMEOUTS = {"TimeoutError", "TimeoutException", "Timeout"}
_OUTAGES = {
  *("ConnectionError", "NetworkError", "RemoteProtocolError", "ProxyError", "ChunkedEncodingError"),
  *("ClientConnectionError", "ClientPayloadError"),
}


def is_remote(path: object) -> bool:
  return "://" in str(path)


def absolute(text: str) -> str:
  return text if is_remote(text) else os.path.abspath(os.path.expanduser(text))


def locate(text: str) -> epath.Path:
  """A path of Orbax's own path layer, which holds from any working folder."""
  return epath.Path(text if is_remote(text) else os.path.realpath(os.path.expanduser(text)))


def file_system(url: str, **options: Any) -> Any:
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
    *re.findall(r"http_response_code='(\d+)'", str(error)),  # TensorStore
  ]
  return next((int(value) for value in candidates if re.fullmatch(r"[1-5]\d\d", str(value))), None)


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


def reason(error: BaseException) -> str:
  """Why a file could not be read or written, as a phrase."""
  return remote_trouble(error) or first_line(error).rstrip(".")


def read_ranges(url: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
  """The bytes at each start and size. A bucket is asked for all of them at once."""
  if is_remote(url):
    starts, ends = [start for start, _ in ranges], [start + size for start, size in ranges]
    parts = file_system(url).cat_ranges([url] * len(ranges), starts, ends)
    for error in (part for part in parts if isinstance(part, Exception)):
      raise OSError(str(error)) from error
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
  path = Path(url)
  path.parent.mkdir(parents=True, exist_ok=True)
  if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
    with path.open("wb") as device:
      yield device
    return
  partial = path.with_name(f"{path.name}.{secrets.token_hex(6)}.partial")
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
