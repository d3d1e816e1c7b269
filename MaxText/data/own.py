"""Data that is given from Python: a list, a Grain data set or any iterable, read in its own order."""

import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from MaxText.config.views import DataConfig
from MaxText.data import examples
from MaxText.data.dataset import Dataset, Row, most_segments
from MaxText.data.examples import Arrays, ExampleReader, RowsMethod, segments_in, size_of
from MaxText.data.own_pairs import PairReader
from MaxText.system.errors import UsageError
from MaxText.system.log import log, log_progress

_SAMPLE_SIZE = 16  # elements that stand for data which is read by index


def _where(index: int) -> str:
  return f"Element {index} of the data"


def _nothing_to_learn(remedy: str = "Give at least one sequence of two tokens or more.") -> UsageError:
  return UsageError(f"The data has no element with a token to learn from. {remedy}")


class _Elements:
  """Turns each element of the data into the contents of rows."""

  def __init__(self, config: DataConfig, rows: RowsMethod | None) -> None:
    self.config = config
    self.length = config.data.max_target_length * (2 if config.data.use_dpo else 1)
    self._rows = rows
    self._reader = ExampleReader(config)
    self._pairs = PairReader(config) if config.data.use_dpo else None

  def too_long(self, index: int, size: int, remedy: str) -> UsageError:
    limit = self.config.cite("max_target_length")
    return UsageError(f"{_where(index)} has {size:,} targets, but {limit}. Raise that, or {remedy}.")

  def pieces(self, element: Any, index: int) -> list[Arrays]:
    """One for each row that the element fills. Only text and bare ids are split, as a document in a file is."""
    if self._pairs:
      return self._pairs.rows(element, _where(index))
    if self._rows:
      arrays = self._reader.read_record(element, self._rows, _where(index))
    else:
      arrays = self._reader.read(element, _where(index))

    size = size_of(arrays)
    if size <= self.length:
      return [arrays] if size else []
    if self._rows or isinstance(element, Mapping):
      raise self.too_long(index, size, "shorten it: only text and bare token ids are split over rows")

    starts = range(0, size, self.length)
    pieces = [{name: array[start : start + self.length] for name, array in arrays.items()} for start in starts]
    return [piece | {"positions": arrays["positions"][: size_of(piece)]} for piece in pieces]

  def segment_bound(self, first_element: Any) -> int:
    """A bound for data that is not read in advance. `_RowMaker` holds each row to it."""
    has_segments = isinstance(first_element, Mapping) and "segment_ids" in first_element
    return most_segments(self.config) if has_segments or self._rows else 1


class _RowMaker:
  """Makes rows of data that is not read in advance, and holds them to what its first elements promised."""

  def __init__(self, elements: _Elements, sample: Sequence[Arrays], first_element: Any) -> None:
    self.fields = examples.fields_of(sample)
    self.most_segments = elements.segment_bound(first_element)
    self._length = elements.length

  def row(self, arrays: Arrays, index: int) -> Row:
    if segments_in(arrays) > self.most_segments:
      raise UsageError(
        f"{_where(index)} has {segments_in(arrays)} segments, but the step is compiled for {self.most_segments}. "
        "Give the first element `segment_ids` too, and leave max_segments_per_seq at -1."
      )
    return examples.padded(examples.with_dtypes(arrays, self.fields, _where(index)), self.fields, self._length)


def _from_list(source: Sequence[Any], elements: _Elements) -> Dataset:
  """Converts all elements now, so that a bad one is found before training."""
  with log_progress("Reading the data"):
    numbered = [(index, piece) for index, element in enumerate(source) for piece in elements.pieces(element, index)]
  if not numbered:
    raise _nothing_to_learn()
  fields = examples.fields_of([piece for _, piece in numbered])
  pieces = [examples.with_dtypes(piece, fields, _where(index)) for index, piece in numbered]

  tokens = sum(np.count_nonzero(piece["segment_ids"]) for piece in pieces)
  padding = 1 - tokens / (len(pieces) * elements.length)
  log(f"Training data: {len(source):,} element(s), {tokens:,} tokens in {len(pieces):,} rows, {padding:.1%} padding.")

  def read(number: int) -> Row:
    return examples.padded(pieces[number % len(pieces)], fields, elements.length)

  return Dataset(
    count=len(pieces) * elements.config.data.num_epoch,
    stream=lambda numbers: map(read, numbers),
    fingerprint=examples.digest_of(pieces),
    most_documents=lambda: max(map(segments_in, pieces)),
    fields=fields,
  )


