"""A shard of the token cache: some files' tokens, and the rows that they are packed into."""

import bisect
import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from MaxText.data.formats import record_files
from MaxText.data.formats.readers import Reading, content_of
from MaxText.data.notes import Notes
from MaxText.data.preferences import are_apart
from MaxText.data.sources.files import File
from MaxText.data.token_cache.entries import CacheFile, writing_entry
from MaxText.data.token_cache.packing import WINDOW, Pieces, pack


@dataclass(frozen=True)
class RowShape:
  length: int
  most_pieces: int
  window: int = WINDOW
  tightly: bool = True
  # What becomes of a document that is longer than a row. Only `split_all` keeps pieces that have no target.
  if_long: Literal["split", "truncate", "split_all"] = "split"
  in_pairs: bool = False  # documents 2i and 2i + 1 share a row, in which each has `length` of its own

  @property
  def facts(self) -> tuple[object, ...]:
    """For the cache's key."""
    facts = (self.length, self.most_pieces, self.window, self.tightly)
    return facts if self.if_long == "split" else (*facts, self.if_long)


def _trained_counts(tokens: CacheFile, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
  """The targets that get a loss in each piece. The pieces are in order, and their tokens are read once."""
  if not tokens.footer.get("untrained") or tokens.footer["in_place"]:
    return lengths
  edges = np.stack([starts + 1, starts + 1 + lengths], 1).ravel()  # [2 * pieces], ascending
  trained_before = np.zeros(len(edges), np.int64)
  total = 0
  for first, values in tokens.stretches(int(edges[0]), int(edges[-1])):
    running = total + np.cumsum(values < 2**31)
    within = slice(*np.searchsorted(edges, [first, first + len(values)], side="right"))
    trained_before[within] = running[edges[within] - first - 1]
    total = int(running[-1])
  return trained_before[1::2] - trained_before[::2]


def _is_kept(
  tokens: CacheFile, offsets: np.ndarray, shape: RowShape, counts: Counter[str], pieces: Pieces
) -> np.ndarray:
  trained = _trained_counts(tokens, offsets[pieces.documents] + pieces.skips, pieces.lengths)
  is_beyond = (pieces.skips > 0) & (shape.if_long == "truncate")
  is_kept = ~is_beyond & ((trained > 0) | (shape.if_long == "split_all"))

  counts["targets"] += int(pieces.lengths[is_kept].sum())
  counts["trained"] += int(trained[is_kept].sum())
  counts["cut"] += int(pieces.lengths[is_beyond].sum())
  counts["cut_trained"] += int(trained[is_beyond].sum())
  counts["idle_pieces"] += int((~is_beyond & ~is_kept).sum())
  return is_kept


def _lengths_of_pairs(tokens: CacheFile, offsets: np.ndarray, length: int, counts: Counter[str]) -> np.ndarray:
  """The targets of each sequence once it is cut, [pairs, 2]. A pair that is left out has none."""
  starts = offsets[:-1].reshape(-1, 2)
  sizes = np.diff(offsets).reshape(-1, 2)
  lengths = np.clip(sizes - 1, 0, length)
  counts["longest"] = max(counts["longest"], int(sizes.max()) - 1)

  for pair in np.flatnonzero(sizes.max(1) > length + 1):
    chosen, rejected = tokens.values(list(zip(starts[pair].tolist(), (lengths[pair] + 1).tolist())))
    if are_apart((chosen, rejected), length):
      counts["long"] += 1
      counts["cut"] += int((sizes[pair] - 1 - lengths[pair]).sum())
    else:
      counts["alike_when_cut"] += 1
      lengths[pair] = 0
  return lengths


def _packed_pairs(
  tokens: CacheFile, offsets: np.ndarray, shape: RowShape, counts: Counter[str]
) -> Iterator[tuple[bytes, np.ndarray]]:
  """A pair takes the room of its longer sequence. A row's pieces are chosen and rejected ones in turn."""
  starts = offsets[:-1].reshape(-1, 2)
  lengths = _lengths_of_pairs(tokens, offsets, shape.length, counts)
  is_kept = lengths > 0
  if not is_kept.any():
    return
  counts["documents"] += int(is_kept[:, 0].sum())
  counts["targets"] += int(lengths.sum())
  counts["trained"] += int(_trained_counts(tokens, starts[is_kept], lengths[is_kept]).sum())

  for packing in pack(lengths.max(1) + 1, shape.length, shape.most_pieces, shape.window, shape.tightly):
    counts["most_pieces"] = max(counts["most_pieces"], int(packing.row_sizes.max()))
    pieces = np.stack([starts[packing.documents], lengths[packing.documents]], 2)  # [pairs, 2, 2]
    yield pieces.astype("<i8").tobytes(), 2 * packing.row_sizes


def packed_rows(tokens: CacheFile, shape: RowShape, counts: Counter[str]) -> Iterator[tuple[bytes, np.ndarray]]:
  """Some rows at a time: their values, and each row's number of pieces. Fills in `counts` as it goes."""
  items = tokens.footer["items"]
  for first in range(0, items, shape.window):
    offsets = tokens.offsets(first, min(shape.window, items - first) + 1)
    if shape.in_pairs:
      yield from _packed_pairs(tokens, offsets, shape, counts)
      continue
    sizes = np.diff(offsets)
    counts["documents"] += int(np.count_nonzero(sizes))
    counts["long"] += int((sizes > shape.length + 1).sum())
    counts["single"] += int((sizes == 1).sum())

    is_kept = functools.partial(_is_kept, tokens, offsets, shape, counts)
    for packing in pack(sizes, shape.length, shape.most_pieces, shape.window, shape.tightly, is_kept):
      counts["most_pieces"] = max(counts["most_pieces"], int(packing.row_sizes.max()))
      # A piece is two values: where its tokens are, and its number of targets.
      bases = (first + packing.documents) << 32 if tokens.footer["in_place"] else offsets[packing.documents]
      yield np.stack([bases + packing.skips, packing.lengths], 1).astype("<i8").tobytes(), packing.row_sizes


def write_rows(url: str, tokens: CacheFile, shape: RowShape) -> None:
  counts = Counter(documents=0, targets=0, most_pieces=0)
  written = 0
  with writing_entry(url) as entry:
    for values, row_sizes in packed_rows(tokens, shape, counts):
      entry.write(values)
      entry.end_items(written + 2 * np.cumsum(row_sizes))
      written += 2 * int(row_sizes.sum())
    entry.footer = {"dtype": "<i8", **counts}


@functools.lru_cache(maxsize=256)  # each holds a file open
def _reader(file: File) -> tuple[Any, threading.Lock]:
  return record_files.open_array_records(file.url, for_random_access=True), threading.Lock()


@dataclass
class Shard:
  files: Sequence[File]
  reading: Reading
  tokens: CacheFile
  rows: CacheFile
  mend: Callable[["Shard"], tuple[CacheFile, CacheFile]]  # makes anew whichever of the two is damaged
  _mending: threading.Lock = field(default_factory=threading.Lock)

  def __len__(self) -> int:
    return self.rows.footer["items"]

  def most_pieces(self) -> int:
    """In any row. Where the footer does not say, the index of the rows does."""
    if "most_pieces" in self.rows.footer:
      return self.rows.footer["most_pieces"]
    return int(np.diff(self.rows.offsets(0, len(self) + 1)).max(initial=0)) // 2

  def _record(self, document: int) -> np.ndarray:
    ends = self.tokens.footer["in_place"]
    index = bisect.bisect_right(ends, document)
    reader, lock = _reader(self.files[index])
    with lock:
      (data,) = reader.read([document - (ends[index - 1] if index else 0)])
    where = self.files[index].url
    return np.asarray(content_of(record_files.parse_record(data, where), self.reading, where, Notes()))

  def _pieces(self, row: int) -> list[np.ndarray]:
    start, end = self.rows.offsets(row, 2).tolist()
    pieces = self.rows.values([(start, end - start)])[0].reshape(-1, 2).tolist()
    if self.tokens.footer["in_place"]:
      return [self._record(place >> 32)[place % 2**32 :][: length + 1] for place, length in pieces]
    return self.tokens.values([(place, length + 1) for place, length in pieces])

  def __getitem__(self, row: int) -> list[np.ndarray]:
    """The tokens of each piece of a row."""
    tokens = self.tokens
    try:
      return self._pieces(row)
    except OSError:
      with self._mending:
        if self.tokens is tokens:  # or else another thread has mended it
          self.tokens, self.rows = self.mend(self)
      return self._pieces(row)
