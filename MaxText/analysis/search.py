"""Finds the fastest plans that fit, by improving on the best few meshes until none of their neighbours is better."""

import bisect
import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from MaxText.analysis import search_space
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
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import RunSpec, abstract_model, lay_out, refuse_unusable_axes

BEAM = 4
NEARLY = 1.25  # times the best time: plans within it are all worked out
USABLE = 0.92  # of a chip's memory: the runtime reserves some, the program takes some, and the estimate may be low
_MOST_FILLED_MESHES = 40  # each takes a run of the auto-sharder


@dataclass(frozen=True, eq=False)
class Candidate:
  mesh: Mesh
  overrides: Overrides
  peak_bytes: int
  fits: bool
  step_seconds: float
  mfu: float
  bound: str
  collective_bytes: int

  @property
  def rank(self) -> tuple[bool, float, int, int]:
    """Times that agree to three digits are a tie, which the simpler mesh wins, and then the smaller peak."""
    figure = float(f"{self.step_seconds:.3g}") if self.fits else self.peak_bytes
    return not self.fits, figure, len(self.mesh[0]) + len(self.mesh[1]), self.peak_bytes


class Trial(NamedTuple):
  spec: RunSpec
  overrides: Overrides
  memory: Footprint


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


class Search:
  """`fixed` are the keys to leave alone, and `limit` the most bytes that a plan may be estimated to need."""

  def __init__(
    self,
    config: Config,
    target: DeviceSet,
    fixed: Collection[str] | None = None,
    limit: float | None = None,
    like: RunSpec | None = None,
    prunes: bool = True,
  ) -> None:
    if not config.model.scan_layers:  # the same layers, in far fewer records
      config, like = with_settings(config, {"scan_layers": True, "adamw_mask": []}, "for planning"), None
    self.config, self.target, self.limit = config, target, limit or room(target)
    self.choices = Choices(config, target, search_space.fixed_keys(config) if fixed is None else fixed)
    ones = dict.fromkeys(config.mesh.mesh_axes, 1)
    self.base = lay_out(config, target, ones, ones, like.model if like else abstract_model(config))
    self.tried: dict[Mesh, list[Candidate]] = {}
    self._refusal, self._configs = "", dict[tuple[object, ...], Config]()
    self._best_times: list[float] = []  # of the meshes that fit, in order
    self._wanted = max(BEAM, config.planning.plan_count + config.planning.verify) if prunes else math.inf

  def _laid_out(self, mesh: Mesh) -> RunSpec:
    ici, dcn = (dict.fromkeys(self.config.mesh.mesh_axes, 1) | dict(sizes) for sizes in mesh)
    return lay_out(self.config, self.target, ici, dcn, self.base)

  def _fits(self, memory: Footprint) -> bool:
    return memory.peak <= self.limit and memory.on_host <= USABLE * chip_for(self.base).host_memory_bytes

  def estimate(self, mesh: Mesh, share: DeviceWorkload, trial: Trial) -> Candidate:
    spec, overrides, memory = trial
    seconds, bound, moved = timing(spec, share, memory)
    mfu = self._flops / seconds / chip_for(spec).peak_flops
    overrides = self.choices.mesh_overrides(mesh) | overrides
    return Candidate(mesh, overrides, round(memory.peak), self._fits(memory), seconds, mfu, bound, moved)

  @property
  def _flops(self) -> float:
    tokens = self.choices.global_batch * self.config.data.max_target_length / self.target.devices
    return self.base.flops_per_token * tokens

  def _varied(self, spec: RunSpec, share: DeviceWorkload, overrides: Overrides) -> Trial:
    if (key := tuple(overrides.items())) not in self._configs:
      self._configs[key] = search_space.changed(self.config, overrides)
    return Trial(varied := replace(spec, config=self._configs[key]), overrides, footprint(varied, share))

  def _fewest_passes(
    self, spec: RunSpec, share: DeviceWorkload, batches: Sequence[Overrides], keys: Overrides
  ) -> Trial | None:
    """That fit, or else the leanest."""
    trials = []
    for batch in batches:
      with contextlib.suppress(UsageError):  # by the pipeline
        trials.append(trial := self._varied(spec, share, batch | keys))
        if self._fits(trial.memory):
          return trial
        if trial.memory.state > self.limit:
          break
    return min(trials, key=lambda trial: trial.memory.peak, default=None)

  def _by_policy(
    self, spec: RunSpec, share: DeviceWorkload, batches: list[Overrides], ways: list[Overrides]
  ) -> Iterator[Trial]:
    """`ways` end with the one that keeps least on the device. If that is too big for it, all are."""
    leanest = self._fewest_passes(spec, share, batches, ways[-1])
    others = ways[:-1] if leanest and leanest.memory.peak <= self.limit else []
    yield from filter(None, [*(self._fewest_passes(spec, share, batches, keys) for keys in others), leanest])

  def _is_hopeless(self, seconds: float) -> bool:
    """For the list, whose meshes so far are all faster."""
    times = self._best_times
    return len(times) >= self._wanted and seconds > max(times[int(self._wanted) - 1], NEARLY * times[0])

  def _on_mesh(self, mesh: Mesh) -> Iterator[Candidate]:
    """For each policy, the fewest passes that fit. The optimizer's state moves only if it must."""
    spec = self._laid_out(mesh)
    refuse_unusable_axes(spec)
    if not search_space.is_accepted(spec):
      return
    share, policies = DeviceWorkload(spec), self.choices.policies()
    for batches in self.choices.batches(spec):
      fastest = self._fewest_passes(spec, share, batches[:1], policies[0])
      if fastest and self._is_hopeless((bound := self.estimate(mesh, share, fastest)).step_seconds):
        yield bound
        continue
      fewest = fastest and fastest.spec.config.run.gradient_accumulation_steps
      for state in self.choices.states(spec):
        trials = list(self._by_policy(spec, share, batches, [policy | state for policy in policies]))
        yield from (self.estimate(mesh, share, trial) for trial in trials)
        if any(
          self._fits(memory) and one.config.run.gradient_accumulation_steps == fewest for one, _, memory in trials
        ):
          break

  def try_mesh(self, mesh: Mesh) -> None:
    if mesh in self.tried:
      return
    self.tried[mesh] = []
    try:
      self.tried[mesh] += self._on_mesh(mesh) if self.choices.suits_model(mesh, self.base) else ()
    except UsageError as refusal:
      self._refusal = self._refusal or f"\n{refusal}"
    if times := [candidate.step_seconds for candidate in self.tried[mesh] if candidate.fits]:
      bisect.insort(self._best_times, min(times))

  @property
  def candidates(self) -> list[Candidate]:
    return sorted((one for found in self.tried.values() for one in found), key=lambda candidate: candidate.rank)

  def run(self, beam: int = BEAM, is_enough: Callable[[Candidate], bool] = lambda _: False) -> list[Candidate]:
    """All that were estimated, the best first."""
    is_filled = self.base.leaves_dimensions_open
    frontier, expanded = self.choices.first_meshes(), set[Mesh]()
    for mesh in frontier:
      self.try_mesh(mesh)
    while frontier and not any(map(is_enough, self.candidates)):
      for mesh in (new for old in frontier for new in self.choices.neighbours(old)):
        if not is_filled or sum(map(bool, self.tried.values())) < _MOST_FILLED_MESHES:
          self.try_mesh(mesh)
      expanded.update(frontier)
      # While no mesh is acceptable, go further from those that are not.
      leaders = [one.mesh for one in best_of_each_mesh(self.candidates)[:beam]] or list(self.tried)[:300]
      frontier = [mesh for mesh in leaders if mesh not in expanded]
    if not (found := self.candidates):
      rings = ["custom_mesh"] if self.config.mesh.custom_mesh else []
      fixed = abbreviate(map(self.config.cite, (*rings, *self.choices.fixed)), 8)
      raise UsageError(
        f"No layout of this model on {self.target.name} can share out {self.choices.global_batch:,} rows"
        f"{f' with {fixed}' if fixed else ''}. Leave more keys to the planner, or raise per_device_batch_size."
        f"{self._refusal}"
      )
    return found
