"""The metrics file, which ends with each step once however often the run is restarted."""

import contextlib
import json
from pathlib import Path
from typing import TextIO

from MaxText import storage
from MaxText.config import Config
from MaxText.messages import Refusal, first_line

_START = b'{"step": '


def check_metrics_file(config: Config) -> None:
  """A run replaces the lines of an earlier one, and must never replace anything else."""
  path = storage.locate(config.logging.metrics_file)
  with contextlib.suppress(OSError):  # reported when the file is opened for writing
    if config.logging.metrics_file and (path.exists() if storage.is_remote(path) else Path(path).is_file()):
      with path.open("rb") as file:
        head = file.readline()[:65536]
      was_cut_short = not head.endswith(b"\n") and _START.startswith(head[: len(_START)])
      if head.strip() and not (was_cut_short or (b'"step":' in head and b'"run_name":' in head)):
        raise Refusal(f"{config.cite('metrics_file')} holds something other than metrics. Name another file.")


def open_metrics_file(config: Config, path: Path, first_step: int) -> TextIO:
  """A resumed run keeps the lines of the steps that it will not repeat. `path` is the file, or a copy to upload."""

  def is_earlier(line: bytes) -> bool:
    try:
      return line.endswith(b"\n") and json.loads(line)["step"] < first_step
    except (ValueError, KeyError, TypeError):
      return False

  try:
    path.parent.mkdir(parents=True, exist_ok=True)
    if storage.is_remote(url := config.logging.metrics_file) and storage.locate(url).exists():
      storage.file_system(url).get_file(url, str(path))
    if path.is_file():
      with path.open("r+b") as file:
        file.truncate(max((file.tell() for line in iter(file.readline, b"") if is_earlier(line)), default=0))
    return path.open("a", buffering=1)
  except OSError as error:
    raise Refusal(f"Cannot write {config.cite('metrics_file')}: {first_line(error)}. Name another file.") from None
