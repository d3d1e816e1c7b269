"""The documents of a file of any format, as text or token ids."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from MaxText.data.chat import conversations
from MaxText.data.chat.encoding import Chat
from MaxText.data.formats import containers, text_files, token_files, tokenized
from MaxText.data.formats.padding import without_padding
from MaxText.data.notes import Notes, is_weighty
from MaxText.data.preferences import Pair, Preferences
from MaxText.data.sources import files as data_files
from MaxText.data.sources.files import TOKEN_FORMATS, File
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate

# Tokenizers take over a hundred bytes for each character that they work on at once.
PART_CHARACTERS = 2**18
# It starts with a set of characters, which lets the search skip all others quickly.
_BOUNDARY = re.compile(r"[ \n](?:(?<=\w )(?=\w)|(?<=[^\x00-\x7f]\n)(?=\S))")
_TEXT_TABLES = ("csv", "tsv")
_IDS = "input_ids"


class DocumentPart(NamedTuple):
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
  flat_dtype: str = "uint16"
  preferences: Preferences | None = None  # if records are pairs, each of which is then two documents

  def facts(self, files: Iterable[File]) -> tuple[object, ...]:
    """All that decides these files' tokens, for the cache's key."""
    of_chat = [reader.digest for reader in (self.chat, self.preferences) if reader]
    of_flat = [self.flat_dtype] if any(file.format == "flat" for file in files) else []
    return self.column, self.needs_ids, self.trims, *of_chat, *of_flat

  def is_wanted(self, name: str) -> bool:
    """Whether a column is read, or would be warned of."""
    reader = self.chat or self.preferences
    of_chat = reader is not None and (name in reader.columns or name in conversations.FIELDS)
    return name == self.column or of_chat or (is_weighty(name) and not name.startswith(("image", "audio", "video")))


def _boundary(text: str, start: int, end: int) -> int | None:
  """The first place to cut: before a space that starts a word, or after a line of a script without spaces."""
  places = (match.start() if match[0] == " " else match.end() for match in _BOUNDARY.finditer(text, start - 1, end))
  return next((place for place in places if place >= start), None)


def _in_parts(chunks: Iterable[str]) -> Iterator[DocumentPart]:
  """Cuts one document into parts of about PART_CHARACTERS, at places where that does not change its tokens."""
  longest = 16 * PART_CHARACTERS + 64
  text = ""
  starts = True
  searched = 0  # no boundary lies before this
  for chunk in chunks:
    text += chunk
    start = 0
    while True:
      end = _boundary(text, max(start + PART_CHARACTERS, searched), start + longest)
      if end is None and len(text) - start <= longest:
        break
      end = start + longest if end is None else end
      yield DocumentPart(text[start:end], starts, ends=False)
      start = end
      starts = False
    text = text[start:]
    searched = len(text) - 1
  if text:
    yield DocumentPart(text, starts)


def _text_of(value: Any, reading: Reading, where: str) -> str:
  if not isinstance(value, str | bytes):
    raise UsageError(
      f"{where}: the field {reading.column!r} must be a string or a list of token ids, but is {value!r:.40}. "
      + ("Conversations need use_sft=true." if isinstance(value, list) else "Mend or remove the record.")
    )
  if reading.needs_ids and value:
    raise UsageError(f"{where}: this is text, not token ids. Set tokenize_train_data and tokenize_eval_data to true.")
  try:
    if isinstance(value, bytes):
      return value.decode()
    if not value.isascii():
      value.encode()
    return value
  except UnicodeError as error:
    problem = "is not UTF-8" if isinstance(error, UnicodeDecodeError) else "has half of a surrogate pair"
    raise UsageError(f"{where}: the text {problem}. Mend or remove the record.") from None


def _ids_column(record: dict[str, Any], reading: Reading) -> str | None:
  """The field with the record's token ids, if it is tokenized. `input_ids` stands in where no field was named."""
  value = record.get(reading.column)
  if tokenized.are_ids(value) and (value or not reading.chat):
    return reading.column
  if reading.column != "text" or not tokenized.are_ids(record.get(_IDS)):
    return None
  has_own = conversations.find_columns(record, ()) if reading.chat else value is not None
  return None if has_own else _IDS


def _read(record: dict[str, Any], reading: Reading, where: str, notes: Notes) -> tuple[str | np.ndarray, set[str]]:
  """The content, and the fields that it was made from."""
  if column := _ids_column(record, reading):
    masks = tokenized.masks_of(record, column)
    if reading.chat and reading.chat.answers_only and not set(masks) & set(tokenized.LOSS_FIELDS):
      raise UsageError(
        f"{where}: these token ids do not say which are the assistant's. "
        "Add labels, with -100 for no loss, or set sft_train_on_completion_only=false."
      )
    return tokenized.ids_of(record, column, where), {column, *masks}
  if reading.chat:
    return reading.chat.encode(record, where, notes)

  if reading.column not in record:
    raise UsageError(
      f"{where}: there is no field {reading.column!r}, only: {abbreviate(record, 20)}. "
      "Name one with train_data_columns or eval_data_columns."
      + (" Conversations need use_sft=true." if conversations.find_columns(record, ()) else "")
      + (" Preferences need use_dpo=true." if {"chosen", "rejected"} <= record.keys() else "")
    )
  value = record[reading.column]
  return _text_of("" if value is None else value, reading, where), {reading.column}


