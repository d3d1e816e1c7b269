"""One file of the token cache: two arrays, then a JSON footer and its length. See docs/data.md."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from MaxText import storage

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Entry:
  """`offsets[i]` to `offsets[i + 1]` of `values` is item i: a document's tokens, or a row's pieces."""

  url: str
  footer: dict[str, Any]

  def offsets(self, first: int, count: int) -> np.ndarray:
    (data,) = storage.read_ranges(self.url, [(self.footer["offsets_at"] + 8 * first, 8 * count)])
    return np.frombuffer(data, "<i8")

  def values(self, spans: list[tuple[int, int]]) -> list[np.ndarray]:
    """The values at each start and count."""
    dtype = np.dtype(self.footer["dtype"])
    ranges = [(start * dtype.itemsize, count * dtype.itemsize) for start, count in spans]
    return [np.frombuffer(data, dtype) for data in storage.read_ranges(self.url, ranges)]


def read_entry(url: str) -> Entry | None:
  """None if the file is missing or not whole, so that it is made anew."""
  try:
    size = storage.file_system(url).size(url)
    (tail,) = storage.read_ranges(url, [(max(size - 1024, 0), min(size, 1024))])
    length = int.from_bytes(tail[-8:], "little")
    if length + 8 > size:
      return None
    text = (
      tail[-8 - length : -8] if length + 8 <= len(tail) else storage.read_ranges(url, [(size - 8 - length, length)])[0]
    )
    footer = json.loads(text)
    return Entry(url, footer) if footer["offsets_at"] + 8 * (footer["items"] + 1) + length + 8 == size else None
  except (FileNotFoundError, ValueError, KeyError, TypeError):
    return None


@dataclass
class EntryWriter:
  values: IO[bytes]
  offsets: IO[bytes]
  footer: dict[str, Any] = field(default_factory=dict)

  def end_items(self, ends: Any) -> None:
    self.offsets.write(np.asarray(ends, "<i8").tobytes())


@contextlib.contextmanager
def writing_entry(url: str) -> Iterator[EntryWriter]:
  with storage.replacing(url) as file, tempfile.TemporaryFile() as offsets:
    writer = EntryWriter(file, offsets)
    writer.end_items([0])
    yield writer
    layout = {"format_version": FORMAT_VERSION, "offsets_at": file.tell(), "items": offsets.tell() // 8 - 1}
    offsets.seek(0)
    shutil.copyfileobj(offsets, file)
    footer = json.dumps(layout | writer.footer).encode()
    file.write(footer + len(footer).to_bytes(8, "little"))
