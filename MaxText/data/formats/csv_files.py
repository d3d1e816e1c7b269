"""Reads CSV and TSV files, whose first row names the columns. Every cell stays text."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from MaxText.data.formats import text_files
from MaxText.system.errors import UsageError

# The usual one first. Spreadsheets write semicolons where the comma is the decimal mark.
DELIMITERS = {"csv": ",;\t", "tsv": "\t"}
_QUOTING = "Put double quotes around each cell that holds a separator, a quote or a line end, and double its quotes."


def _opening(lines: Iterator[str]) -> list[str]:
  """The lines up to the one that names the columns. Excel's `sep=;` becomes a blank one."""
  opening = []
  for line in lines:
    opening.append("\n" if re.fullmatch(r"sep=.\s*", line) else line)
    if opening[-1].strip():
      break
  return opening


def _quotes_are_text(text: text_files.Text) -> bool:
  """TSV comes with CSV's quoting or with none. It has none if each line is a row, and some line breaks that quoting."""
  tabs = None
  breaks_quoting = False
  for line in filter(str.strip, iter(text.line, "")):
    tabs = line.count("\t") if tabs is None else tabs
    if line.count("\t") != tabs:
      return False
    try:
      list(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error as error:
      if not tabs and "end of data" in str(error):
        return False  # with one column, the next line of a quoted cell looks like a row
      breaks_quoting = True
  return breaks_quoting


def _cells(text: text_files.Text, delimiters: str, is_quoted: bool) -> Iterator[tuple[list[str], str]]:
  """The cells of each row that is not blank, and where the row begins."""
  lines = iter(text.line, "")
  opening = _opening(lines)
  header = opening[-1] if opening else ""
  delimiter = next((mark for mark in delimiters if mark in header), delimiters[0])
  is_spaced = f"{delimiter} " in header  # as in `id, text`. Otherwise a space belongs to its cell

  reader = csv.reader(
    itertools.chain(opening, lines),
    delimiter=delimiter,
    quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
    skipinitialspace=is_spaced,
    strict=True,
  )
  where = f"{text.name}:1"
  try:
    for cells in reader:
      if any(map(str.strip, cells)):
        yield cells, where
      where = f"{text.name}:{reader.line_num + 1}"
  except csv.Error as error:
    if "field limit" in str(error):
      raise text_files.too_large(where) from None
    raise UsageError(f"{where}: a quoted cell of this row does not end where it should. {_QUOTING}") from None


def rows(raw: IO[bytes], name: str, kind: str, is_wanted: Callable[[str], bool]) -> Iterator[tuple[Any, str]]:
  """Each row, and where it is. An empty cell is None."""
  csv.field_size_limit(text_files.RECORD_LIMIT)
  text = text_files.Text(raw, name, keeps_line_ends=True)
  is_quoted = True
  if kind == "tsv":
    is_quoted = not _quotes_are_text(text)
    text.rewind()

  table = _cells(text, DELIMITERS[kind], is_quoted)
  header, header_at = next(table, ([], name))
  names = [cell.strip() for cell in header]
  while names and not names[-1]:  # spreadsheets also save empty columns that were once in use
    names.pop()

  wanted = [column for column in names if column and is_wanted(column)]
  if len(set(wanted)) < len(wanted):
    raise UsageError(f"{header_at}: several columns are named {max(wanted, key=wanted.count)!r}. Rename all but one.")

  for cells, where in table:
    # A stray separator or line end would otherwise cut a text short.
    if not len(names) <= len(cells) <= len(header) or any(cells[len(names) :]):
      raise UsageError(
        f"{where}: this row has {len(cells)} cell(s), but the first row names {len(names)} column(s). "
        f"The file must begin with the columns' names. {_QUOTING}"
      )
    yield {column: cell or None for column, cell in zip(names, cells) if column}, where
