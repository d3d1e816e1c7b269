"""The files of a model in a folder or on the hub."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from MaxText.messages import Refusal, first_line


def is_hub_name(name: str) -> bool:
  return not os.path.exists(name) and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(?<!\.json)", name))


@dataclass(frozen=True)
class Repository:
  name: str
  cited: str
  token: str = field(default="", repr=False)

  def find(self, file: str, essential: bool = False) -> Path | None:
    """Downloads the file if need be. None if the model has none, or if it is not essential and cannot be had."""
    if not is_hub_name(self.name):
      if not (folder := Path(os.path.expanduser(self.name))).is_dir():
        raise Refusal(f"{self.cited} is no local folder. Name one, or a model on the hub as ORG/NAME.")
      return folder / file if (folder / file).is_file() else None
    import huggingface_hub as hub

    try:
      return Path(hub.hf_hub_download(self.name, file, token=self.token or None))
    except Exception as error:  # the library passes on those of its HTTP clients
      # A mirror's "not found" is reported as a miss in the local cache, and so is a hub that cannot be reached.
      status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
      is_unknown = isinstance(error, hub.errors.LocalEntryNotFoundError) and status not in (403, 404)
      if isinstance(error, hub.errors.EntryNotFoundError) and not (is_unknown and essential):
        return None
      cause = first_line(error).replace(self.token.strip(), "***") if self.token.strip() else first_line(error)
      raise Refusal(
        f"Cannot get {file} of {self.cited}: {cause.rstrip('.')}.\n"
        "It is no local folder either. Check the name; a gated model needs HF_TOKEN to be set."
      ) from None

  def json(self, file: str) -> dict[str, Any] | None:
    if (path := self.find(file, essential=file == "config.json")) is None:
      return None
    try:
      if not isinstance(stated := json.loads(path.read_bytes()), dict):
        raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
      raise Refusal(f"Cannot read {path}: {first_line(error)}. Mend it, or fetch it again.") from None
    return stated

  def config(self) -> dict[str, Any]:
    if (stated := self.json("config.json")) is None:
      raise Refusal(f"Found no config.json for {self.cited}. Name a model's folder, or ORG/NAME on the hub.")
    return stated
