"""MaxText's paths to its own configs, and the packaged files that stand for them."""

import re
from typing import NamedTuple

# The package's name tells the version: it became lower case in 2026.
_PATH = re.compile(r"(?:.*/)?(MaxText|maxtext)/configs/(?:post_train/(?=sft|dpo))?([\w./-]+)")
_DECEMBER = "maxtext/2025-12.yml"
_AUGUST = "maxtext/2026-08.yml"
SFT_DATA = "maxtext/sft.yml"
_OF_AUGUST_FILES = {"sft.yml": (SFT_DATA,), "dpo.yml": ("maxtext/dpo.yml",)}


class Packaged(NamedTuple):
  """Files within configs/."""

  config: str  # ours of the same name, which may not exist
  defaults: tuple[str, ...] = ()  # MaxText's, where they differ from those of that file
  package: str = ""  # MaxText's name in the path


def packaged(path: str) -> Packaged | None:
  """What a path stands for, if it is in our configs/ or in MaxText's."""
  if match := _PATH.fullmatch(path):
    package, name = match.groups()
    defaults = (_DECEMBER,) if package == "MaxText" else (_AUGUST, *_OF_AUGUST_FILES.get(name, ()))
    return Packaged(name, defaults, package)
  return Packaged(path.removeprefix("configs/")) if path.startswith("configs/") else None
