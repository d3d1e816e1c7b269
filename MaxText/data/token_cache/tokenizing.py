"""Tokenizes a shard's files into one entry of the cache, a bounded batch at a time."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from MaxText.data.dataset import UNTRAINED
from MaxText.data.formats.readers import PART_CHARACTERS, DocumentPart, Reading, read_parts
from MaxText.data.notes import Notes
from MaxText.data.sources import files as data_files
from MaxText.data.sources.files import File
from MaxText.data.token_cache.entries import writing_entry
from MaxText.data.tokenizers.tokenizer import Tokenizer
from MaxText.system.errors import UsageError

_BATCH_CHARACTERS = PART_CHARACTERS * min(os.cpu_count() or 1, 16)  # a part for each of the tokenizer's threads
_NOTHING = np.zeros(0, np.int32)


def _batches(
  file: File, reading: Reading, notes: Notes, advance: Callable[[int], None]
) -> Iterator[list[DocumentPart]]:
  """The file's documents, about _BATCH_CHARACTERS at a time. `advance` is told of the bytes that are read."""
  with data_files.reading(file), file.open() as raw:
    batch = []
    size = 0
    reported = 0
    for part in read_parts(file, raw, reading, notes):
      batch.append(part)
      size += len(part.content) + 32  # so that empty documents fill a batch too
      if size >= _BATCH_CHARACTERS:
        advance(raw.tell() - reported)
        reported = raw.tell()
        yield batch
        batch = []
        size = 0
    advance(file.size - reported)
    yield batch


def _as_array(token: int | None) -> np.ndarray:
  return _NOTHING if token is None else np.array([token], np.int32)


def _encode(batch: Sequence[DocumentPart], tokenizer: Tokenizer) -> tuple[np.ndarray, list[int]]:
  """The tokens end to end, and each part's count. Only text gets a BOS and an EOS, and only if it lacks them."""
  texts = [
    part.content.removeprefix(" ") if tokenizer.adds_space and not part.starts else part.content
    for part in batch
    if isinstance(part.content, str)
  ]
  encoded = iter(tokenizer.encode(texts))
  bos = _as_array(tokenizer.bos)
  eos = _as_array(tokenizer.eos)

  arrays = [_NOTHING]
  counts = []
  for content, starts, ends in batch:
    ids = np.asarray(next(encoded) if isinstance(content, str) else content, np.int32)
    text = content if isinstance(content, str) else ""
    first = bos if text and starts and not tokenizer.has_bos(ids) else _NOTHING
    last = eos if text and ends and not tokenizer.has_eos(text) else _NOTHING
    arrays += (first, ids, last)
    counts.append(len(first) + len(ids) + len(last))
  return np.concatenate(arrays), counts


@dataclass
class _Totals:
  """What an entry's footer says of the tokens so far."""

  tokens: int = 0
  documents: int = 0
  untrained: int = 0
  largest: int = 0
  largest_in: int = 0  # the index of its file
  last_end: int = 0
  digest_of_ids: Any = field(default_factory=hashlib.sha256)
  digest_of_ends: Any = field(default_factory=hashlib.sha256)  # of the documents that have any token

  def add(self, ids: np.ndarray, ends: np.ndarray, file_index: int) -> None:
    self.tokens += len(ids)
    self.documents += len(ends)
    self.untrained += int((ids < 0).sum())

    largest = int((ids & ~UNTRAINED).max(initial=0))
    if largest > self.largest:
      self.largest = largest
      self.largest_in = file_index

    self.digest_of_ids.update(ids.astype("<i4").tobytes())
    self.digest_of_ends.update(ends[np.diff(ends, prepend=self.last_end) > 0].tobytes())
    self.last_end = int(ends.max(initial=self.last_end))

  def footer(self) -> dict[str, Any]:
    return {
      "tokens": self.tokens,
      "untrained": self.untrained,
      "largest": self.largest,
      "largest_in": self.largest_in,
      "digest": hashlib.sha256(self.digest_of_ids.digest() + self.digest_of_ends.digest()).hexdigest(),
    }


def tokenize(
  url: str, files: Sequence[File], reading: Reading, tokenizer: Tokenizer, advance: Callable[[int], None]
) -> None:
  """Writes the files' tokens to the entry at `url`.

  ArrayRecord files of ids are read in place later, so only their records' lengths are kept.
  """
  may_stay_in_place = not (reading.chat or reading.preferences) and all(file.format == "arrayrecord" for file in files)
  # The first batch with any content settles these three.
  has_ids: bool | None = None
  dtype = np.dtype("<u4")
  in_place = False

  totals = _Totals()
  notes = Notes()
  file_ends = []
  with writing_entry(url) as entry:
    for file_index, file in enumerate(files):
      for batch in _batches(file, reading, notes, advance):
        ids, counts = _encode(batch, tokenizer)
        ends_document = np.array([part.ends for part in batch], bool)
        ends = (totals.tokens + np.cumsum(counts, dtype="<i8"))[ends_document]
        totals.add(ids, ends, file_index)

        are_ids = {not isinstance(part.content, str) for part in batch if len(part.content)}
        if has_ids is None and are_ids:
          has_ids = any(are_ids)
          dtype = dtype if has_ids else np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")
          in_place = has_ids and may_stay_in_place and not totals.untrained
        if are_ids - {has_ids}:
          raise UsageError(f"{file}: text and token ids are mixed in the data here. Name them as parts of a mixture.")

        if not in_place:
          entry.write(ids.astype(dtype).tobytes())
        entry.end_items(ends)
      file_ends.append(totals.documents)

    entry.footer = {
      "dtype": dtype.str,
      **totals.footer(),
      "in_place": file_ends if in_place else None,
      "warnings": dict(sorted(notes.warnings.items())),
      "unread": sorted(notes.unread),
      **({"places": notes.places} if notes.places else {}),
    }
