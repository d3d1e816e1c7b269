"""Files that may be local or in a bucket."""

import contextlib
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from etils import epath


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
