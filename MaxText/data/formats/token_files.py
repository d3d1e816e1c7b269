"""Reads files that hold nothing but token ids: nanoGPT's flat ones, and Megatron's with an index."""

import re
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np

from MaxText.data.formats import megatron_index
from MaxText.data.sources.files import File
from MaxText.data.sources.names import is_model_file
from MaxText.system.errors import UsageError

STRETCH = 2**18  # ids

_LARGEST_VOCABULARY = 2**21
_LLMC_HEADER_BYTES = 1024  # 256 int32: a magic number, a version and the count of tokens
_LLMC_TYPES = {20240520: "<u2", 20240801: "<u4"}
_LLMC_OTHERS = (20240326, 20240327, 20240328, 20240522, 20240803)  # weights, states, tokenizers and multiple choice
_OTHER_CONTENT = {
  rb"PK\x03\x04": "a zip archive, such as PyTorch saves",
  rb"\x80\x02\x8a\x0a|\x80[\x04\x05]\x95.{4}\x00{4}": "a pickle",
  rb"\x93NUMPY": "a .npy file",
  rb"GGUF|lmgg|tjgg|.{4}\x00{4}\{\"": "a model's weights",
  rb"\x1f\x8b\x08[\x00\x08]|\x28\xb5\x2f\xfd": "compressed",
  rb"PAR1|ARROW1|\x83\xaf\x70\xd1\x0d\x88": "a Parquet, Arrow or ArrayRecord file under another suffix",
  rb"LITPKDS": "one of LitGPT's packed files",
  rb"version https://git-lfs": "a pointer to a file that `git lfs pull` fetches",
  rb"[\t\n\r -~]{64,}\Z": "text",
}


def _check_content(file: File, head: bytes) -> None:
  content = next((what for start, what in _OTHER_CONTENT.items() if re.match(start, head, re.S)), "")
  if not content and (is_model_file(file.name) or int.from_bytes(head[:4], "little") in _LLMC_OTHERS):
    content = "one of a model's files"
  if content:
    raise UsageError(f"{file} is no file of token ids: it is {content}. Name a file that holds nothing but the ids.")


def _looks_wider(ids: np.ndarray) -> bool:
  """Whether every second value is only the upper half of the one before it."""
  if len(ids) % 2 or len(ids) < 6:
    return False
  lower = ids[0::2].max()
  upper = ids[1::2].max()
  return bool(upper == 0 < lower or (len(ids) >= 32 and upper < 8 and lower >= 256))


def _check_width(file: File, head: bytes, dtype: np.dtype) -> None:
  """Ids read at the wrong width are often all within the vocabulary, and would train as noise."""
  cited = f"token_file_dtype={dtype.name}"
  if file.size % 2:
    raise UsageError(
      f"{file} has an odd size, {file.size:,} bytes, so it is cut short or holds no ids. Write it again."
    )
  if len(head) % 4 == 0 and _looks_wider(np.frombuffer(head, "<u4")):
    raise UsageError(f"{file} holds 64-bit ids, but {cited}. Write them as uint16 or uint32.")
  if dtype.itemsize == 2 and _looks_wider(np.frombuffer(head, dtype)):
    raise UsageError(f"{file} holds 32-bit ids, but {cited}. Set token_file_dtype=uint32.")
  if file.size % dtype.itemsize or np.frombuffer(head, dtype).max(initial=0) >= _LARGEST_VOCABULARY:
    raise UsageError(
      f"{file} does not hold 32-bit ids, but {cited}. If they have 16 bits, set token_file_dtype=uint16."
    )


def _flat_layout(file: File, raw: IO[bytes], flat_dtype: str) -> tuple[int, np.dtype]:
  """Where the ids begin, and their type."""
  head = raw.read(2**16)
  _check_content(file, head)

  magic, _, count = struct.unpack("<3i", head[:12].ljust(12, b"\0"))
  if magic not in _LLMC_TYPES:
    dtype = np.dtype(flat_dtype).newbyteorder("<")
    _check_width(file, head, dtype)
    return 0, dtype

  dtype = np.dtype(_LLMC_TYPES[magic])
  if (expected := _LLMC_HEADER_BYTES + count * dtype.itemsize) != file.size:
    raise UsageError(f"{file} has {file.size:,} bytes, but its llm.c header promises {expected:,}. Copy it again.")
  return _LLMC_HEADER_BYTES, dtype


def _read(file: File, raw: IO[bytes], dtype: np.dtype, count: int, ends: bool) -> Iterator[tuple[np.ndarray, bool]]:
  """The next `count` ids."""
  for start in range(0, max(count, 1), STRETCH):
    size = min(STRETCH, count - start) * dtype.itemsize
    if len(data := raw.read(size)) < size:
      raise UsageError(f"{file} became shorter while it was read. Run again once it is written.")

    ids = np.frombuffer(data, dtype)
    if size and not 0 <= int(ids.min()) <= int(ids.max()) < 2**31:
      raise UsageError(
        f"{file}: token ids must be from 0 to below 2^31, but span {ids.min()} to {ids.max()}. Mend them."
      )
    yield ids.astype(np.int32), ends and start + STRETCH >= count


def stretches(file: File, raw: IO[bytes], flat_dtype: str) -> Iterator[tuple[np.ndarray, bool]]:
  """Int32 ids, a bounded number at a time, and whether a document ends with them."""
  if file.index is None:
    start, dtype = _flat_layout(file, raw, flat_dtype)
    raw.seek(start)
    yield from _read(file, raw, dtype, (file.size - start) // dtype.itemsize, ends=True)
    return

  with file.index.open() as raw_index:
    index = megatron_index.Index(file, raw_index)
    for length, ends in index.sequences():
      yield from _read(file, raw, index.dtype, length, ends)
