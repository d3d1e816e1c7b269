"""Sources of rows: packed text and synthetic tokens."""

import itertools
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from MaxText.config import Config
from MaxText.data import readers
from MaxText.data.packing import pack
from MaxText.data.tokenizers import Tokenizer, open_tokenizer
from MaxText.messages import Refusal, log, some, warn


class Batch(NamedTuple):
  """Int32 arrays whose last dimension is the row's length."""

  inputs: Any
  targets: Any
  positions: Any  # within the document's piece
  segment_ids: Any  # 0 is padding
  loss_mask: Any


@dataclass(frozen=True)
class Rows:
  count: int | None  # None is endless
  read: Callable[[int], np.ndarray]  # [the fields of Batch, length]
  checksum: int | None = None  # of the tokens, to notice other text on a resume


def _document(tokens: np.ndarray, segment: int) -> np.ndarray:
  ones = np.ones(len(tokens) - 1, np.int32)
  return np.stack(Batch(tokens[:-1], tokens[1:], np.arange(len(ones)), segment * ones, ones), dtype=np.int32)


def synthetic_rows(config: Config, for_evaluation: bool) -> Rows:
  def read(index: int) -> np.ndarray:
    generator = np.random.default_rng([config.data.data_shuffle_seed, for_evaluation, index])
    return _document(generator.integers(config.model.vocab_size, size=config.data.max_target_length + 1), 1)

  return Rows(None, read)


def _tokenize(
  files: Sequence[Path], column: str, tokenizer: Tokenizer, config: Config
) -> tuple[np.ndarray, np.ndarray]:
  """All documents' tokens end to end, and where each document starts and the last one ends."""
  first = np.array([tokenizer.bos] if config.data.add_bos and tokenizer.bos is not None else [], np.int32)
  last = np.array([tokenizer.eos] if config.data.add_eos and tokenizer.eos is not None else [], np.int32)
  vocab_size = config.model.vocab_size
  chunks, lengths = [np.zeros(0, np.uint8)], [0]
  for path in files:
    documents = readers.read_documents(path, column)
    while texts := list(itertools.islice(documents, 1024)):
      encoded = tokenizer.encode(texts)
      tokens = np.concatenate([part for ids in encoded for part in (first, ids, last)])
      if (largest := tokens.max(initial=0)) >= vocab_size:
        raise Refusal(
          f"The tokenizer {tokenizer.name} gives the id {largest} for {path}, but {config.cite('vocab_size')}. "
          "Raise vocab_size to the tokenizer's size, or name the model's own tokenizer."
        )
      chunks.append(tokens.astype(np.min_scalar_type(largest)))
      lengths += [len(first) + len(ids) + len(last) for ids in encoded]
  return np.concatenate(chunks), np.cumsum(lengths)


def text_rows(config: Config, tokenizer: Tokenizer, for_evaluation: bool) -> Rows:
  import grain  # slow to load, and synthetic runs do without it

  data, length = config.data, config.data.max_target_length
  key = "eval_dataset_path" if for_evaluation else "dataset_path"
  source = config.cite(key) if config[key] else "the built-in text"
  files = readers.find_files(config[key], source) if config[key] else readers.builtin_files(for_evaluation)
  (column,) = data.eval_data_columns if for_evaluation else data.train_data_columns
  tokens, offsets = _tokenize(files, column, tokenizer, config)
  most_per_row = 1 if not data.packing else length if data.max_segments_per_seq < 0 else data.max_segments_per_seq
  packing = pack(offsets, length, most_per_row)
  count = len(packing.row_offsets) - 1
  if not count:
    raise Refusal(f"There is no text to learn from in {source}: its documents are empty. Name other files.")
  log(
    f"{'Evaluation' if for_evaluation else 'Training'} data: {len(offsets) - 1:,} document(s) "
    f"in {len(files):,} file(s), {packing.lengths.sum():,} tokens ({tokenizer.name}) in {count:,} rows, "
    f"{1 - packing.lengths.sum() / (count * length):.1%} padding."
  )
  order = grain.MapDataset.range(count)
  if not for_evaluation:
    order = (order.shuffle(data.data_shuffle_seed) if data.enable_data_shuffling else order).repeat(data.num_epoch)

  def read(index: int) -> np.ndarray:
    pieces = slice(*packing.row_offsets[order[index] :][:2])
    spans = enumerate(zip(packing.starts[pieces], packing.lengths[pieces]), 1)
    row = np.concatenate([_document(tokens[start : start + size + 1], segment) for segment, (start, size) in spans], 1)
    return np.pad(row, ((0, 0), (0, length - row.shape[1])))

  return Rows(len(order), read, zlib.crc32(tokens.data))


def open_rows(config: Config) -> tuple[Rows, Rows | None]:
  """The rows to train on, and those to evaluate on if the run evaluates."""
  evaluates = config.run.eval_interval > 0
  if config.data.dataset_type == "synthetic":
    return synthetic_rows(config, False), synthetic_rows(config, True) if evaluates else None
  if not config.data.dataset_path:
    log("No data was named, so this run reads built-in text: Python's standard library. dataset_path=GLOB names yours.")
  elif evaluates:
    training, held_out = (
      {path.resolve() for path in readers.find_files(config[key], config.cite(key))}
      for key in ("dataset_path", "eval_dataset_path")
    )
    if both := sorted(training & held_out):
      warn(f"these files are both trained and evaluated on: {some(both, 3)}.")
  tokenizer = open_tokenizer(config)
  for key, token in (("add_bos", tokenizer.bos), ("add_eos", tokenizer.eos)):
    if config[key] and token is None:
      log(f"The tokenizer {tokenizer.name} names no {key[4:].upper()} token, so {key} adds none.")
  return text_rows(config, tokenizer, False), text_rows(config, tokenizer, True) if evaluates else None
