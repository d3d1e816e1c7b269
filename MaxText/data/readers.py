"""Finds text files and reads their documents."""

import codecs
import glob
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from MaxText.hardware.host import expand
from MaxText.messages import Refusal, first_line, some

SUFFIXES = (".txt", ".jsonl")


def find_files(pattern: str, cited: str) -> list[Path]:
  """The files that a path or glob names, sorted. A folder means the .txt and .jsonl files below it."""
  literal = expand(pattern)
  matches = [literal] if literal.exists() else [Path(match) for match in glob.glob(str(literal), recursive=True)]
  named = {path for path in matches if not path.is_dir()}
  if unreadable := sorted(path for path in named if path.suffix.lower() not in SUFFIXES):
    raise Refusal(f"{cited} matches files that are not .txt or .jsonl: {some(unreadable, 3)}. Narrow the pattern.")
  # glob passes over hidden files and folders, which hold copies such as a notebook's checkpoints.
  below = (Path(path) for folder in matches for path in glob.glob(f"{glob.escape(str(folder))}/**/*", recursive=True))
  files = named | {path for path in below if path.suffix.lower() in SUFFIXES and not path.is_dir()}
  if not files:
    raise Refusal(f"{cited} matches no .txt or .jsonl file. Check the path, which is read from {Path.cwd()}.")
  return sorted(files)


def _read_text(path: Path) -> str:
  try:
    data = path.read_bytes()
  except OSError as error:
    raise Refusal(f"Cannot read {path}: {first_line(error)}.") from None
  encoding = "utf-8"
  if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
    encoding = "utf-32"
  elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
    encoding = "utf-16"
  try:
    text = data.decode(encoding)
  except UnicodeDecodeError as error:
    line = data[: error.start].decode(encoding, "replace").count("\n") + 1
    raise Refusal(f"{path}:{line}: this is not {encoding.upper()} text. Save the file as UTF-8.") from None
  if "\0" in text[:2]:
    raise Refusal(f"{path}:1: this looks like UTF-16 without a byte-order mark. Save the file as UTF-8.")
  return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _text_of_record(line: str, column: str, where: str) -> str:
  try:
    record = json.loads(line)
  except (ValueError, RecursionError) as error:
    raise Refusal(f"{where}: not valid JSON ({getattr(error, 'msg', error)}). Each line must be one object.") from None
  if not isinstance(record, dict):
    raise Refusal(f'{where}: each line must be an object, such as {{"{column}": "..."}}.')
  if column not in record:
    raise Refusal(
      f"{where}: there is no field {column!r}, only: {some(record)}. "
      "Name one with train_data_columns or eval_data_columns."
    )
  text = record[column]
  if not isinstance(text, str):
    raise Refusal(
      f"{where}: the field {column!r} must be a string, but is {json.dumps(text)[:40]}. Mend or remove the line."
    )
  try:
    text.encode()
  except UnicodeEncodeError:
    raise Refusal(
      f"{where}: the text has half of a surrogate pair, which is no character. Mend or remove it."
    ) from None
  return text


def read_documents(path: Path, column: str) -> Iterator[str]:
  """A .jsonl file holds one document a line, and any other file is one document. Empty ones are passed over."""
  text = _read_text(path)
  if path.suffix.lower() == ".jsonl":
    lines = enumerate(text.split("\n"), 1)
    yield from filter(
      None, (_text_of_record(line, column, f"{path}:{number}") for number, line in lines if line.strip())
    )
  elif text:
    yield text


def builtin_files(for_evaluation: bool) -> list[Path]:
  """Text that every machine has: the top-level modules of Python's standard library. One in twenty is held out."""
  files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
  return [path for index, path in enumerate(files) if (index % 20 == 19) == for_evaluation]
