"""The process of one job: python -m end_to_end.gpu_parts.worker FOLDER

FOLDER/job.json names a function, as MODULE.FUNCTION, with a leading dot for this package. It takes the folder and the
job's arguments, and yields figures. Each goes to FOLDER/figures.json at once, and so outlasts a crash or a hang.
"""

import faulthandler
import importlib
import json
import os
import sys
import traceback
from pathlib import Path
from typing import Any

from MaxText.system.errors import RunError, UsageError, first_line


def _store(figures: dict[str, Any], folder: Path) -> None:
  partial = folder / "figures.partial"
  partial.write_text(json.dumps(figures))
  partial.replace(folder / "figures.json")


def _explained(error: Exception) -> str:
  if isinstance(error, UsageError | RunError):
    return str(error)
  if isinstance(error, ModuleNotFoundError):
    return f"{error}. In the repository, `pip install '.[cuda]'` installs the dependencies."
  return f"{type(error).__name__}: {first_line(error)}"


def work(folder: Path) -> int:
  """Gives the exit status."""
  job = json.loads((folder / "job.json").read_text())
  faulthandler.enable()
  # Logs where a job hangs, and frees the GPU even if the command itself was killed.
  faulthandler.dump_traceback_later(job["seconds"], exit=True)
  if not job["needs_gpu"]:
    os.nice(10)  # it may run beside a job that is timed

  figures: dict[str, Any] = {}
  try:
    module, _, function = job["function"].rpartition(".")
    measure = getattr(importlib.import_module(module, __package__), function)
    for found in measure(folder, **job["arguments"]):
      figures |= found
      _store(figures, folder)
  except Exception as error:
    traceback.print_exc()
    figures["error"] = _explained(error)
    _store(figures, folder)
    return 1
  return 0


if __name__ == "__main__":
  status = work(Path(sys.argv[1]))
  sys.stdout.flush()
  sys.stderr.flush()
  os._exit(status)  # the libraries' own clean-up takes seconds, and may hang after an error on the GPU
