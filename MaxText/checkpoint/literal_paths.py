"""Keeps Orbax from taking a checkpoint's folder for a pattern.

Orbax finds the part that each process has written with `folder.glob(...)`, and etils makes the folder's own name a part
of the pattern. Under `lr[1e-3]` it finds none, and under `lr*` also those of other runs.
"""

import fnmatch
import functools
import glob
from collections.abc import Iterator

from etils import epath


def _matching(folder: epath.Path, pattern: str) -> Iterator[epath.Path]:
  first, _, rest = pattern.partition("/")
  for child in folder.iterdir() if folder.is_dir() else ():
    if fnmatch.fnmatchcase(child.name, first):
      yield from _matching(child, rest) if rest else [child]


@functools.cache
def install() -> None:
  """Changes `glob` only for a folder that exists under its very name, so other users of etils keep their patterns."""
  kind = type(epath.Path("/"))
  as_pattern = kind.glob

  def literal_glob(folder: epath.Path, pattern: str) -> Iterator[epath.Path]:
    is_misread = glob.has_magic(str(folder)) and folder.is_dir()
    return _matching(folder, pattern) if is_misread else as_pattern(folder, pattern)

  kind.glob = literal_glob
