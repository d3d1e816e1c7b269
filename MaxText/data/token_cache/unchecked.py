"""Checks cache files that have no checksums beside them: those of earlier releases, and partial copies."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from MaxText.data.formats.readers import Reading, read_parts
from MaxText.data.notes import Notes
from MaxText.data.sources import files as data_files
from MaxText.data.sources.files import File
from MaxText.data.token_cache.entries import CacheFile
from MaxText.data.token_cache.shards import RowShape, packed_rows
from MaxText.data.tokenizers.tokenizer import Tokenizer
from MaxText.system.errors import UsageError

_WINDOW = 2**20  # documents looked at together


def tokens_are_intact(tokens: CacheFile) -> bool:
  """Whether they match the digest in their footer."""
  footer = tokens.footer
  if footer["in_place"]:
    return False  # its digest is of tokens that it does not hold, and making it anew costs no more than checking them

  of_ids = hashlib.sha256()
  of_ends = hashlib.sha256()
  for _, values in tokens.stretches(0, footer["tokens"]):
    of_ids.update(values.astype("<i4").tobytes())
  for first in range(0, footer["items"], _WINDOW):
    offsets = tokens.offsets(first, min(_WINDOW, footer["items"] - first) + 1)
    of_ends.update(offsets[1:][np.diff(offsets) != 0].tobytes())
  return hashlib.sha256(of_ids.digest() + of_ends.digest()).hexdigest() == footer["digest"]


def _repeats_marks(tokens: CacheFile, tokenizer: Tokenizer) -> bool:
  """Whether a BOS follows another, or an EOS follows another with at most a line end between."""
  ids = np.zeros(0, np.int64)
  for _, values in tokens.stretches(0, tokens.footer["tokens"]):
    ids = np.concatenate([ids[-3:], values])
    is_bos = ids == tokenizer.bos
    is_eos = ids == tokenizer.eos
    if tokenizer.bos == tokenizer.eos:  # two stand between any two documents
      repeats = is_eos[:-3] & is_eos[2:-1] & (is_eos[1:-2] | is_eos[3:])
    else:
      repeats = np.concatenate([is_bos[:-1] & is_bos[1:], is_eos[:-2] & (is_eos[1:-1] | is_eos[2:])])
    if repeats.any():
      return True
  return False


def _is_plain_text(file: File, reading: Reading) -> bool:
  """Going by its first document, which must also have no field to warn of."""
  notes = Notes()
  try:
    with data_files.reading(file), file.open() as raw:
      first = next((part for part in read_parts(file, raw, reading, notes) if len(part.content)), None)
  except UsageError:  # which is raised again when the file is tokenized
    return False
  return not notes.warnings and (first is None or isinstance(first.content, str))


def earlier_tokens_hold(tokens: CacheFile, files: Sequence[File], reading: Reading, tokenizer: Tokenizer) -> bool:
  """Whether tokens that were made by the first rules are surely those that the files give today.

  Those rules read no labels, added BOS and EOS to every text, and spelt out SentencePiece's and tiktoken's.
  """
  if tokenizer.kind not in ("bytes", "huggingface") or not all(_is_plain_text(file, reading) for file in files):
    return False
  return tokens_are_intact(tokens) and not _repeats_marks(tokens, tokenizer)


def rows_are_right(rows: CacheFile, tokens: CacheFile, shape: RowShape) -> bool:
  """Whether packing the tokens gives the same rows again."""
  counts: Counter[str] = Counter()
  row = 0
  value = 0
  for values, row_sizes in packed_rows(tokens, shape, counts):
    ends = value + 2 * np.cumsum([0, *row_sizes])
    if row + len(row_sizes) > rows.footer["items"] or not np.array_equal(rows.offsets(row, len(ends)), ends):
      return False
    if rows.values([(value, int(ends[-1]) - value)])[0].tobytes() != values:
      return False
    row += len(row_sizes)
    value = int(ends[-1])
  return row == rows.footer["items"] and all(rows.footer.get(name, count) == count for name, count in counts.items())
