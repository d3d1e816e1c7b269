"""Fits the planner's constants, and prints them for MaxText/analysis/cost/.

Usage: python -m end_to_end.fit_planner time              `EFFICIENCY`, to planner/published_runs.yml
       python -m end_to_end.fit_planner memory            `ALIVE`, to planner/compiled_peaks.yml
       python -m end_to_end.fit_planner compile FOLDER    that file's GPU peaks anew, in about 40 minutes

After a change, take the ranges of accuracy.py from benchmark_planner, and raise `REVISION` in calibration/.
"""

import sys
from collections.abc import Callable
from pathlib import Path

from end_to_end.planner import peaks, published

PLATFORMS = ("tpu", "gpu")


def _rounded(constants: dict[str, float]) -> str:
  return ", ".join(f"{name}={value:.2f}" for name, value in constants.items())


def fit_time() -> None:
  runs = published.published_runs()
  for platform in PLATFORMS:
    constants = published.fit([published.Step.of(run) for run in runs if run.platform == platform])
    print(f"{platform}: {_rounded(constants.efficiency._asdict())}")
  print(f"peak_flops of planner/h100_hbm2e.yml: {constants.described_flops:.3g}")


def fit_memory() -> None:
  for platform in PLATFORMS:
    print(f"{platform}: {_rounded(peaks.fit(peaks.recorded(platform))._asdict())}")


def compile_anew(folder: str) -> None:
  Path(folder).mkdir(exist_ok=True)
  for peak in peaks.recorded("gpu"):
    print(f"{peaks.compiled(peak.keys, Path(folder)).gib:.2f}, was {peak.gib:.2f}: {peak.keys}", flush=True)


if __name__ == "__main__":
  parts: dict[str, Callable[..., None]] = {"time": fit_time, "memory": fit_memory, "compile": compile_anew}
  if sys.argv[1:2] not in [[name] for name in parts]:
    sys.exit(__doc__)
  parts[sys.argv[1]](*sys.argv[2:])
