"""The documents of a file of any format, as text or token ids."""

import gzip
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, NamedTuple, cast

import numpy as np

from MaxText.data import record_files, text_files
from MaxText.data.chat import Chat
from MaxText.data.files import File
from MaxText.messages import Refusal, some

# Tokenizers take over a hundred bytes for each character that they work on at once.
PART_CHARACTERS = 2**18
_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=[^\x00-\x7f]\n)(?=\S)")


class Part(NamedTuple):
  """A document, or a stretch of a long one."""

  content: str | np.ndarray
  starts: bool = True
  ends: bool = True


@dataclass(frozen=True)
class Reading:
  column: str
  needs_ids: bool = False
  trims: bool = True  # blank lines at the ends of a .txt file
  chat: Chat | None = None  # if records are conversations

  @property
  def facts(self) -> tuple[object, ...]:
    """All that decides the tokens, for the cache's key."""
    return self.column, self.needs_ids, self.trims, *([self.chat.digest] if self.chat else [])


def _in_parts(chunks: Iterable[str]) -> Iterator[Part]:
  """Cuts a long text before a space that starts a word, or after a line of a script without spaces."""
  text, start, starts, longest = "", 0, True, 16 * PART_CHARACTERS + 64
  for chunk in chunks:
    text, start = text[start:] + chunk, 0
    while (boundary := _BOUNDARY.search(text, start + PART_CHARACTERS, start + longest)) or len(text) - start > longest:
      end = boundary.start() if boundary else start + longest
      yield Part(text[start:end], starts, ends=False)
      start, starts = end, False
  if text:
    yield Part(text[start:], starts)


def content_of(record: Any, reading: Reading, where: str) -> str | np.ndarray:
  column = reading.column
  if not isinstance(record, dict):
    raise Refusal(f'{where}: each record must be an object, such as {{"{column}": "..."}}.')
  if reading.chat:
    return reading.chat.encode(record, where)
  if column not in record:
    raise Refusal(
      f"{where}: there is no field {column!r}, only: {some(record, 20)}. "
      "Name one with train_data_columns or eval_data_columns."
      + (" Conversations need use_sft=true." if {"messages", "completion"} & record.keys() else "")
    )
  value = record[column]
  if isinstance(value, list) and set(map(type, value)) <= {int}:
    if value and not 0 <= min(value) <= max(value) < 2**31:
      raise Refusal(f"{where}: token ids must be from 0 to below 2^31, but span {min(value)} to {max(value)}.")
    return np.array(value, np.int32)
  if not isinstance(value, str | bytes):
    raise Refusal(
      f"{where}: the field {column!r} must be a string or a list of token ids, but is {value!r:.40}. "
      "Mend or remove the record."
    )
  if reading.needs_ids and value:
    raise Refusal(f"{where}: this is text, not token ids. Set tokenize_train_data and tokenize_eval_data to true.")
  try:
    if isinstance(value, bytes):
      return value.decode()
    if not value.isascii():
      value.encode()
    return value
  except UnicodeError as error:
    problem = "is not UTF-8" if isinstance(error, UnicodeDecodeError) else "has half of a surrogate pair"
    raise Refusal(f"{where}: the text {problem}. Mend or remove the record.") from None


def _records(file: File, raw: IO[bytes], reading: Reading) -> Iterator[tuple[Any, str]]:
  column = reading.column
  if file.format == "arrayrecord":
    return record_files.array_records(file)
  if file.format == "parquet":
    return record_files.parquet_rows(raw, file.url, None if reading.chat else column)
  if file.format == "tfrecord":
    return record_files.tfrecords(raw, file.url)
  text = text_files.Text(raw, file.url)
  if file.format == "lines":
    return (({column: line}, where) for line, where in text.lines())
  return text_files.json_lines(text) if file.format == "jsonl" else text_files.json_values(text, column)


def read_parts(file: File, raw: IO[bytes], reading: Reading) -> Iterator[Part]:
  """A .txt file is one document, and any other has one in each record, which may be empty."""
  raw = cast(IO[bytes], gzip.GzipFile(fileobj=raw, mode="rb")) if file.is_gzipped else raw
  if file.format == "txt":
    if reading.chat:
      raise Refusal(f"{file} is plain text, but use_sft=true needs conversations. Name JSON lines with dataset_path.")
    if reading.needs_ids:
      raise Refusal(f"{file} is text, not token ids. Set tokenize_train_data and tokenize_eval_data to true.")
    text = text_files.Text(raw, file.url)
    yield from _in_parts(text.trimmed_chunks() if reading.trims else iter(text.read, ""))
    return
  for record, where in _records(file, raw, reading):
    content = content_of(record, reading, where)
    yield from _in_parts([content]) if isinstance(content, str) and len(content) > PART_CHARACTERS else [Part(content)]
