"""One file of the token cache: two arrays, then a JSON footer and its length. See docs/data.md."""

import contextlib
import json
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from MaxText.data.token_cache.checksums import BLOCK, CheckedFile, Damaged, Summing, sums_url
from MaxText.system import storage

FORMAT_VERSION = 1
_STRETCH = 2**22  # bytes read at a time when all are wanted


@dataclass(frozen=True)
class CacheFile:
  """`offsets[i]` to `offsets[i + 1]` of `values` is item i: a document's tokens, or a row's pieces."""

  url: str
  size: int
  footer: dict[str, Any]
  checked: CheckedFile | None  # None if it has no checksums beside it

  def _read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    return self.checked.read(ranges) if self.checked else storage.read_ranges(self.url, ranges)

  def offsets(self, first: int, count: int) -> np.ndarray:
    (data,) = self._read([(self.footer["offsets_at"] + 8 * first, 8 * count)])
    return np.frombuffer(data, "<i8")

  def values(self, spans: Sequence[tuple[int, int]]) -> list[np.ndarray]:
    """The values at each start and count."""
    dtype = np.dtype(self.footer["dtype"])
    ranges = [(start * dtype.itemsize, count * dtype.itemsize) for start, count in spans]
    return [np.frombuffer(data, dtype) for data in self._read(ranges)]

  def stretches(self, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
    """The values in a range, a bounded number at a time, each time with the index of the first."""
    for first in range(start, end, _STRETCH // 4):
      yield first, self.values([(first, min(_STRETCH // 4, end - first))])[0]

  def all_bytes(self) -> Iterator[bytes]:
    for start in range(0, self.size, _STRETCH):
      yield self._read([(start, min(_STRETCH, self.size - start))])[0]


def _size(url: str) -> int | None:
  try:
    return storage.file_system(url).size(url)
  except FileNotFoundError:
    return None


def read_entry(url: str) -> CacheFile | None:
  """None if there is no such file. Raises Damaged if it is not whole."""
  if (size := _size(url)) is None:
    return None
  sums_size = _size(sums_url(url))
  if size < 8 or sums_size not in (None, 4 * -(-size // BLOCK)):
    raise Damaged(f"{url} has the wrong size")

  checked = None if sums_size is None else CheckedFile(url, size)
  read = CacheFile(url, size, {}, checked)._read
  (tail,) = read([(max(size - 1024, 0), min(size, 1024))])
  length = int.from_bytes(tail[-8:], "little")
  with contextlib.suppress(ValueError, KeyError, TypeError):
    if length + 8 <= size:
      text = tail[-8 - length : -8] if length + 8 <= len(tail) else read([(size - 8 - length, length)])[0]
      footer = json.loads(text)
      if footer["offsets_at"] + 8 * (footer["items"] + 1) + length + 8 == size:
        return CacheFile(url, size, footer, checked)
  raise Damaged(f"{url} has no valid footer")


def add_checksums(entry: CacheFile) -> CacheFile:
  """Writes the checksums of an entry that was found intact by other means."""
  summing = Summing()
  with storage.replacing(sums_url(entry.url)) as sums:
    for data in entry.all_bytes():
      sums.write(summing.add(data))
    sums.write(summing.finish())
  return CacheFile(entry.url, entry.size, entry.footer, CheckedFile(entry.url, entry.size))


@dataclass
class EntryWriter:
  file: IO[bytes]
  sums: IO[bytes]
  offsets: IO[bytes]
  footer: dict[str, Any] = field(default_factory=dict)
  summing: Summing = field(default_factory=Summing)

  def write(self, data: bytes) -> None:
    self.file.write(data)
    self.sums.write(self.summing.add(data))

  def end_items(self, ends: Any) -> None:
    self.offsets.write(np.asarray(ends, "<i8").tobytes())


@contextlib.contextmanager
def writing_entry(url: str) -> Iterator[EntryWriter]:
  """The checksums appear first, so that no reader takes a new entry for one without them."""
  with storage.replacing(url) as file, storage.replacing(sums_url(url)) as sums, tempfile.TemporaryFile() as offsets:
    writer = EntryWriter(file, sums, offsets)
    writer.end_items([0])
    yield writer

    layout = {"format_version": FORMAT_VERSION, "offsets_at": file.tell(), "items": offsets.tell() // 8 - 1}
    offsets.seek(0)
    while data := offsets.read(_STRETCH):
      writer.write(data)
    footer = json.dumps(layout | writer.footer).encode()
    writer.write(footer + len(footer).to_bytes(8, "little"))
    sums.write(writer.summing.finish())
