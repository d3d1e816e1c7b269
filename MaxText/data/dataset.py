"""What a row holds, and the synthetic source of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from MaxText.config import Config

UNTRAINED = np.int32(-(2**31))  # this bit marks a token id that gets no loss as a target


class Batch(NamedTuple):
  """Int32 arrays whose last dimension is the row's length."""

  inputs: Any
  targets: Any
  positions: Any  # within the document's piece
  segment_ids: Any  # 0 is padding
  loss_mask: Any


@dataclass(frozen=True)
class Dataset:
  count: int | None  # None is endless
  stream: Callable[[Sequence[int]], Iterator[np.ndarray]]  # the rows of these numbers: [the fields of Batch, length]
  fingerprint: str | None = None  # of the tokens, to notice other text on a resume
  version: int | None = None  # of the way in which files become rows
  most_documents: Callable[[], int] = lambda: 1  # in any row; finding it may read the cache


def row_of(pieces: Sequence[np.ndarray], length: int) -> np.ndarray:
  row, at = np.zeros((len(Batch._fields), length), np.int32), 0
  fields, positions = Batch(*row), np.arange(length)
  for segment, tokens in enumerate(pieces, 1):
    span = slice(at, at + len(tokens) - 1)
    fields.inputs[span], fields.targets[span] = tokens[:-1], tokens[1:]
    fields.positions[span], fields.segment_ids[span] = positions[: len(tokens) - 1], segment
    at = span.stop
  fields.loss_mask[:at] = fields.targets[:at] >= 0
  row[:2] &= ~UNTRAINED
  return row


def synthetic_dataset(config: Config, for_evaluation: bool) -> Dataset:
  length = config.data.max_target_length

  def read(index: int) -> np.ndarray:
    generator = np.random.default_rng([config.data.data_shuffle_seed, for_evaluation, index])
    return row_of([generator.integers(config.model.vocab_size, size=length + 1)], length)

  return Dataset(None, lambda numbers: map(read, numbers))
