"""Finds the fastest plans that fit, by improving on the best few meshes until none of their neighbours is better."""

import bisect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from MaxText.analysis import search_space
from MaxText.analysis.calibration.runs import calibration_for
from MaxText.analysis.cost import accuracy
from MaxText.analysis.cost.memory import Footprint, footprint
from MaxText.analysis.cost.network import chip_for
from MaxText.analysis.cost.timing import timing
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.analysis.search_space import Choices, Mesh, Overrides
from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpu_environment import MEMORY_FRACTION
from MaxText.system.phrases import abbreviate
from MaxText.training.setup.context import refuse_unusable_axes
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import RunSpec, abstract_model, lay_out

BEAM = 4
_LEAST_GAIN = 0.995  # times a leader's time, that a round must reach for the search to go on
USABLE = 0.92  # of a chip's memory: the runtime reserves some, the program takes some, and the estimate may be low
_MOST_FILLED_MESHES = 40  # each takes a run of the auto-sharder
_MOST_REFUSED_MESHES = 300  # from which the search goes on, while it has found no acceptable one


@dataclass(frozen=True, eq=False, kw_only=True)
class Candidate:
  """A plan with its estimates."""

  mesh: Mesh
  overrides: Overrides
  peak_bytes: int
  host_bytes: int  # a device's share of its host's memory
  fits: bool
  step_seconds: float
  mfu: float
  bound: str
  collective_bytes: int
  time_parts: dict[str, float]  # of `step_seconds`, by what the device does or waits for
  step_seconds_range: tuple[float, float]
  peak_bytes_range: tuple[float, float]

  @property
  def rank(self) -> tuple[bool, float, int, int]:
    """The least is the best. Times that agree to three digits tie; then the simpler mesh wins, then the lower peak."""
    cost = float(f"{self.step_seconds:.3g}") if self.fits else self.peak_bytes
    return not self.fits, cost, len(self.mesh[0]) + len(self.mesh[1]), self.peak_bytes


class Trial(NamedTuple):
  """A plan of which only the memory is estimated so far."""

  spec: RunSpec
  overrides: Overrides  # but for the mesh's
  memory: Footprint

  @property
  def accumulation_steps(self) -> int:
    return self.spec.config.run.gradient_accumulation_steps


def room(target: DeviceSet) -> float:
  """The most that a plan may be estimated to need. A chip counts the same whether it is here or described."""
  if not target.chip:
    return USABLE * target.memory_bytes
  return USABLE * target.chip.memory_bytes * (MEMORY_FRACTION if target.platform == "gpu" else 1)


def best_of_each_mesh(candidates: Collection[Candidate]) -> list[Candidate]:
  best: dict[Mesh, Candidate] = {}
  for candidate in sorted(candidates, key=lambda candidate: candidate.rank):
    best.setdefault(candidate.mesh, candidate)
  return list(best.values())


def _may_plan_as_scanned(config: Config) -> bool:
  """Whether unscanned layers are all alike. A mask, or code of the user's, may tell them apart."""
  model = config.model
  tells_apart = config["trainable_parameters_mask"] or model.model_transform or model.model_class
  return not model.scan_layers and not tells_apart


def _on_one_device(config: Config, target: DeviceSet, like: RunSpec | None) -> RunSpec:
  """The model's records, of which each mesh takes its share. They are those of `like`, if that has the same."""
  is_stacked_here = _may_plan_as_scanned(config)
  if is_stacked_here:  # the same layers, in far fewer records
    config = with_settings(config, {"scan_layers": True, "adamw_mask": []}, "for planning")

  ones = dict.fromkeys(config.mesh.mesh_axes, 1)
  if like and (like.config.model, like.config.optimizer) == (config.model, config.optimizer):
    return lay_out(config, target, ones, ones, like)
  spec = lay_out(config, target, ones, ones, abstract_model(config))
  return replace(spec, info=replace(spec.info, is_unrolled=True)) if is_stacked_here else spec


