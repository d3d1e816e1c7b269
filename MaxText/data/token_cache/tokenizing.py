"""Tokenizes a shard's files into one entry of the cache, a bounded batch at a time."""

import hashlib
import os
from collections.abc import Callable, Iterator, Sequence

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


def _batches(
  file: File, reading: Reading, notes: Notes, advance: Callable[[int], None]
) -> Iterator[list[DocumentPart]]:
  with data_files.reading(file), file.open() as raw:
    batch, size, reported = [], 0, 0
    for part in read_parts(file, raw, reading, notes):
      batch.append(part)
      size += len(part.content) + 32
      if size >= _BATCH_CHARACTERS:
        advance(raw.tell() - reported)
        reported = raw.tell()
        yield batch
        batch, size = [], 0
    advance(file.size - reported)
    yield batch


def _encode(batch: Sequence[DocumentPart], tokenizer: Tokenizer) -> tuple[np.ndarray, list[int]]:
  """The tokens end to end, and each part's count. Only text gets a BOS and an EOS, and only if it lacks them."""
  texts = [
    part.content.removeprefix(" ") if tokenizer.adds_space and not part.starts else part.content
    for part in batch
    if isinstance(part.content, str)
  ]
  encoded, nothing = iter(tokenizer.encode(texts)), np.zeros(0, np.int32)
  bos, eos = (nothing if token is None else np.array([token], np.int32) for token in (tokenizer.bos, tokenizer.eos))
  arrays, counts = [nothing], []
  for content, starts, ends in batch:
    ids = np.asarray(next(encoded) if isinstance(content, str) else content, np.int32)
    first = last = nothing
    if isinstance(content, str) and content:
      first = bos if starts and not tokenizer.has_bos(ids) else nothing
      last = eos if ends and not tokenizer.has_eos(content) else nothing
    arrays += (first, ids, last)
    counts.append(len(first) + len(ids) + len(last))
  return np.concatenate(arrays), counts


def tokenize(
  url: str, files: Sequence[File], reading: Reading, tokenizer: Tokenizer, advance: Callable[[int], None]
) -> None:
  """ArrayRecord files of ids are read in place later, so only their records' lengths are kept."""
  has_ids: bool | None = None
  dtype, in_place = np.dtype("<u4"), False
  tokens = documents = untrained = last_end = 0
  largest, largest_in, file_ends = 0, 0, []
  notes = Notes()
  digests = hashlib.sha256(), hashlib.sha256()  # of the tokens, and of the ends of documents that have any
  with writing_entry(url) as entry:
    for index, file in enumerate(files):
      for batch in _batches(file, reading, notes, advance):
        ids, counts = _encode(batch, tokenizer)
        untrained += int((ids < 0).sum())
        kinds = {not isinstance(part.content, str) for part in batch if len(part.content)}
        if has_ids is None and kinds:
          has_ids = max(kinds)
          dtype = dtype if has_ids else np.min_scalar_type(tokenizer.size - 1).newbyteorder("<")
          in_place = has_ids and not (reading.chat or untrained) and all(one.format == "arrayrecord" for one in files)
        if kinds - {has_ids}:
          raise UsageError(f"{file}: text and token ids are mixed in the data here. Name them as parts of a mixture.")

        if (most := int((ids & ~UNTRAINED).max(initial=0))) > largest:
          largest, largest_in = most, index
        if not in_place:
          entry.write(ids.astype(dtype).tobytes())
        closes = np.array([part.ends for part in batch], bool)
        ends = (tokens + np.cumsum(counts, dtype="<i8"))[closes]
        entry.end_items(ends)

        digests[0].update(ids.astype("<i4").tobytes())
        digests[1].update(ends[np.diff(ends, prepend=last_end) > 0].tobytes())
        last_end = int(ends.max(initial=last_end))
        tokens += len(ids)
        documents += len(ends)
      file_ends.append(documents)

    entry.footer = {
      "dtype": dtype.str,
      "tokens": tokens,
      "untrained": untrained,
      "largest": largest,
      "largest_in": largest_in,
      "digest": hashlib.sha256(digests[0].digest() + digests[1].digest()).hexdigest(),
      "in_place": file_ends if in_place else None,
      "warnings": dict(sorted(notes.warnings.items())),
      "unread": sorted(notes.unread),
    }
