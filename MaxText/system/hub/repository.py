"""The files of a model in a folder or on the hub."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from MaxText.system import reach, storage
from MaxText.system.errors import UsageError, first_line

if TYPE_CHECKING:
  from MaxText.system.hub.downloads import HubModel


def is_hub_name(name: str) -> bool:
  return not os.path.exists(name) and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)", name))


@dataclass(frozen=True)
class Repository:
  name: str
  cited: str
  token: str = field(default="", repr=False)

  def _folder(self) -> Path:
    if not storage.is_remote(self.name):  # which no host could read
      reach.require(self.name, self.cited)
    if not (folder := Path(os.path.expanduser(self.name))).is_dir():
      raise UsageError(f"{self.cited} is no local folder. Name one, or a model on the hub as ORG/NAME.")
    return folder

  def _on_hub(self) -> "HubModel":
    from MaxText.system.hub.downloads import HubModel  # the hub's library is slow to load

    return HubModel(self.name, self.cited, self.token.strip() or None)

  def find(self, file: str, essential: bool = False) -> Path | None:
    """Downloads the file if need be. None if the model has none. An essential one is never just taken as absent."""
    if is_hub_name(self.name):
      return self._on_hub().find(file, essential)
    path = self._folder() / file
    return path if path.is_file() else None

  def names(self) -> list[str]:
    """The paths of the model's files within it, sorted. If the hub cannot be reached, those that its cache knows of."""
    if is_hub_name(self.name):
      return self._on_hub().names()
    folder = self._folder()
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())

  def revision(self) -> str:
    """The commit on the hub whose files were last fetched. Empty for a folder."""
    return self._on_hub().revision if is_hub_name(self.name) else ""

  def json(self, file: str) -> dict[str, Any] | None:
    """The object in a JSON file. None if the model has no such file."""
    path = self.find(file, essential=file == "config.json")
    if path is None:
      return None

    try:
      content = json.loads(path.read_bytes())
      if not isinstance(content, dict):
        raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
      raise UsageError(f"Cannot read {path}: {first_line(error)}. Mend it, or fetch it again.") from None
    return content

  def config(self) -> dict[str, Any]:
    if (hf_config := self.json("config.json")) is None:
      raise UsageError(f"Found no config.json for {self.cited}. Name a model's folder, or ORG/NAME on the hub.")
    return hf_config
