"""The memory model against the peaks of compiled steps."""

import functools
import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml
from scipy.optimize import least_squares

from MaxText.analysis.cost.memory import LiveBuffers, footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.config import load_config
from MaxText.system.hardware.chips import GIB
from MaxText.system.log import silence
from MaxText.training.compile.compiler import compile_train_step
from MaxText.training.setup.context import make_context
from MaxText.training.setup.run_spec import RunSpec, make_run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions

# The others are of habits that only the GPU's scheduler has.
TPU_CONSTANTS = [name for name in LiveBuffers._fields if name not in LiveBuffers._field_defaults]
_TOO_LOW = {"tpu": 1, "gpu": 2}  # times the weight of an estimate that is too high. The GPU's peaks scatter more


def spec_of(words: Sequence[str]) -> RunSpec:
  with silence():
    config = load_config(list(words), "train_compile")
    return make_run_spec(config, topology_devices(config))


@dataclass(frozen=True)
class Peak:
  keys: str
  gib: float

  @functools.cached_property
  def spec(self) -> RunSpec:
    return spec_of(self.keys.split())

  @functools.cached_property
  def _workload(self) -> DeviceWorkload:
    return DeviceWorkload(self.spec)

  def error(self, alive: LiveBuffers | None = None) -> float:
    """Of the estimate, as a share of the compiler's figure."""
    return footprint(self.spec, self._workload, alive).peak / GIB / self.gib - 1


def recorded(kind: str) -> list[Peak]:
  """A list of compiled_peaks.yml."""
  return [Peak(**entry) for entry in yaml.safe_load(Path(__file__).with_name("compiled_peaks.yml").read_text())[kind]]


def fit(peaks: Sequence[Peak], start: LiveBuffers | None = None) -> LiveBuffers:
  """By least squares on the logarithms of the errors. All peaks are of one platform."""
  platform = peaks[0].spec.target.platform
  count = len(TPU_CONSTANTS if platform == "tpu" else LiveBuffers._fields)

  def residuals(values: np.ndarray) -> np.ndarray:
    errors = np.log1p([peak.error(LiveBuffers(*values.tolist())) for peak in peaks])
    return errors * np.where(errors < 0, _TOO_LOW[platform], 1)

  first = np.array(start[:count]) if start else np.ones(count)
  return LiveBuffers(*least_squares(residuals, first, bounds=(0, np.inf), ftol=1e-4).x.tolist())


def left_out_errors(peaks: Sequence[Peak]) -> list[float]:
  """Each peak's error under the constants that the others give."""
  start = fit(peaks)
  return [peak.error(fit([other for other in peaks if other is not peak], start)) for peak in peaks]


def compiled(keys: str, folder: Path) -> Peak:
  """Compiles in a process of its own, unless the folder has the result already."""
  path = folder / "peaks.jsonl"

  def known() -> dict[str, float]:
    return dict(map(json.loads, path.read_text().splitlines())) if path.exists() else {}

  if keys not in known():
    subprocess.run([sys.executable, "-m", "end_to_end.planner.peaks", path, *keys.split()], check=True)
  return Peak(keys, known()[keys])


def _compile_and_record(path: str, words: list[str]) -> None:
  spec = spec_of(words)
  with silence():
    executable = compile_train_step(StepFunctions(spec, make_context(spec)))
  with open(path, "a") as file:
    print(json.dumps([" ".join(words), executable.peak_bytes(spec.target.platform) / GIB]), file=file)


if __name__ == "__main__":
  _compile_and_record(sys.argv[1], sys.argv[2:])
