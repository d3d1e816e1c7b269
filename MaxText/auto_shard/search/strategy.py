"""The order of the search: first the arguments' specs, and then, given those, every value within the function."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from MaxText.auto_shard.machine import Machine, Role
from MaxText.auto_shard.search.costs import Costs, Prices, prices_for
from MaxText.auto_shard.search.draft import Draft
from MaxText.auto_shard.search.memory import Lifetimes, Peak
from MaxText.auto_shard.search.nesting import Nesting
from MaxText.auto_shard.search.rules import Rules
from MaxText.auto_shard.search.solution import Solution
from MaxText.auto_shard.search.solver import solve, turns_of
from MaxText.auto_shard.search.storage import Storage
from MaxText.auto_shard.trace.function import Function
from MaxText.auto_shard.trace.graph import Kind, Pins, Tensor
from MaxText.sharding.rules import Axes, dividing_axes
from MaxText.system.errors import UsageError
from MaxText.system.phrases import human_bytes

_FOR_PEAK = "peak_memory_budget needs it"
_MOST_EXTRA_MEMORY = 1.2  # that replicating the weights over a model axis may cost
_NEGLIGIBLE = 1.02  # times the memory. A plan that needs more must gain clearly,
_CLEAR_GAIN = 0.9  # in traffic times memory, since the estimate of memory is rough
_RENTS = (4, 32, 1024)  # times the usual one, tried in turn for a budget


@dataclass(frozen=True)
class Options:
  stored_over: Sequence[str] = ()  # axes that also split the weights to store them
  min_shard_size: int = 0
  memory_budget: float | None = None
  peak_memory_budget: float | None = None
  for_specs_alone: bool = False  # whether the specs may be used without the constraints
  for_trainer: bool = False  # whose layers constrain their values, and whose axes keep strictly to their roles
  pins: Mapping[Tensor, Pins] = field(default_factory=dict)  # in place of the function's annotations


@dataclass(frozen=True, eq=False)
class Outcome:
  draft: Draft
  solution: Solution
  peak: Peak


def _constraints_on_weights(function: Function, small: set[Tensor], sizes: Mapping[str, int]) -> dict[Tensor, Pins]:
  """The first constraint or shard_map spec that the function itself puts on each weight."""
  found = {}
  for weight in function.weights:
    pins = next((use.operation.pins for use in weight.uses if use.operation.kind is Kind.PIN), None)
    if pins and weight not in small:
      found[weight] = tuple(dividing_axes(pin or (), size, sizes) or None for pin, size in zip(pins, weight.shape))
  return found


def _is_better(one: Outcome, other: Outcome) -> bool:
  """In traffic times memory, for no more work and not much more memory."""
  memory = one.peak.bytes / other.peak.bytes
  margin = 1 if memory < _NEGLIGIBLE else _CLEAR_GAIN
  gains = memory * one.solution.link_seconds <= margin * other.solution.link_seconds
  return gains and memory <= _MOST_EXTRA_MEMORY and one.solution.flops <= 1.01 * other.solution.flops


class Strategy:
  """Plans one function. What does not depend on the options is worked out once."""

  def __init__(self, function: Function, machine: Machine) -> None:
    self.function = function
    self.machine = machine
    self.lifetimes = Lifetimes(function, function.in_place)
    self._turns = turns_of(function.regions)
    self._pressure = [self.lifetimes.turn] if function.program.has_backward else []

  def _solve(self, rules: Rules, prices: Prices, pressure: Sequence[int], start: Solution | None = None) -> Solution:
    nesting = Nesting(rules)
    costs = Costs(rules, nesting, prices, self.lifetimes, pressure)
    splits = solve(self.function.regions, costs, self._turns, start.splits if start else None)
    return Solution(self.function, rules.machine, nesting, splits)

  def draft(self, options: Options, machine: Machine | None = None, for_peak: Sequence[str] = ()) -> Draft:
    """Each axis keeps to its role here, so that XLA makes a sound program of these specs even without constraints."""
    function = self.function
    machine = machine or self.machine
    small = {weight for weight in function.weights if math.prod(weight.shape) < options.min_shard_size}
    pins = {**_constraints_on_weights(function, small, machine.sizes), **function.pins, **options.pins}
    rules = Rules(function, machine, pins, small, options.stored_over)
    if options.for_trainer:  # whose layers gather the residual stream for their matmuls, and send no tokens over fsdp
      rules = replace(rules, stored_over=(), unworked=function.meanings.widths)
    solution = self._solve(rules, prices_for(function, machine, favours_splitting=True), self._pressure)

    specs = {}
    for tensor in function.program.arguments + function.program.outputs:
      if tensor not in function.leaders:
        given = pins.get(tensor, (None,) * len(tensor.shape))
        specs[tensor] = [chosen if pin is None else pin for chosen, pin in zip(solution.spec(tensor), given)]

    storage = Storage(function, specs, pins, small, machine.sizes, options.for_trainer)
    for axis in options.stored_over:
      is_first = axis == options.stored_over[0]
      storage.spread(axis, options.for_trainer and is_first, beside_others=machine.roles[axis] != "model")
    # Optimizer state is a large part of a training step's memory, and only a data axis is meant to copy it.
    for axis in machine.having("expert", "sequence", "model") if function.program.has_backward else ():
      storage.spread(axis, vectors_too=False, beside_others=True)
    for axis in for_peak:
      storage.spread(axis, vectors_too=False, beside_others=True, why=_FOR_PEAK)
    if options.memory_budget is not None:
      storage.meet(options.memory_budget, machine.axes)
    return Draft(rules, solution, specs, storage.added, storage.bytes_per_device())

  def refine(self, draft: Draft, options: Options, dearer: float = 1) -> Outcome:
    """Lays out every value, given the specs of the arguments. A training step's may then be revised."""
    outcome = self._refined(draft, draft.solution, options, dearer)
    program = self.function.program
    is_scanned = any(dim in program.looped for weight in self.function.weights for dim in weight.dims)
    # Without constraints, XLA does tensor parallelism well within a scan, and FSDP badly.
    if not program.has_backward or (is_scanned and options.for_specs_alone):
      return outcome

    revised = outcome.draft
    for axis in draft.rules.machine.having("model"):
      revised = revised.with_axis_as_fsdp(axis, outcome.solution, outcome.peak.bytes)
    return outcome if revised is outcome.draft else self._refined(revised, outcome.solution, options, dearer)

  def _refined(self, draft: Draft, solution: Solution, options: Options, dearer: float) -> Outcome:
    """Memory is rented at the price at which a hundredth of the peak is worth a hundredth of the traffic.

    Both are known only from a solution, so the search is repeated while that price or the place of the peak changes.
    """
    pins = {tensor: tuple(spec) for tensor, spec in draft.specs.items()}
    prices = prices_for(self.function, draft.rules.machine, favours_splitting=False)
    movable = self._movable(draft, moves_storage=not (options.for_specs_alone or prices.is_toy))
    rules = replace(draft.rules, drafted=pins, model_splits_tokens=not options.for_trainer, movable=movable)
    pressure = list(self._pressure)

    peak = self.lifetimes.peak(solution)
    for attempt in range(3):
      # At most as on the fastest link, or a slow one would make memory dear, and so justify its own traffic.
      seconds = min(solution.link_seconds, prices.link * sum(solution.traffic().values()))
      rent = dearer * max(seconds / max(peak.bytes, 1), prices.link / 100)
      if attempt and 2 / 3 < rent / prices.rent < 3 / 2 and peak.position in pressure:
        break
      prices = replace(prices, rent=rent)
      pressure.append(peak.position)
      solution = self._solve(rules, prices, pressure, solution)
      peak = self.lifetimes.peak(solution)
    return Outcome(draft.as_in(solution, (weight for weight, _ in movable)), solution, peak)

  def _movable(self, draft: Draft, moves_storage: bool) -> dict[tuple[Tensor, str], tuple[int, ...]]:
    """Once a model axis may split the tokens, it may serve tables and experts better on another dimension.

    With `moves_storage`, so may the axes that store a table, which the draft keeps off its columns.
    """
    function = self.function
    program = function.program
    meanings = function.meanings
    closed = program.looped.keys() | program.fragile.keys()
    found = {}
    for weight in function.weights if program.has_backward else ():
      is_table = not meanings.indexed.isdisjoint(weight.dims)
      if weight in draft.specs and weight not in draft.rules.pins and (is_table or meanings.experts & {*weight.dims}):
        axes = self.machine.axes if is_table and moves_storage else draft.rules.machine.having("model")
        dims = tuple(index for index, dim in enumerate(weight.dims) if dim not in closed)
        found.update({(weight, axis): dims for axis in axes})
    return found

  def _as_data_parallel(self, options: Options, usual: Outcome) -> Outcome | None:
    """The plan in which the model axes only split the batch, if the weights are too few to be worth splitting."""
    machine = self.machine
    model_axes = machine.having("model")
    if not (model_axes and self.function.program.has_backward) or options.for_trainer:
      return None
    pinned = {axis for pins in (self.function.pins | dict(options.pins)).values() for pin in pins for axis in pin or ()}
    if not pinned.isdisjoint(model_axes):
      return None

    def held(weight: Tensor, axes: Axes) -> float:
      return weight.bytes / math.prod(machine.sizes[axis] for axis in axes)

    extra = 0.0
    for weight in self.function.weights:
      axes = sum(usual.draft.spec(weight), ())
      extra += held(weight, tuple(axis for axis in axes if axis not in model_axes)) - held(weight, axes)
    if extra > (_MOST_EXTRA_MEMORY - 1) * usual.peak.bytes:
      return None

    roles: dict[str, Role] = {axis: "batch" if axis in model_axes else role for axis, role in machine.roles.items()}
    as_batch = replace(machine, roles=roles)
    replicated = self.refine(self.draft(options, as_batch), options)
    if not _is_better(replicated, usual):
      return None
    if replicated.peak.bytes < _NEGLIGIBLE * usual.peak.bytes:
      return replicated

    # The gain may come from splitting the batch alone, and be had with the weights stored in parts too.
    storing = replace(options, stored_over=[*options.stored_over, *model_axes])
    stored = self.refine(self.draft(storing, as_batch), storing)
    return replicated if _is_better(replicated, stored) or not _is_better(stored, usual) else stored

  def best(self, options: Options, measure: Callable[[Outcome], int] | None = None) -> Outcome:
    """`measure` gives a plan's real peak, for `peak_memory_budget`. Without it the estimate counts."""
    draft = self.draft(options)
    if options.for_trainer and options.for_specs_alone:  # its step is traced and planned later
      return Outcome(draft, draft.solution, self.lifetimes.peak(draft.solution))
    usual = self.refine(draft, options)
    chosen = self._as_data_parallel(options, usual) or usual
    budget = options.peak_memory_budget
    if budget is None:
      return chosen

    measure = functools.cache(measure or (lambda outcome: outcome.peak.bytes))
    over_estimate = 1.0  # of the last plan that was measured
    tried = []
    for outcome in itertools.chain([chosen], self._ever_smaller(options, usual)):
      tried.append(outcome)
      if outcome is chosen or outcome.peak.bytes * over_estimate <= budget:
        if measure(outcome) <= budget:
          return outcome
        over_estimate = measure(outcome) / outcome.peak.bytes

    smallest = min(tried, key=lambda outcome: outcome.peak.bytes)
    least = measure(smallest)
    if least <= budget:
      return smallest
    raise UsageError(
      f"peak_memory_budget={budget} cannot be met: the least that was found is {least} bytes ({human_bytes(least)}) on "
      f"each device, {human_bytes(least - budget)} too much. Raise it, use more devices or a smaller batch, or "
      "recompute activations with jax.checkpoint."
    )

  def _ever_smaller(self, options: Options, usual: Outcome) -> Iterator[Outcome]:
    """Stores the weights over one more axis after another, and then makes memory dearer."""
    yield usual
    axes = [axis for axis in self.machine.axes if axis not in options.stored_over]
    draft = usual.draft
    for count in range(1, len(axes) + 1):
      further = self.draft(options, for_peak=axes[:count])
      if further.specs != draft.specs:
        draft = further
        yield self.refine(draft, options)
    for dearer in _RENTS:
      yield self.refine(draft, options, dearer)
