"""The time model against the step times that other trainers have published."""

import contextlib
import functools
import math
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import yaml
from scipy.optimize import least_squares

from MaxText.analysis.cost.efficiency import EFFICIENCY, Efficiency
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.timing import timing
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.analysis.offers import configured
from MaxText.analysis.search import Candidate, Search, best_of_each_mesh
from MaxText.analysis.search_space import SIZE_KEYS, Mesh, above_one
from MaxText.config import load_config
from MaxText.config.sections.model import RematKeys
from MaxText.system.hardware.chips import CHIPS
from MaxText.system.log import silence
from MaxText.training.setup.run_spec import RunSpec, make_run_spec
from MaxText.training.setup.topology import topology_devices

FOLDER = Path(__file__).parent
_OUTLIER = 0.1  # beyond this error a run pulls on the constants less, since trainers differ in more than we know


def search_for(words: Sequence[str], like: RunSpec | None = None, prunes: bool = True) -> Search:
  with silence():
    config = load_config(list(words), "plan")
    return Search(config, topology_devices(config), like=like, prunes=prunes)


@dataclass(frozen=True)
class Run:
  trainer: str
  source: str
  seconds: float
  keys: str
  chip_file: str = ""
  note: str = ""

  @property
  def words(self) -> list[str]:
    return [*self.keys.split(), *([f"chip_file={FOLDER / self.chip_file}"] if self.chip_file else [])]

  @functools.cached_property
  def spec(self) -> RunSpec:
    """With its keys as they are, and the defaults for those that it does not state."""
    with silence():
      config = load_config(self.words, "plan")
      return make_run_spec(config, topology_devices(config))

  @property
  def platform(self) -> str:
    return self.spec.target.platform

  @property
  def mesh(self) -> Mesh:
    return above_one(self.spec.ici), above_one(self.spec.dcn)

  def on_its_mesh(self, *more: str) -> Candidate:
    """The planner chooses what the run does not state."""
    search = search_for([*self.words, *more], like=self.spec)
    search.try_mesh(self.mesh)
    return search.candidates[0]

  def among_all_meshes(self) -> list[Candidate]:
    """The best plan of each mesh for the run's model, devices and batch, in the planner's order."""
    chosen = {*SIZE_KEYS, *RematKeys.model_fields}
    search = search_for([word for word in self.words if word.partition("=")[0] not in chosen], self.spec, prunes=False)
    search.run()
    search.try_mesh(self.mesh)
    return best_of_each_mesh(search.candidates)


def published_runs() -> list[Run]:
  return [Run(**entry) for entry in yaml.safe_load((FOLDER / "published_runs.yml").read_text())]


class Constants(NamedTuple):
  efficiency: Efficiency
  described_flops: float  # the peak of the chip that some runs describe in a file, which its power limit lowers


@contextlib.contextmanager
def using(run: Run, constants: Constants) -> Iterator[Run]:
  """Gives the run as the planner sees it with these constants in place of its own."""
  with mock.patch.dict(EFFICIENCY, {run.platform: constants.efficiency}), tempfile.TemporaryDirectory() as folder:
    if not run.chip_file:
      yield run
      return
    figures = yaml.safe_load((FOLDER / run.chip_file).read_text()) | {"peak_flops": constants.described_flops}
    path = Path(folder, run.chip_file)
    path.write_text(yaml.safe_dump(figures))
    yield replace(run, chip_file=str(path))


class Step(NamedTuple):
  """A run with all of its keys settled."""

  spec: RunSpec
  seconds: float  # as published

  @classmethod
  def of(cls, run: Run) -> "Step":
    return cls(replace(run.spec, config=configured(run.spec.config, run.on_its_mesh().overrides)), run.seconds)

  def log_error(self, constants: Constants) -> float:
    spec = self.spec
    chip = spec.target.chip
    if chip and chip.described:
      spec = replace(spec, target=replace(spec.target, chip=replace(chip, peak_flops=constants.described_flops)))
    workload = DeviceWorkload(spec)
    return math.log(timing(spec, workload, footprint(spec, workload), constants.efficiency).seconds / self.seconds)


# Where a fit starts, and what it keeps to where the runs say nothing. On GPUs, `attention` is a measured kernel's.
_START = {
  "tpu": Efficiency(matmul=0.8, experts=0.5, attention=0.5, memory=0.7, exposed=0.2),
  "gpu": Efficiency(matmul=0.8, experts=0.5, attention=0.48, memory=0.8, exposed=0.2),
}
# The GPU runs are of four trainers, whose kernels differ too much to tell more constants apart.
_FITTED = {"tpu": Efficiency._fields, "gpu": ("matmul",)}
_PULL = 0.1  # a constant that doubles costs as much as one run that is off by 7%


def fit(steps: Sequence[Step]) -> Constants:
  """By least squares on the logarithms of the errors. All steps are of one platform."""
  platform = steps[0].spec.target.platform
  names = _FITTED[platform]
  start = np.array([*(getattr(_START[platform], name) for name in names), 0.9])

  def constants(values: np.ndarray) -> Constants:
    *shares, of_peak = values.tolist()
    efficiency = _START[platform]._replace(**dict(zip(names, shares)))
    attention = min(efficiency.attention, efficiency.matmul)  # it is made of matmuls, and cannot be faster than they
    return Constants(efficiency._replace(attention=attention), of_peak * CHIPS["H100"].peak_flops)

  def residuals(values: np.ndarray) -> list[float]:
    return [*(step.log_error(constants(values)) for step in steps), *(_PULL * np.log(values / start))]

  return constants(least_squares(residuals, start, bounds=(0.01, 1), loss="cauchy", f_scale=_OUTLIER, xtol=1e-3).x)
