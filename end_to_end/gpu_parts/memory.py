"""Compares a workload's measured peak memory with what a machine without the GPU predicts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from MaxText.analysis.cost.estimate import FAILS_ABOVE, FITS_BELOW, estimate
from MaxText.commands.compile import compile_ahead, config_and_target
from MaxText.config import load_config
from MaxText.system.errors import RunError
from MaxText.system.hardware import topologies
from MaxText.system.hardware.chips import CHIPS, STAND_INS
from MaxText.system.phrases import human_bytes
from MaxText.training.setup.run_spec import make_run_spec

# The least and the most of a prediction, over the measured peak.
_BOUNDS = {
  "compiled_peak_bytes": ("The compile on the CPU", 0.9, 1.1),
  "estimated_peak_bytes": ("The planner's estimate", FITS_BELOW, FAILS_ABOVE),  # or its verdicts could be wrong
}


def predict(folder: Path, chip: str | None, keys: list[str]) -> Iterator[dict[str, Any]]:
  """The planner's estimate, and the peak of `train_compile`'s step where the GPU compiler is installed."""
  topology = topologies.slice_of(CHIPS[chip] if chip else STAND_INS["gpu"], 1)
  report = folder / "report.json"
  run = [f"compile_topology={topology}", f"sharding_report={report}", "debug_sharding=false", "log_config=false"]
  config = load_config([*run, "dataset_type=synthetic", *keys], "train_compile")

  plan = make_run_spec(*config_and_target(config))
  yield {"topology": topology, "estimated_peak_bytes": estimate(plan).peak_bytes}

  compile_ahead(config)
  compiled = json.loads(report.read_text()).get("compiled") or {}
  yield {"compiled_peak_bytes": compiled.get("peak_bytes")}


def judge(predicted: dict[str, Any], measured: int) -> None:
  problems = []
  for key, (source, least, most) in _BOUNDS.items():
    if not predicted[key]:
      problems.append(f"{source} gave no peak.")
    elif not least <= predicted[key] / measured <= most:
      problems.append(
        f"{source} is {human_bytes(predicted[key])}, {predicted[key] / measured:.2f} times the measured "
        f"{human_bytes(measured)}, and should be {least} to {most} times."
      )
  if problems:
    raise RunError(" ".join(problems))


def compare(folder: Path, tiny: bool, chip: str | None, keys: list[str], measured: int) -> Iterator[dict[str, Any]]:
  predicted: dict[str, Any] = {}
  for figures in predict(folder, chip, keys):
    predicted |= figures
    yield figures
  if not tiny:  # whose measured peak is that of a whole process on a CPU
    judge(predicted, measured)
