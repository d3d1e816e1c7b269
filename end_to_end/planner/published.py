"""The time model against the step times that other trainers have published."""

import contextlib
import functools
import math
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


@contextlib.contextmanager
def using(platform: str, efficiency: Efficiency) -> Iterator[None]:
  with mock.patch.dict(EFFICIENCY, {platform: efficiency}):
    yield


class Step(NamedTuple):
  """A run with all of its keys settled."""

  spec: RunSpec
  workload: DeviceWorkload
  seconds: float  # as published

  @classmethod
  def of(cls, run: Run) -> "Step":
    spec = replace(run.spec, config=configured(run.spec.config, run.on_its_mesh().overrides))
    return cls(spec, DeviceWorkload(spec), run.seconds)

  def log_error(self, efficiency: Efficiency) -> float:
    memory = footprint(self.spec, self.workload)
    return math.log(timing(self.spec, self.workload, memory, efficiency).seconds / self.seconds)


# Where a fit starts, and what it keeps to where the runs say nothing: round numbers, the same for TPUs and GPUs.
_NEUTRAL = Efficiency(matmul=0.8, experts=0.5, attention=0.5, memory=0.7, exposed=0.2)
_PULL = 0.1  # a constant that doubles costs as much as one run that is off by 7%


def fit(steps: Sequence[Step]) -> Efficiency:
  def residuals(values: np.ndarray) -> list[float]:
    return [*(step.log_error(Efficiency(*values)) for step in steps), *(_PULL * np.log(values / _NEUTRAL))]

  return Efficiency(*least_squares(residuals, _NEUTRAL, bounds=(0.01, 1), loss="cauchy", f_scale=_OUTLIER).x.tolist())
