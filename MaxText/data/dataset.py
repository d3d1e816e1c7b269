"""What a row holds, and the synthetic source of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from MaxText.config.views import DataConfig

UNTRAINED = np.int32(-(2**31))  # this bit marks a token id that gets no loss as a target

# Each is int32 [..., length]. A position counts from the start of its document's piece, and segment 0 is padding.
FIELDS = ("inputs", "targets", "positions", "segment_ids", "loss_mask")


@dataclass(frozen=True)
class Dataset:
  count: int | None  # None is endless
  stream: Callable[[Sequence[int]], Iterator[np.ndarray]]  # the rows of these numbers: [the fields of Batch, length]
  fingerprint: str | None = None  # of the tokens, to notice other text on a resume
  version: int | None = None  # of the way in which files become rows
  most_documents: Callable[[], int] = lambda: 1  # in any row; finding it may read the cache


def row_of(pieces: Sequence[np.ndarray], length: int) -> np.ndarray:
  row, at = np.zeros((len(FIELDS), length), np.int32), 0
  fields, positions = dict(zip(FIELDS, row)), np.arange(length)
  for segment, tokens in enumerate(pieces, 1):
    span = slice(at, at + len(tokens) - 1)
    fields["inputs"][span], fields["targets"][span] = tokens[:-1], tokens[1:]
    fields["positions"][span], fields["segment_ids"][span] = positions[: len(tokens) - 1], segment
    at = span.stop
  fields["loss_mask"][:at] = fields["targets"][:at] >= 0
  row[:2] &= ~UNTRAINED
  return row


def synthetic_dataset(config: DataConfig, for_evaluation: bool) -> Dataset:
  length = config.data.max_target_length

  def read(index: int) -> np.ndarray:
    generator = np.random.default_rng([config.data.data_shuffle_seed, for_evaluation, index])
    return row_of([generator.integers(config.vocab_size, size=length + 1)], length)

  return Dataset(None, lambda numbers: map(read, numbers))
