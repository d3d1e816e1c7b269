"""A data file, here or in a bucket, and what is said when it cannot be read."""

import contextlib
import os
import stat
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from MaxText.data.sources import names
from MaxText.system import storage
from MaxText.system.errors import RunError, UsageError, first_line

TOKEN_FORMATS = ("flat", "megatron")


@dataclass(frozen=True)
class File:
  url: str  # as the user would write it
  size: int
  version: str  # changes whenever the content does
  format: str
  system: Any = field(default=None, compare=False)  # fsspec's, for a remote file
  index: "File | None" = None  # Megatron's .idx
  inode: tuple[int, ...] = field(default=(), compare=False)  # of a local file, where its disk numbers them

  def __str__(self) -> str:
    return self.url

  @property
  def name(self) -> str:
    return self.url.rpartition("/")[2]

  @property
  def compression(self) -> str:
    return names.compression_of(self.name)

  @property
  def identity(self) -> object:
    """The same for every path and link that leads to this file."""
    return self.url if self.system else self.inode or os.path.realpath(self.url)

  def open(self) -> IO[bytes]:
    return self.system.open(self.url, "rb") if self.system else open(self.url, "rb")


class Outage(UsageError):
  """A hub or bucket is down, slow or limiting its rate. The input may well be right."""

  def __init__(self, what: object, trouble: str) -> None:
    super().__init__(f"Cannot read {what}: {trouble}. Try again later, or name a local copy.")
    self.trouble = trouble


@contextlib.contextmanager
def reading(what: object, remedy: str = "Check that it is whole and that you may read it.") -> Iterator[None]:
  """Turns the errors of every storage and format library into an `Outage` or a `UsageError`."""
  try:
    yield
  except (UsageError, RunError):
    raise
  except Exception as error:
    if trouble := storage.remote_trouble(error):
      raise Outage(what, trouble) from None
    raise UsageError(f"Cannot read {what}: {first_line(error).rstrip('.')}. {remedy}") from None


def local_file(path: str, kind: str) -> File:
  """The file at a path, in the format `kind`."""
  status = os.stat(path)
  if not stat.S_ISREG(status.st_mode):
    raise UsageError(f"{path} is not a regular file, and data is read more than once. Save it to a file.")

  version = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
  # Some network disks give two files one number, so their size and time must agree too.
  inode = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns) if status.st_ino else ()
  return File(url=path, size=status.st_size, version=version, format=kind, inode=inode)


def builtin_files(for_evaluation: bool) -> list[File]:
  """Text that every machine has: the top-level modules of Python's standard library. One in twenty is held out."""
  paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
  return [local_file(str(path), "txt") for index, path in enumerate(paths) if (index % 20 == 19) == for_evaluation]
