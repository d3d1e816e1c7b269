"""Reads the .idx file that says where the sequences and documents of Megatron's .bin file lie.

It is little-endian. After the header come each sequence's length as int32, each sequence's byte offset as int64, and
the documents' bounds as int64 numbers of sequences, from 0. A multimodal index ends with an int8 for each sequence.
"""

import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from MaxText.data.sources.files import File
from MaxText.system.errors import UsageError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, the ids' type, sequences, documents' bounds
_MAGIC = b"MMIDIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
BLOCK = 2**16  # values read at a time


class Index:
  """The index of `file`, whose header is checked at once and the rest as it is read."""

  def __init__(self, file: File, raw: IO[bytes]) -> None:
    assert file.index
    self._file = file
    self._raw = raw

    header = raw.read(_HEADER.size).ljust(_HEADER.size, b"\0")
    magic, version, code, self._count, self._bound_count = _HEADER.unpack(header)
    if (magic, version) != (_MAGIC, 1):
      raise self._usage_error("it is not version 1 of Megatron's memory-mapped format")
    if code not in _TYPES:
      raise self._usage_error(f"its values have the type {code}, which is not one of token ids")
    self.dtype = np.dtype(_TYPES[code])

    self._offsets_at = _HEADER.size + 4 * self._count
    self._bounds_at = self._offsets_at + 8 * self._count
    modes_at = self._bounds_at + 8 * self._bound_count
    if file.index.size not in (modes_at, modes_at + self._count):
      raise self._usage_error(f"it has {file.index.size:,} bytes, and its header promises {modes_at:,}")
    if any(self._values(modes_at, file.index.size - modes_at, "i1")):
      raise self._usage_error("some of its sequences are not text")

  def _usage_error(self, reason: str) -> UsageError:
    return UsageError(
      f"Cannot use {self._file.index} as the index of {self._file}: {reason}. "
      "Copy both again, or write them anew with Megatron's preprocess_data.py."
    )

  def _values(self, at: int, count: int, dtype: str) -> Iterator[int]:
    width = np.dtype(dtype).itemsize
    for first in range(0, count, BLOCK):
      self._raw.seek(at + first * width)
      yield from np.frombuffer(self._raw.read(min(BLOCK, count - first) * width), dtype).tolist()

  def _document_ends(self) -> Iterator[int]:
    """The count of sequences up to the end of each document that has any."""
    last = 0
    for bound in self._values(self._bounds_at, self._bound_count, "<i8"):
      if not last <= bound <= self._count:
        raise self._usage_error("its documents are out of order")
      if bound > last:
        yield bound
      last = bound
    # A writer that marks no documents means each sequence as one.
    yield from range(last + 1, self._count + 1)

  def sequences(self) -> Iterator[tuple[int, bool]]:
    """Each sequence's length, and whether a document ends with it. They lie end to end and fill the .bin file."""
    lengths = self._values(_HEADER.size, self._count, "<i4")
    offsets = self._values(self._offsets_at, self._count, "<i8")
    ends = self._document_ends()
    end = next(ends, None)

    position = 0
    for number, (length, offset) in enumerate(zip(lengths, offsets), 1):
      if offset != position or length < 0:
        raise self._usage_error(f"sequence {number:,} does not follow the one before it")
      position += length * self.dtype.itemsize
      if position > self._file.size:
        raise self._usage_error(f"the .bin file ends within sequence {number:,} of {self._count:,}")

      yield length, number == end
      if number == end:
        end = next(ends, None)

    if position != self._file.size:
      raise self._usage_error(f"it covers {position:,} of that file's {self._file.size:,} bytes")
