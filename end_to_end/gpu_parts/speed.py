"""Times a workload with the trainer, and with PyTorch. Each job imports its own library, and not the other's."""

import json
import resource
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from end_to_end.benchmark import STEPS, steady_speed
from end_to_end.gpu_parts.workloads import device_keys
from MaxText.system.errors import RunError, UsageError

_PROFILED_STEPS = 2  # after the timed ones, which the profiler would slow


def fixed_keys(folder: Path, tiny: bool) -> list[str]:
  """Those of a timed run that the user may not change."""
  keys = [*device_keys(tiny), "dataset_type=synthetic", f"steps={STEPS + _PROFILED_STEPS}"]
  keys += ["profiler=xplane", f"skip_first_n_steps_for_profiler={STEPS}", f"profiler_steps={_PROFILED_STEPS}"]
  keys += [f"base_output_directory={folder}", "run_name=run", f"metrics_file={folder}/metrics.jsonl"]
  return [*keys, "enable_checkpointing=false", "enable_tensorboard=false"]


def _peak_of_this_process() -> int:
  """What stands for a device's peak on a CPU."""
  return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def read_speed(folder: Path) -> dict[str, Any]:
  """The timed steps are on disk before the profiler starts, and so outlast a crash in it."""
  metrics = folder / "metrics.jsonl"
  return steady_speed(metrics, STEPS) if metrics.exists() else {}


def ours(folder: Path, tiny: bool, keys: list[str]) -> Iterator[dict[str, Any]]:
  import jax

  from end_to_end.gpu_parts.profiles import top_operations
  from MaxText.commands.train import train
  from MaxText.config import load_config

  train(load_config([*keys, *fixed_keys(folder, tiny)]))
  report = json.loads((folder / "run/sharding_report.json").read_text())
  yield {"compiled_peak_bytes": (report.get("compiled") or {}).get("peak_bytes")}

  in_use = jax.local_devices()[0].memory_stats() or {}
  peak = _peak_of_this_process() if tiny else in_use.get("peak_bytes_in_use")
  if peak:
    yield {"peak_bytes": peak}
  yield top_operations(folder / "run", _PROFILED_STEPS, on_gpu=not tiny)
  if not peak:
    raise RunError("JAX's allocator keeps no peak. Unset XLA_PYTHON_CLIENT_ALLOCATOR.")


def pytorch(folder: Path, tiny: bool, keys: list[str]) -> Iterator[dict[str, Any]]:
  import torch

  from end_to_end.torch_baseline import tokens_per_second
  from MaxText.config import load_config

  if not (tiny or torch.cuda.is_available()):
    raise UsageError(f"PyTorch {torch.__version__} cannot use the GPU. Install a CUDA build, or add --no-pytorch.")
  config = load_config([*keys, *device_keys(tiny), "dataset_type=synthetic", f"steps={STEPS}"])
  yield {"tokens_per_second": tokens_per_second(config)}
  yield {"peak_bytes": _peak_of_this_process() if tiny else torch.cuda.max_memory_allocated()}