def content_of(record: Any, reading: Reading, where: str, notes: Notes) -> str | np.ndarray:
  """A record's text or token ids. The fields that are not read go into `notes`."""
  if not isinstance(record, dict):
    raise UsageError(f'{where}: each record must be an object, such as {{"{reading.column}": "..."}}.')
  record = without_padding(record) if reading.chat else record
  content, read = _read(record, reading, where, notes)
  if len(record) > 1:
    _note_unread(record, read, reading, notes)
  return content


def pair_of(record: Any, reading: Reading, where: str, notes: Notes) -> Pair:
  """The same for a record of preferences."""
  assert reading.preferences
  if not isinstance(record, dict):
    example = dict.fromkeys(reading.preferences.columns, "...")
    raise UsageError(f"{where}: with use_dpo, each record must be an object, such as {json.dumps(example)}.")
  record = without_padding(record)
  pair, read = reading.preferences.encode(record, where, notes)
  _note_unread(record, read, reading, notes)
  return pair


def _note_unread(record: dict[str, Any], read: set[str], reading: Reading, notes: Notes) -> None:
  for name in sorted(record.keys() - read):
    if not is_weighty(name):
      notes.pass_over(repr(name))
    elif record[name] not in (None, "", []) or not reading.is_wanted(name):
      notes.warn(f"have the field {name!r}, which is not read")


def _from_cells(row: dict[str, Any], reading: Reading) -> dict[str, Any]:
  """A CSV file holds only text, so lists of numbers are JSON in it."""
  record = {name: "" if value is None and reading.is_wanted(name) else value for name, value in row.items()}
  for name in {_IDS, *tokenized.MASK_FIELDS, reading.column if reading.needs_ids else _IDS} & record.keys():
    with contextlib.suppress(ValueError, TypeError, RecursionError):
      record[name] = json.loads(record[name])
  return record


def _records(file: File, raw: IO[bytes], reading: Reading) -> Iterator[tuple[Any, str]]:
  """Each record and where it is, alike from every container."""
  for record, where in containers.records(file, containers.decompressed(file, raw), reading.column, reading.is_wanted):
    yield _from_cells(record, reading) if file.format in _TEXT_TABLES else record, where


def _lacks_fields(file: File, reading: Reading) -> bool:
  with data_files.reading(file), file.open() as raw:
    first, _ = next(_records(file, raw, reading), (None, ""))
  if first is not None and reading.preferences:
    return reading.preferences.columns[-1] not in first
  if first is None or reading.column in first or _IDS in first:
    return False
  return not (reading.chat and conversations.find_columns(first, reading.chat.columns))


def side_tables(files: Sequence[File], reading: Reading) -> list[File]:
  """CSV and TSV files that lie among data of other formats and have no column to read, such as a list of licenses."""
  tables = [file for file in files if file.format in _TEXT_TABLES]
  return [file for file in tables if _lacks_fields(file, reading)] if len(tables) < len(files) else []


def _parts_of_token_file(file: File, raw: IO[bytes], reading: Reading) -> Iterator[DocumentPart]:
  starts = True
  for ids, ends in token_files.stretches(file, containers.decompressed(file, raw), reading.flat_dtype):
    yield DocumentPart(ids, starts, ends)
    starts = ends


def _refuse_bare_file(file: File, reading: Reading) -> None:
  if (reading.chat or reading.preferences) and file.format in ("txt", *TOKEN_FORMATS):
    what = "is plain text" if file.format == "txt" else "holds bare tokens"
    need = "use_sft=true needs conversations" if reading.chat else "use_dpo=true needs pairs of answers"
    raise UsageError(f"{file} {what}, but {need}. Name JSON lines with dataset_path.")


def read_parts(file: File, raw: IO[bytes], reading: Reading, notes: Notes) -> Iterator[DocumentPart]:
  """A .txt file is one document, and a file of records has one in each, which may be empty."""
  _refuse_bare_file(file, reading)
  if file.format in TOKEN_FORMATS:
    yield from _parts_of_token_file(file, raw, reading)
    return
  if file.format == "txt":
    if reading.needs_ids:
      raise UsageError(f"{file} is text, not token ids. Set tokenize_train_data and tokenize_eval_data to true.")
    text = text_files.Text(containers.decompressed(file, raw), file.url)
    yield from _in_parts(text.trimmed_chunks() if reading.trims else iter(text.read, ""))
    return

  for record, where in _records(file, raw, reading):
    if reading.preferences:
      yield from map(DocumentPart, pair_of(record, reading, where, notes))
      continue
    content = content_of(record, reading, where, notes)
    if isinstance(content, str) and len(content) > PART_CHARACTERS:
      yield from _in_parts([content])
    else:
      yield DocumentPart(content)


def whole_records(file: File, column: str) -> Iterator[tuple[dict[str, Any], str]]:
  """Each record with all of its fields, and where it is. Bare text, such as a .txt file, is the field `column`."""
  if file.format in TOKEN_FORMATS:
    raise UsageError(f"{file} holds bare tokens, but the objective's rows() needs records. Name JSON lines or a table.")

  with data_files.reading(file), file.open() as raw:
    stream = containers.decompressed(file, raw)
    if file.format == "txt":
      yield {column: "".join(text_files.Text(stream, file.url).trimmed_chunks())}, file.url
      return

    for record, where in containers.records(file, stream, column, lambda name: True, whole=True):
      if not isinstance(record, dict):
        raise UsageError(f'{where}: each record must be an object, such as {{"{column}": "..."}}.')
      yield record, where
