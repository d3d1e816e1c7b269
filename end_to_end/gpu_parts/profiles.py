"""The operations that take the most time in a profile."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax.profiler import ProfileData

from MaxText.system.errors import RunError

_KEPT = 30
_CONTAINER = re.compile(r"(while|cond|conditional|call)\b")  # on a CPU, their time includes that of their operations


def _operations(profile: Any, on_gpu: bool) -> Iterator[Any]:
  """A GPU's are the kernels and copies on its streams. A CPU's are among its threads' other events."""
  for plane in profile.planes:
    for line in plane.lines:
      if on_gpu and plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
        yield from line.events
      elif not on_gpu:
        yield from (
          event for event in line.events if "hlo_op" in dict(event.stats) and not _CONTAINER.match(event.name)
        )


def summarize(profile: Any, steps: int, on_gpu: bool) -> dict[str, Any]:
  nanoseconds: Counter[str] = Counter()
  calls: Counter[str] = Counter()
  sources: dict[str, str] = {}
  for event in _operations(profile, on_gpu):
    nanoseconds[event.name] += event.duration_ns
    calls[event.name] += 1
    if event.name not in sources:
      details = dict(event.stats)
      sources[event.name] = str(details.get("name") or details.get("tf_op") or details.get("hlo_op") or "")

  total = sum(nanoseconds.values())
  if not total:
    raise RunError("The profile holds no operation of the device. On a GPU, install CUPTI, and stop other profilers.")
  top = [
    {
      "name": name[:200],
      "first_source": sources[name],  # one of a library's kernels may serve several operations
      "calls_per_step": calls[name] / steps,
      "seconds_per_step": spent / steps / 1e9,
      "share": spent / total,
    }
    for name, spent in nanoseconds.most_common(_KEPT)
  ]
  return {"busy_seconds_per_step": total / steps / 1e9, "top_operations": top}


def top_operations(run_folder: Path, steps: int, on_gpu: bool) -> dict[str, Any]:
  path = next(run_folder.rglob("*.xplane.pb"), None)
  if path is None:
    raise RunError("The run wrote no profile. Its log may say why.")
  return summarize(ProfileData.from_file(str(path)), steps, on_gpu)
