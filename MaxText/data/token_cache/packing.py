"""Cuts documents into pieces no longer than a row, and packs the pieces into rows."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

WINDOW = 2**17  # pieces packed at a time, which bounds the memory


class Pieces(NamedTuple):
  documents: np.ndarray
  skips: np.ndarray  # tokens of the document before the piece
  lengths: np.ndarray  # in targets: a piece reads one token more, the first of the next piece


class Packing(NamedTuple):
  """Pieces in the order of their rows."""

  documents: np.ndarray
  skips: np.ndarray
  lengths: np.ndarray
  row_sizes: np.ndarray  # in pieces


def _best_fit(lengths: list[int], row_length: int, most_per_row: int, least_left: int) -> np.ndarray:
  """Each piece's row: one that it fills, or else the fullest in which it leaves `least_left`."""
  rows: list[int] = []
  pieces_in: list[int] = []
  rooms: list[int] = []  # sorted, and each a key of open_rows
  open_rows: dict[int, list[int]] = defaultdict(list)
  for length in lengths:
    at = bisect.bisect_left(rooms, length if open_rows[length] else length + least_left)
    if at == len(rooms):
      row = len(pieces_in)
      room = row_length
      pieces_in.append(0)
    else:
      room = rooms[at]
      row = open_rows[room].pop()
      if not open_rows[room]:
        del rooms[at]

    rows.append(row)
    pieces_in[row] += 1
    if room > length and pieces_in[row] < most_per_row:
      if not open_rows[room - length]:
        bisect.insort(rooms, room - length)
      open_rows[room - length].append(row)
  return np.array(rows, np.int64)


def _rows(lengths: np.ndarray, row_length: int, most_per_row: int, tightly: bool) -> np.ndarray:
  """Each piece's row. Best fit leaves gaps just too small for any piece; if those add up, it is told to leave none."""
  best = _best_fit(lengths.tolist(), row_length, most_per_row, 0)
  if not tightly or most_per_row == 1:
    return best

  for least_left in np.quantile(lengths, [0, 0.1]).astype(int):
    if lengths.sum() < 0.99 * (best.max() + 1) * row_length:
      best = min(best, _best_fit(lengths.tolist(), row_length, most_per_row, int(least_left)), key=np.max)
  return best


def _cut(sizes: np.ndarray, row_length: int, window: int) -> Iterator[Pieces]:
  """Gives `window` pieces at a time, in order. Every token but a document's first is a target exactly once."""
  targets = np.maximum(sizes - 1, 0)
  first_pieces = np.concatenate([[0], np.cumsum(-(-targets // row_length))])
  for first in range(0, first_pieces[-1], window):
    pieces = np.arange(first, min(first + window, first_pieces[-1]))
    documents = np.searchsorted(first_pieces, pieces, side="right") - 1
    skips = (pieces - first_pieces[documents]) * row_length
    yield Pieces(documents, skips, np.minimum(targets[documents] - skips, row_length))


def pack(
  sizes: np.ndarray,
  row_length: int,
  most_per_row: int,
  window: int,
  tightly: bool,
  is_kept: Callable[[Pieces], np.ndarray] | None = None,
) -> Iterator[Packing]:
  """Packs `window` pieces at a time: all of them, or those that `is_kept` picks."""
  for pieces in _cut(sizes, row_length, window):
    kept = is_kept(pieces) if is_kept else slice(None)
    documents = pieces.documents[kept]
    skips = pieces.skips[kept]
    lengths = pieces.lengths[kept]
    if len(lengths):
      rows = _rows(lengths, row_length, most_per_row, tightly)
      order = np.argsort(rows, kind="stable")
      yield Packing(documents=documents[order], skips=skips[order], lengths=lengths[order], row_sizes=np.bincount(rows))