def _by_index(source: Any, elements: _Elements) -> Dataset:
  """Element i is row i, so a host reads only its own rows, and a resume reads none again."""
  size = len(source)
  is_endless = size >= sys.maxsize  # as Grain says of `repeat()`

  def piece_at(index: int) -> Arrays | None:
    pieces = elements.pieces(source[index], index)
    if len(pieces) > 1:
      remedy = "give the data as list(data) or iter(data), whose long sequences are split over rows"
      raise elements.too_long(index, sum(map(size_of, pieces)), remedy)
    return pieces[0] if pieces else None

  stride = 1 if is_endless else max(size // _SAMPLE_SIZE, 1)
  sampled = {index: piece_at(index) for index in range(0, size, stride)[:_SAMPLE_SIZE]}
  sample = [piece for piece in sampled.values() if piece]
  if not sample:
    raise _nothing_to_learn()
  maker = _RowMaker(elements, sample, source[0])

  def read(number: int) -> Row:
    index = number % size
    if piece := piece_at(index):
      return maker.row(piece, index)
    return np.zeros((len(maker.fields), elements.length), np.int32)

  log(f"Training data: {'endless' if is_endless else f'{size:,}'} element(s), one to a row, read by index.")
  return Dataset(
    count=None if is_endless else size * elements.config.data.num_epoch,
    stream=lambda numbers: map(read, numbers),
    fingerprint=examples.digest_of(sample, size),
    most_documents=lambda: maker.most_segments,
    fields=maker.fields,
  )


def _walk(source: Iterable[Any], elements: _Elements) -> Iterator[tuple[int, Any, Arrays]]:
  """The contents of each row over all epochs, after the index and the element that they come from."""
  config = elements.config
  for epoch in range(config.data.num_epoch):
    index = None
    for index, element in enumerate(source):
      for piece in elements.pieces(element, index):
        yield index, element, piece

    if index is None and epoch:
      raise UsageError(f"The data is empty when it is read again, but {config.cite('num_epoch')}. Give a list.")
    if index is None:
      return


def _in_order(source: Iterable[Any], elements: _Elements) -> Dataset:
  """Reads the data from its start, and passes over the rows that are not asked for."""
  config = elements.config
  is_read_once = isinstance(source, Iterator)
  if is_read_once and config.data.num_epoch > 1:
    raise UsageError(
      f"The data is an iterator, which can be read only once, but {config.cite('num_epoch')}. "
      "Give a list, or let the iterator repeat itself."
    )

  walk = _walk(source, elements)
  first = next(walk, None)
  if first is None:
    raise _nothing_to_learn("If it is an iterator that was read before, make a new one.")
  _, first_element, first_piece = first
  maker = _RowMaker(elements, [first_piece], first_element)
  unread = [itertools.chain([first], walk)]  # the first stream goes on from here, so that no element is lost

  def stream(numbers: Sequence[int]) -> Iterator[Row]:
    if is_read_once and not unread:
      raise UsageError("The data is an iterator, and has been read already. Give a list, or a new iterator.")
    remaining = unread.pop() if unread else _walk(source, elements)

    position = 0
    for number in numbers:
      found = next(itertools.islice(remaining, number - position, None), None)
      if found is None:
        return
      index, _, piece = found
      yield maker.row(piece, index)
      position = number + 1

  log("Training data: an iterable of unknown length, read in order.")
  return Dataset(
    count=None,
    stream=stream,
    fingerprint=examples.digest_of([first_piece]),
    most_documents=lambda: maker.most_segments,
    fields=maker.fields,
    is_sequential=True,
  )


def _is_filtered(source: Any) -> bool:
  """Whether it is a Grain MapDataset that has None at the indices that a filter or a flat map left empty."""
  has_gaps = type(source).__name__ in ("FilterMapDataset", "FlatMapMapDataset")
  return has_gaps or any(map(_is_filtered, getattr(source, "parents", ())))


def _has_index(source: Any) -> bool:
  return hasattr(source, "__len__") and hasattr(source, "__getitem__") and not _is_filtered(source)


def _check_is_data(source: Any) -> None:
  if isinstance(source, str | bytes | os.PathLike):
    remedy = "Name files with dataset_path=GLOB, or put texts in a list."
  elif isinstance(source, Mapping):
    remedy = "Give a list with a dict for each sequence."
  elif isinstance(source, Set):
    remedy = "A set has another order in each process, so sort it."
  elif isinstance(source, Iterable) or _has_index(source):
    return
  elif callable(source):
    remedy = "If it makes the data, call it."
  else:
    remedy = "Give a list, a Grain data set or another iterable."
  raise UsageError(f"The data must be a series of sequences, but is of the type {type(source).__name__}. {remedy}")


def own_dataset(source: Any, config: DataConfig, rows: RowsMethod | None = None) -> Dataset:
  """The user's elements in their own order, `num_epoch` times, neither shuffled nor packed.

  An element is an `Example`; or a record, of preferences or for an objective's `rows`.
  """
  _check_is_data(source)
  elements = _Elements(config, rows)
  if isinstance(source, list | tuple):
    return _from_list(source, elements)
  return _by_index(source, elements) if _has_index(source) else _in_order(source, elements)
