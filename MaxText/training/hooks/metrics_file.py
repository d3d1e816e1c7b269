"""The metrics file, which ends with each step once however often the run is restarted."""

import json
from pathlib import Path

from MaxText.system import file_kinds, storage


def _download(url: str, path: Path) -> None:
  """Raises unless the bucket's file may be replaced, which the guard could not see if there was an outage."""
  system = storage.file_system(url)
  try:
    system.info(url)  # `exists` may take an outage for a no
  except FileNotFoundError:
    return

  system.get_file(url, str(path))
  with path.open("rb") as file:
    if not file_kinds.METRICS.recognizes(file):
      raise ValueError(f"it holds something other than {file_kinds.METRICS.held}")


def keep_earlier_steps(url: str, first_step: int, path: Path) -> None:
  """Leaves in `path` the lines of the steps that a run will not repeat. It is the file itself, or a copy to upload."""

  def is_earlier(line: bytes) -> bool:
    try:
      return line.endswith(b"\n") and json.loads(line)["step"] < first_step
    except (ValueError, KeyError, TypeError):
      return False

  if storage.is_remote(url):
    _download(url, path)
  if path.is_file() and not storage.is_stream(str(path)):
    with path.open("r+b") as file:
      file.truncate(max((file.tell() for line in iter(file.readline, b"") if is_earlier(line)), default=0))
