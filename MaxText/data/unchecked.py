"""Judges cache files that have no checksums beside them: those of earlier releases, and partial copies."""

import hashlib
from collections import Counter
from collections.abc import Sequence

import numpy as np

from MaxText.data import files as data_files
from MaxText.data import readers, tokenized
from MaxText.data.entries import Entry
from MaxText.data.files import File
from MaxText.data.readers import Reading
from MaxText.data.shards import RowShape, packed_rows
from MaxText.data.tokenizers import Tokenizer

_WINDOW = 2**20  # documents looked at together


def _digest_of_ends(tokens: Entry) -> bytes:
  digest, items = hashlib.sha256(), tokens.footer["items"]
  for first in range(0, items, _WINDOW):
    offsets = tokens.offsets(first, min(_WINDOW, items - first) + 1)
    digest.update(offsets[1:][np.diff(offsets) != 0].tobytes())
  return digest.digest()


def _repeats_marks(values: np.ndarray, tokenizer: Tokenizer) -> bool:
  """Whether a BOS follows another, or an EOS follows another with at most a line end between."""
  is_bos, is_eos = values == tokenizer.bos, values == tokenizer.eos
  if tokenizer.bos == tokenizer.eos:  # two stand between any two documents
    return bool((is_eos[:-3] & is_eos[2:-1] & (is_eos[1:-2] | is_eos[3:])).any())
  return bool((is_bos[:-1] & is_bos[1:]).any() or (is_eos[:-2] & (is_eos[1:-1] | is_eos[2:])).any())


def _has_masks(file: File, reading: Reading) -> bool:
  """Going by its first record."""
  if file.format in ("txt", "lines"):
    return False
  with data_files.reading(file), file.open() as raw:
    record, _ = next(readers.records_of(file, raw, reading), ({}, ""))
  return bool(readers.ids_column(record, reading) and tokenized.masks_of(record, reading.column))


def tokens_are_right(tokens: Entry, files: Sequence[File], reading: Reading, tokenizer: Tokenizer) -> bool:
  """Whether they match their digest, and are what the files give today."""
  footer = tokens.footer
  if footer["in_place"]:
    return False  # its digest is of tokens that it does not hold, and making it anew costs no more than checking them
  # A footer without notes was written when labels were not read, and BOS and EOS were added to every text.
  has_old_rules = "warnings" not in footer
  if has_old_rules and footer["dtype"] == "<u4" and any(_has_masks(file, reading) for file in files):
    return False

  digest = hashlib.sha256()
  overlap = np.zeros(0, np.int32)
  for _, values in tokens.stretches(0, footer["tokens"]):
    ids = values.astype("<i4")
    digest.update(ids.tobytes())
    if has_old_rules and _repeats_marks(np.concatenate([overlap, ids]), tokenizer):
      return False
    overlap = ids[-3:]
  return hashlib.sha256(digest.digest() + _digest_of_ends(tokens)).hexdigest() == footer["digest"]


def rows_are_right(rows: Entry, tokens: Entry, shape: RowShape) -> bool:
  """Whether packing the tokens gives the same rows again."""
  counts: Counter[str] = Counter()
  row = value = 0
  for values, row_sizes in packed_rows(tokens, shape, counts):
    ends = value + 2 * np.cumsum([0, *row_sizes])
    if row + len(row_sizes) > rows.footer["items"] or not np.array_equal(rows.offsets(row, len(ends)), ends):
      return False
    if rows.values([(value, int(ends[-1]) - value)])[0].tobytes() != values:
      return False
    row, value = row + len(row_sizes), int(ends[-1])
  return row == rows.footer["items"] and all(rows.footer.get(name, count) == count for name, count in counts.items())
