"""Reads text and JSON files as streams, so that no file need fit in memory."""

import io
import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from MaxText.system.errors import UsageError
from MaxText.system.phrases import human_bytes

RECORD_LIMIT = 2**26  # characters of a line or a JSON value, or bytes of a binary record
CHUNK = 2**18

_SPACE = re.compile(r"\s*")


def too_large(where: str) -> UsageError:
  return UsageError(
    f"{where}: this record is over the limit of {human_bytes(RECORD_LIMIT)}. "
    "Split it, or save it as a .txt file, which may have any size."
  )


class Text:
  """A file's characters, with `\\n` for every kind of line end unless it keeps them."""

  def __init__(self, raw: IO[bytes], name: str, keeps_line_ends: bool = False) -> None:
    codec = json.detect_encoding(raw.read(4))
    raw.seek(0)
    if codec.endswith(("-le", "-be")):  # only a guess, from zero bytes, which binary files have too
      raise UsageError(f"{name}:1: this looks like UTF-16 without a byte-order mark. Save the file as UTF-8.")

    self.name = name
    self._line = 1
    self._encoding = codec.removesuffix("-sig").upper()
    # Bad bytes become lone surrogates, which no text has, so that their line can be named.
    errors = "surrogateescape" if self._encoding == "UTF-8" else "surrogatepass"
    self._file = io.TextIOWrapper(raw, codec, errors, newline="" if keeps_line_ends else None)

  def _checked(self, read: Callable[[int], str], count: int) -> str:
    try:
      text = read(count)
      if not text.isascii():
        text.encode()
    except UnicodeEncodeError as error:
      line = self._line + text.count("\n", 0, error.start)
      raise UsageError(f"{self.name}:{line}: this is not {self._encoding} text. Save the file as UTF-8.") from None
    except UnicodeDecodeError as error:  # such as half a character at the end
      raise UsageError(
        f"{self.name}:{self._line}: here or further on, this is not {self._encoding} text ({error.reason}). "
        "Save the file as UTF-8."
      ) from None

    self._line += text.count("\n")
    return text

  def rewind(self) -> None:
    self._file.seek(0)
    self._line = 1

  def read(self, count: int = CHUNK) -> str:
    return self._checked(self._file.read, count)

  def line(self) -> str:
    """The next line with its end; empty at the end of the file."""
    number = self._line
    line = self._checked(self._file.readline, RECORD_LIMIT + 1)
    if len(line) > RECORD_LIMIT:
      raise too_large(f"{self.name}:{number}")
    return line

  def lines(self) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, and where it is."""
    for number, line in enumerate(iter(self.line, ""), 1):
      if not line.isspace():
        yield line.removesuffix("\n"), f"{self.name}:{number}"

  def trimmed_chunks(self) -> Iterator[str]:
    """All of it but the blank lines at either end, and the last line's end."""
    held = ""  # white space, which counts only if more text follows
    started = False
    while chunk := self.read():
      held += chunk
      if body := held.rstrip():
        first = 0 if started else body.rfind("\n", 0, len(body) - len(body.lstrip())) + 1
        yield body[first:]
        held = held[len(body) :]
        started = True
      elif len(held) > RECORD_LIMIT:
        raise UsageError(f"{self.name}:{self._line}: over {human_bytes(RECORD_LIMIT)} of white space. Remove it.")
    if started:
      yield held.partition("\n")[0]


def _not_json(where: str, error: object) -> UsageError:
  return UsageError(f"{where}: not valid JSON ({getattr(error, 'msg', error)}). Mend or remove the record there.")


def json_lines(text: Text) -> Iterator[tuple[Any, str]]:
  for line, where in text.lines():
    try:
      yield json.loads(line.removeprefix("\ufeff")), where  # files that were joined keep their marks
    except (ValueError, RecursionError) as error:
      if line.strip() in ("[", "{"):
        raise UsageError(f"{where}: this value spans several lines. Name such a file .json, not .jsonl.") from None
      raise _not_json(where, error) from None


class _Values:
  """A cursor over JSON values that may span lines and chunks.

  `json` parses each value. A streaming parser would refuse NaN, which Python and pandas write, and name no line.
  """

  def __init__(self, text: Text) -> None:
    self._text = text
    self._buffer = ""
    self._at = 0
    self._line = 1
    self._decode = json.JSONDecoder().raw_decode

  @property
  def where(self) -> str:
    return f"{self._text.name}:{self._line}"

  def _move_to(self, end: int) -> None:
    self._line += self._buffer.count("\n", self._at, end)
    self._at = end

  def _read_more(self) -> bool:
    more = self._text.read(max(CHUNK, len(self._buffer) - self._at))
    self._buffer = self._buffer[self._at :] + more
    self._at = 0
    return bool(more)

  def peek(self) -> str:
    """The next character after white space; empty at the end."""
    while True:
      self._move_to(_SPACE.match(self._buffer, self._at).end())  # type: ignore[union-attr]
      if self._at < len(self._buffer) or not self._read_more():
        return self._buffer[self._at : self._at + 1]

  def take(self, mark: str) -> bool:
    """Moves past this character if it is the next."""
    found = self.peek() == mark
    if found:
      self._at += 1
    return found

  def value(self) -> tuple[Any, str]:
    """The next value, and where it starts. Reads on for as long as it is cut short by the buffer's end."""
    self.peek()
    where = self.where
    while True:
      try:
        value, end = self._decode(self._buffer, self._at)
        self._move_to(end)
        return value, where
      except json.JSONDecodeError as error:
        is_cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
        if is_cut_short and len(self._buffer) - self._at >= RECORD_LIMIT:
          raise too_large(where) from None
        if not (is_cut_short and self._read_more()):
          raise _not_json(where, error) from None
      except (ValueError, RecursionError) as error:
        raise _not_json(where, error) from None


def json_values(text: Text, column: str) -> Iterator[tuple[Any, str]]:
  """The items of an array, or values one after another. An array may hold bare texts."""
  values = _Values(text)
  while values.peek():
    if not values.take("["):
      yield values.value()
      continue
    while not values.take("]"):
      item, where = values.value()
      yield {column: item} if isinstance(item, str) else item, where
      if not values.take(",") and values.peek() != "]":
        raise _not_json(values.where, "Expecting ',' or ']'")