class Search:
  """The search for one model on one set of devices.

  `fixed` are the keys to leave alone, by default those that the user has set. `limit` is the most bytes that a plan
  may be estimated to need. `like` is a spec of the same model, which saves tracing it. Without `prunes`, meshes that
  cannot make the list are worked out too; and with it, those within `nearly` times the best time.
  """

  def __init__(
    self,
    config: Config,
    target: DeviceSet,
    fixed: Collection[str] | None = None,
    limit: float | None = None,
    like: RunSpec | None = None,
    prunes: bool = True,
    nearly: float = 1,
  ) -> None:
    self.base = _on_one_device(config, target, like)
    config = self.base.config
    self.config = config
    self.target = target
    self.calibration = calibration_for(config, target)
    self.limit = limit or room(target)
    self.host_limit = USABLE * chip_for(self.base).host_memory_bytes
    # Where no peak is known, a run tells how much faster the devices are than their stand-in.
    self._peak_flops = chip_for(self.base).peak_flops / (1 if target.chip else self.calibration.factors.compute)
    self.choices = Choices(config, target, search_space.fixed_keys(config) if fixed is None else fixed)
    self.tried: dict[Mesh, list[Candidate]] = {}

    self._first_error = ""
    self._nearly = nearly
    self._configs: dict[tuple[object, ...], Config] = {}  # by their overrides, which all meshes share
    self._best_times: list[float] = []  # of the meshes that fit, in order
    self._meshes_to_list = max(BEAM, config.planning.plan_count + config.planning.verify) if prunes else math.inf

  @property
  def candidates(self) -> list[Candidate]:
    """All that were estimated so far, the best first."""
    return sorted((one for found in self.tried.values() for one in found), key=lambda candidate: candidate.rank)

  def run(self, beam: int = BEAM, is_enough: Callable[[Candidate], bool] = lambda _: False) -> list[Candidate]:
    """Searches until no neighbour improves on the best `beam` meshes or a candidate `is_enough`; gives them all."""
    frontier = self.choices.first_meshes()
    for mesh in frontier:
      self.try_mesh(mesh)

    expanded: set[Mesh] = set()
    while frontier and not any(map(is_enough, self.candidates)):
      before = self._best_times[:beam]
      for mesh in frontier:
        self._try_neighbours(mesh)
      if len(before) == beam and all(new > _LEAST_GAIN * old for new, old in zip(self._best_times, before)):
        break  # on a plateau, such as that of the many ways to share `data` and `fsdp`
      expanded.update(frontier)
      leaders = [candidate.mesh for candidate in best_of_each_mesh(self.candidates)[:beam]]
      frontier = [mesh for mesh in leaders or list(self.tried)[:_MOST_REFUSED_MESHES] if mesh not in expanded]

    found = self.candidates
    if not found:
      raise self._no_layout()
    return found

  def try_mesh(self, mesh: Mesh) -> None:
    """Adds this mesh's candidates to `tried`: none, if it does not suit the model or would be refused."""
    if mesh in self.tried:
      return
    self.tried[mesh] = []
    try:
      if self.choices.suits_model(mesh, self.base):
        self.tried[mesh].extend(self._candidates_on(mesh))
    except UsageError as error:
      self._first_error = self._first_error or str(error)

    if times := [candidate.step_seconds for candidate in self.tried[mesh] if candidate.fits]:
      bisect.insort(self._best_times, min(times))

  def _try_neighbours(self, mesh: Mesh) -> None:
    """Moves ever more from one axis to another, until that only makes a mesh slower that cannot make the list."""
    runs_auto_sharder = self.base.leaves_dimensions_open
    for line in self.choices.neighbours(mesh):
      before = self._least_seconds(mesh)
      for neighbour in line:
        if runs_auto_sharder and sum(map(bool, self.tried.values())) >= _MOST_FILLED_MESHES:
          return
        self.try_mesh(neighbour)
        if not self.tried[neighbour]:
          continue
        seconds = self._least_seconds(neighbour)
        if seconds > before and self._is_hopeless(seconds):
          break
        before = seconds

  def _least_seconds(self, mesh: Mesh) -> float:
    """Of its plans, whether or not they fit."""
    return min((candidate.step_seconds for candidate in self.tried[mesh]), default=math.inf)

  def _no_layout(self) -> UsageError:
    rings = ["custom_mesh"] if self.config.mesh.custom_mesh else []
    fixed = abbreviate(map(self.config.cite, (*rings, *self.choices.fixed)), 8)
    problem = (
      f"No layout of this model on {self.target.name} can share out {self.choices.global_batch:,} rows"
      f"{f' with {fixed}' if fixed else ''}. Leave more keys to the planner, or raise per_device_batch_size."
    )
    return UsageError(f"{problem}\n{self._first_error}" if self._first_error else problem)

  def _candidates_on(self, mesh: Mesh) -> Iterator[Candidate]:
    """For each remat policy, the fewest accumulation steps that fit. The optimizer state moves only if it must."""
    ones = dict.fromkeys(self.config.mesh.mesh_axes, 1)
    spec = lay_out(self.config, self.target, ones | dict(mesh[0]), ones | dict(mesh[1]), self.base)
    refuse_unusable_axes(spec)
    if not search_space.is_accepted(spec):
      return

    workload = DeviceWorkload(spec)
    policies = self.choices.policies(spec)
    for batches in self.choices.batches(spec, workload):
      fastest = self._first_that_fits(spec, workload, batches[:1], policies[0])  # were memory no limit
      if fastest:
        at_best = self._candidate(mesh, workload, fastest)
        if self._is_hopeless(at_best.step_seconds):
          yield at_best
          continue

      # XLA's GPU compiler fails to offload from a stage that runs several layers at once.
      pipeline = fastest.spec.pipeline if fastest else None
      usable = self.choices.policies(spec, may_offload=False) if pipeline and pipeline.per_stage > 1 else policies
      for placement in self.choices.optimizer_placements(spec):
        trials = self._trials(spec, workload, batches, [policy | placement for policy in usable])
        yield from (self._candidate(mesh, workload, trial) for trial in trials)
        fitting = [trial for trial in trials if self._fits(trial.memory)]
        if fastest and any(trial.accumulation_steps == fastest.accumulation_steps for trial in fitting):
          break

  def _trials(
    self, spec: RunSpec, workload: DeviceWorkload, batches: list[Overrides], policies: list[Overrides]
  ) -> list[Trial]:
    """One for each policy. The last keeps least on the device, so if it is too big, the others are not tried."""
    leanest = self._first_that_fits(spec, workload, batches, policies[-1])
    if not leanest:
      return []
    if leanest.memory.peak > self.limit:
      return [leanest]
    others = [self._first_that_fits(spec, workload, batches, policy) for policy in policies[:-1]]
    return [*filter(None, others), leanest]

  def _first_that_fits(
    self, spec: RunSpec, workload: DeviceWorkload, batches: Sequence[Overrides], policy: Overrides
  ) -> Trial | None:
    """The policy with the first of the batches that fits, or else with the leanest."""
    trials = []
    for batch in batches:
      try:
        trial = self._trial(spec, workload, batch | policy)
      except UsageError:  # the pipeline cannot take this batch
        continue
      if self._fits(trial.memory):
        return trial
      trials.append(trial)
      if trial.memory.state > self.limit:  # no smaller batch can help
        break
    return min(trials, key=lambda trial: trial.memory.peak, default=None)

  def _trial(self, spec: RunSpec, workload: DeviceWorkload, overrides: Overrides) -> Trial:
    key = tuple(overrides.items())
    if key not in self._configs:
      self._configs[key] = with_settings(self.config, overrides, "tried by the planner")
    varied = replace(spec, config=self._configs[key])
    return Trial(varied, overrides, self.calibration.factors.footprint(footprint(varied, workload)))

  def _candidate(self, mesh: Mesh, workload: DeviceWorkload, trial: Trial) -> Candidate:
    time = self.calibration.factors.timing(timing(trial.spec, workload, trial.memory))
    platform = self.target.platform
    sequences = self.choices.global_batch * self.base.sequences_per_row
    tokens_per_device = sequences * self.config.data.max_target_length / self.target.devices
    flops = self.base.flops_per_token * tokens_per_device
    return Candidate(
      mesh=mesh,
      overrides=self.choices.mesh_overrides(mesh) | trial.overrides,
      peak_bytes=round(trial.memory.peak),
      host_bytes=round(trial.memory.on_host),
      fits=self._fits(trial.memory),
      step_seconds=time.seconds,
      mfu=flops / time.seconds / self._peak_flops,
      bound=time.bound,
      collective_bytes=time.collective_bytes,
      time_parts=time.parts,
      step_seconds_range=accuracy.STEP_TIME[platform].around(time.seconds),
      peak_bytes_range=accuracy.peak_spread(platform, self.config.has_users_code).around(trial.memory.peak),
    )

  def _fits(self, memory: Footprint) -> bool:
    return memory.peak <= self.limit and memory.on_host <= self.host_limit

  def _is_hopeless(self, seconds: float) -> bool:
    """Whether enough meshes are faster to fill the list, and it is not nearly as fast as the best."""
    times = self._best_times
    if len(times) < self._meshes_to_list:
      return False
    return seconds > max(times[int(self._meshes_to_list) - 1], self._nearly * times[0])
