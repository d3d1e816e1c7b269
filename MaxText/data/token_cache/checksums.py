"""Checksums of a cache file's blocks, in a file beside it, so that every read can be checked without reading it all."""

import functools
from collections.abc import Sequence

import google_crc32c
import numpy as np

from MaxText.system import storage

BLOCK = 2**12
_PAGE = 2**10  # checksums fetched at a time


class Damaged(OSError):
  """A file of the cache is not as it was written."""


def sums_url(url: str) -> str:
  return f"{url}.crc"


def _of_blocks(data: bytes) -> list[int]:
  return [google_crc32c.value(data[start : start + BLOCK]) for start in range(0, len(data), BLOCK)]


class Summing:
  """Turns a file's bytes, in pieces of any size, into those of its checksums."""

  def __init__(self) -> None:
    self._held = b""

  def add(self, data: bytes) -> bytes:
    data = self._held + data
    whole = len(data) - len(data) % BLOCK
    self._held = data[whole:]
    return np.array(_of_blocks(data[:whole]), "<u4").tobytes()

  def finish(self) -> bytes:
    return np.array(_of_blocks(self._held), "<u4").tobytes()


class CheckedFile:
  def __init__(self, url: str, size: int) -> None:
    self.url = url
    self.size = size

  def _sum_of(self, block: int) -> int:
    page, place = divmod(block, _PAGE)
    return _page(self, page)[place]

  def read(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes at each start and size."""
    firsts = [start - start % BLOCK for start, _ in ranges]
    ends = [min(-(-(start + size) // BLOCK) * BLOCK, self.size) for start, size in ranges]
    stretches = storage.read_ranges(self.url, [(first, end - first) for first, end in zip(firsts, ends)])

    for first, data in zip(firsts, stretches):
      for block, found in enumerate(_of_blocks(data), first // BLOCK):
        if found != self._sum_of(block):
          raise Damaged(f"{self.url} is damaged at byte {block * BLOCK:,}")
    return [data[start - first :][:size] for (start, size), first, data in zip(ranges, firsts, stretches)]


@functools.lru_cache(maxsize=2**13)  # 32 MiB, which cover 32 GiB
def _page(file: CheckedFile, page: int) -> np.ndarray:
  count = min(_PAGE, -(-file.size // BLOCK) - page * _PAGE)
  (data,) = storage.read_ranges(sums_url(file.url), [(4 * page * _PAGE, 4 * count)])
  return np.frombuffer(data, "<u4")
