"""The JSON file of results, which is whole and current after each job."""

import datetime
import json
import os
import threading
import time
from pathlib import Path
from typing import Any

from MaxText.system.errors import UsageError, first_line
from MaxText.system.log import warn

FORMAT = "shardwright gpu_check 1"
PASSED = "passed"
FAILED = "failed"
LEFT_OUT = "left out"

Result = dict[str, Any]  # a job's `status`, its figures, and an `error` unless it passed


def _may_be_replaced(path: Path) -> bool:
  if not path.exists():
    return True
  if not path.is_file():
    return False
  if not path.stat().st_size:
    return True
  with path.open("rb") as file:
    if FORMAT.encode() not in file.read(4096):  # spares reading a large file of another kind
      return False
  try:
    stored = json.loads(path.read_bytes())
  except ValueError:
    return False
  return isinstance(stored, dict) and stored.get("format") == FORMAT


class Results:
  def __init__(self, path: Path, arguments: list[str]) -> None:
    """Refuses a path that holds anything but earlier results. Those are kept until the first new one comes."""
    self.path = Path(os.path.realpath(path))
    self.jobs: dict[str, Result] = {}
    self._began = time.monotonic()
    self._lock = threading.Lock()
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    self._header = {"format": FORMAT, "started": started, "arguments": arguments}
    self._partial = self.path.with_name(f"{self.path.name}.{os.getpid()}.partial")
    try:
      if not _may_be_replaced(self.path):
        raise UsageError(f"{path} holds something other than this check's results. Name another file with --output.")
      self.path.parent.mkdir(parents=True, exist_ok=True)
      self._partial.touch()
      self._partial.unlink()
    except OSError as error:
      raise UsageError(f"Cannot write {path}: {first_line(error)}. Name another file with --output.") from None

  @property
  def seconds(self) -> float:
    return time.monotonic() - self._began

  def add(self, name: str, result: Result) -> None:
    with self._lock:
      self.jobs[name] = result
      contents = {**self._header, "seconds": round(self.seconds, 1), "jobs": self.jobs}
      try:
        self._partial.write_text(json.dumps(contents, indent=1) + "\n")
        self._partial.replace(self.path)
      except OSError as error:  # the summary still shows the results
        warn(f"cannot write {self.path}: {first_line(error)}.")
      print(f"[{self.seconds:3.0f} s] {name}: {result['status']}. {result.get('error', '')}".strip(), flush=True)
