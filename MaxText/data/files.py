"""Finds data files, here or in a bucket, and tells their formats by their names."""

import contextlib
import glob
import os
import re
import stat
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from MaxText import storage
from MaxText.messages import Failure, Refusal, first_line, some

_FORMATS = {
  "txt": "txt",
  "jsonl|ndjson": "jsonl",
  "json": "json",
  "parquet": "parquet",
  "array_?record": "arrayrecord",
  "tfrecords?": "tfrecord",
}
_LISTED = ".txt, .jsonl, .json, .parquet, .array_record or .tfrecord"
# Tools leave these beside data.
_NOT_DATA = re.compile(r"(dataset_\w+|features|state|metadata|sharding_report|tokenizer\w*)\.json|.*\.labels\.txt")


@dataclass(frozen=True)
class File:
  url: str  # as the user would write it
  size: int
  version: str  # changes whenever the content does
  format: str
  system: Any = field(default=None, compare=False)  # fsspec's, for a remote file
  index: "File | None" = None  # Megatron's .idx

  def __str__(self) -> str:
    return self.url

  @property
  def is_gzipped(self) -> bool:
    return self.url.lower().endswith(".gz")

  def open(self) -> IO[bytes]:
    return self.system.open(self.url, "rb") if self.system else open(self.url, "rb")


@contextlib.contextmanager
def reading(what: object, remedy: str = "Check that it is whole and that you may read it.") -> Iterator[None]:
  """Each storage and format library has errors of its own, and they all mean the same to the user."""
  try:
    yield
  except (Refusal, Failure):
    raise
  except Exception as error:
    raise Refusal(f"Cannot read {what}: {first_line(error).rstrip('.')}. {remedy}") from None


def format_of(name: str) -> str:
  """Empty if the name does not say. A shard's number may follow the suffix."""
  found = (
    kind for suffix, kind in _FORMATS.items() if re.search(rf"\.({suffix})(-\d+(-of-\d+)?)?(\.gz)?$", name, re.I)
  )
  return next(found, "")


def _local_file(path: str, fallback: str) -> File:
  status = os.stat(path)
  if not stat.S_ISREG(status.st_mode):
    raise Refusal(f"{path} is not a regular file, and data is read more than once. Save it to a file.")
  version = f"{status.st_ino}-{status.st_mtime_ns}-{status.st_ctime_ns}"
  return File(path, status.st_size, version, format_of(path) or fallback)


def _find_local(pattern: str, fallback: str) -> tuple[list[File], list[File]]:
  literal = os.path.expanduser(pattern)
  matches = [literal] if os.path.exists(literal) else glob.glob(literal, recursive=True)
  folders = set(filter(os.path.isdir, matches))
  # glob passes over hidden files and folders, which hold copies such as a notebook's checkpoints.
  below = (path for folder in folders for path in glob.glob(f"{glob.escape(folder)}/**/*", recursive=True))
  named = [_local_file(str(Path(path)), fallback) for path in matches if path not in folders]
  return named, [_local_file(str(Path(path)), "") for path in below if format_of(path) and not os.path.isdir(path)]


def _find_remote(pattern: str, fallback: str, options: dict[str, Any]) -> tuple[list[File], list[File]]:
  system, scheme = storage.file_system(pattern, **options), pattern.partition("://")[0]

  def file(info: dict[str, Any], fallback: str) -> File:
    marks = ("generation", "blob_id", "etag", "ETag", "mtime", "created")
    version = next((str(info[mark]) for mark in marks if info.get(mark)), "")
    name = info["name"].rpartition("://")[2]
    return File(f"{scheme}://{name}", info["size"], version, format_of(name) or fallback, system)

  matches = [system.info(pattern)] if system.exists(pattern) else list(system.glob(pattern, detail=True).values())
  below = [
    file(info, "")
    for folder in matches
    if folder["type"] == "directory"
    for name, info in system.find(folder["name"], detail=True).items()
    if format_of(name) and "/." not in name[len(folder["name"]) :]
  ]
  return [file(info, fallback) for info in matches if info["type"] != "directory"], below


def find_files(pattern: str, cited: str, fallback: str = "", **options: Any) -> list[File]:
  """The files that a path or glob names, sorted. A folder means the files of known formats below it."""
  with reading(cited):
    remote = storage.is_remote(pattern)
    named, below = _find_remote(pattern, fallback, options) if remote else _find_local(pattern, fallback)
  if unknown := sorted(file.url for file in named if not file.format):
    raise Refusal(f"{cited} matches files that are not {_LISTED}: {some(unknown, 3)}. Narrow the pattern.")
  files = {*named, *(file for file in below if not _NOT_DATA.fullmatch(Path(file.url).name))}
  if not files:
    raise Refusal(
      f"{cited} matches no {_LISTED} file. Check the path{'' if remote else f', which is read from {Path.cwd()}'}."
    )
  return sorted(files, key=lambda file: file.url.split("/"))


def builtin_files(for_evaluation: bool) -> list[File]:
  """Text that every machine has: the top-level modules of Python's standard library. One in twenty is held out."""
  paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
  return [_local_file(str(path), "txt") for index, path in enumerate(paths) if (index % 20 == 19) == for_evaluation]
