"""Cuts documents into pieces no longer than a row, and packs the pieces into rows."""

import bisect
from collections import defaultdict
from typing import NamedTuple

import numpy as np


class Packing(NamedTuple):
  """Row r holds the pieces from `row_offsets[r]` up to `row_offsets[r + 1]`."""

  starts: np.ndarray  # of each piece, in the token array
  lengths: np.ndarray  # in targets: a piece reads one token more, the first of the next piece
  row_offsets: np.ndarray


def _cut(document_offsets: np.ndarray, row_length: int) -> tuple[np.ndarray, np.ndarray]:
  targets = np.maximum(np.diff(document_offsets) - 1, 0)
  counts = -(-targets // row_length)
  document = np.repeat(np.arange(len(counts)), counts)
  before = (np.arange(len(document)) - (np.cumsum(counts) - counts)[document]) * row_length
  return document_offsets[document] + before, np.minimum(targets[document] - before, row_length)


def _best_fit(lengths: list[int], row_length: int, most_per_row: int) -> list[int]:
  """Each piece's row: the fullest that has room for it."""
  rows: list[int] = []
  pieces_in: list[int] = []
  rooms: list[int] = []  # sorted, and each a key of open_rows
  open_rows: dict[int, list[int]] = defaultdict(list)
  for length in lengths:
    at = bisect.bisect_left(rooms, length)
    if at == len(rooms):
      row, room = len(pieces_in), row_length
      pieces_in.append(0)
    else:
      row, room = open_rows[rooms[at]].pop(), rooms[at]
      if not open_rows[room]:
        del rooms[at]
    rows.append(row)
    pieces_in[row] += 1
    if room > length and pieces_in[row] < most_per_row:
      if not open_rows[room - length]:
        bisect.insort(rooms, room - length)
      open_rows[room - length].append(row)
  return rows


def pack(document_offsets: np.ndarray, row_length: int, most_per_row: int) -> Packing:
  """Every token but a document's first is a target exactly once."""
  starts, lengths = _cut(document_offsets, row_length)
  rows = np.array(_best_fit(lengths.tolist(), row_length, most_per_row), np.int64)
  order = np.argsort(rows, kind="stable")
  return Packing(starts[order], lengths[order], np.concatenate([[0], np.cumsum(np.bincount(rows))]))
