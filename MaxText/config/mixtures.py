"""How a key that names data writes a mixture."""

import os
import re
from collections.abc import Iterator

_WEIGHTED = re.compile(r"(.+)[,:]\s*([-+]?[\d.]+(?:[eE][-+]?\d+)?)\s*")


def _parts(text: str) -> Iterator[str]:
  """The text between semicolons, except those in the name of a folder that exists."""
  while text := text.lstrip():
    folders = (slash.end() for slash in re.finditer("/", text))
    start = max((end for end in folders if os.path.isdir(os.path.expanduser(text[:end]))), default=0)
    tail, _, rest = text[start:].partition(";")
    if part := (text[:start] + tail).strip():
      yield part
    text = rest


def split_mixture(text: str) -> list[tuple[str, str | None]]:
  """The patterns of `a,0.7;b,0.3`, and their weights as written. A path that exists is never split."""
  if os.path.exists(os.path.expanduser(text)):
    return [(text, None)]
  return [(match[1], match[2]) if (match := _WEIGHTED.fullmatch(part)) else (part, None) for part in _parts(text)]
