"""Gives each mesh axis, in turn, to the set of classes that gains most and has no conflict within it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from MaxText.auto_shard import costs
from MaxText.auto_shard.graph import Operation, Tensor
from MaxText.auto_shard.program import Program
from MaxText.sharding.rules import Axes, dividing_axes, without
from MaxText.system.phrases import human_bytes

Role = Literal["batch", "expert", "model"]

# The strengths of the demands that outrank any price.
_BATCH = 1
_EXPERTS = 4
_PIN = 16


@dataclass(frozen=True)
class Verdict:
  """Why a class got an axis or did not; for a conflict, the class that won and where the two meet."""

  reason: str
  winner: int | None = None
  operation: Operation | None = None


@dataclass
class Solution:
  axes: dict[int, Axes] = field(default_factory=lambda: defaultdict(tuple))  # by class
  verdicts: dict[tuple[int, str], Verdict] = field(default_factory=dict)  # by class and axis
  traffic: dict[str, float] = field(default_factory=dict)  # bytes, by axis

  def spec(self, tensor: Tensor, sizes: Mapping[str, int], last_first: bool = False) -> list[Axes]:
    """The tensor's axes. Pins stand, and each open dimension takes those of its class that are not used yet."""
    pins = tensor.pins_or_open
    spec = []
    for pin, size in zip(pins, tensor.shape):
      axes = pin or ()
      # A constraint within the function may split unevenly; a spec for its result may not.
      spec.append(dividing_axes(axes, size, sizes) if size % _ways(axes, sizes) else axes)

    for index in sorted(range(len(spec)), reverse=last_first):
      if pins[index] is None:
        unused = without(self.axes[tensor.dims[index]], sum(spec, ()))
        spec[index] = dividing_axes(unused, tensor.shape[index], sizes)
    return spec


class _Demand(NamedTuple):
  """A claim on an axis, or against it, that outranks any price."""

  strength: int = 0
  reason: str = ""


class _Meeting(NamedTuple):
  """Classes of which only one can have an axis, since they share an operation or an array."""

  classes: list[int]
  operation: Operation | None


def _ways(axes: Axes, sizes: Mapping[str, int]) -> int:
  return math.prod(sizes[axis] for axis in axes)


def _classes_of(tensors: Iterable[Tensor]) -> set[int]:
  return {dim for tensor in tensors for dim in tensor.dims}


def _best_set(gains: Mapping[int, float], meetings: Iterable[_Meeting]) -> set[int]:
  """The classes of greatest total gain, with at most one from each meeting: an integer program."""
  rivals = {tuple(sorted(gains.keys() & meeting.classes)) for meeting in meetings}
  groups = sorted(group for group in rivals if len(group) > 1)
  contested = sorted({dim for group in groups for dim in group})
  if not contested:
    return set(gains)
  from scipy import optimize, sparse  # slow to load

  # A row for each group, and a column for each class.
  column_of = {dim: column for column, dim in enumerate(contested)}
  rows = np.array([row for row, group in enumerate(groups) for _ in group], np.int32)
  columns = np.array([column_of[dim] for group in groups for dim in group], np.int32)
  members = sparse.csr_array((np.ones(len(rows)), (rows, columns)))

  # Whole numbers leave rounding no say, and the last term sends a tie to the class that comes first.
  values = np.array([gains[dim] for dim in contested])
  values = np.round(values / values.max() * 1e7) + np.linspace(0.5, 0.1, len(values))

  result = optimize.milp(
    -values,
    constraints=optimize.LinearConstraint(members, ub=1),
    integrality=1,
    bounds=(0, 1),
    options={"mip_rel_gap": 0},
  )
  return gains.keys() - {dim for dim, taken in zip(contested, result.x) if taken < 0.5}


def _batch_classes(program: Program) -> set[int]:
  """Dimension 0 of the inputs. Optimizer state and raw random keys are inputs too, but have no batch."""
  unbatched = _classes_of(program.params)
  for operation in program.operations:
    if operation.equation.primitive.name == "random_wrap":
      unbatched.add(operation.operands[0].dims[-1])
  return {tensor.dims[0] for tensor in program.inputs if tensor.dims} - unbatched


def _pin_demands(program: Program, axis: str, role: Role) -> dict[int, _Demand]:
  """What the function's own constraints ask. Those for and against an axis cancel, however many there are."""
  votes: dict[int, set[int]] = defaultdict(set)
  last_voter: dict[int, Operation] = {}
  for tensor, pins, operation in program.pinned:
    if axis not in operation.equation.params.get("manual_axes", [axis]):
      continue
    for dim, pin in zip(tensor.dims, pins):
      if pin is None:
        continue
      # A pin that leaves out the batch's axis asks for a gather there, not for every device to do all the work.
      # On a weight, that axis means storage.
      counts = not tensor.is_constant if role == "model" else tensor.from_inputs and axis in pin
      if counts:
        votes[dim].add(_PIN if axis in pin else -_PIN)
        last_voter[dim] = operation
  return {dim: _Demand(sum(votes[dim]), f"it is pinned by {last_voter[dim]}") for dim in votes}


def _demands(program: Program, axis: str, role: Role) -> dict[int, _Demand]:
  """By class. The strongest are the function's own constraints, then experts, then the batch."""
  demands: dict[int, _Demand] = {}
  if role != "model":
    demands |= dict.fromkeys(_batch_classes(program), _Demand(_BATCH, "it is the batch"))
  if role == "expert":
    for operation in program.operations:
      demands |= dict.fromkeys(operation.experts, _Demand(_EXPERTS, "it counts the experts"))

  for dim, pinned in _pin_demands(program, axis, role).items():
    demands[dim] = _Demand(demands.get(dim, _Demand()).strength + pinned.strength, pinned.reason)
  return demands


def _prices(program: Program, ways: Mapping[int, int], axis: str, size: int, role: Role) -> costs.Prices:
  """The prices of the axis, which favour the classes that have it already in a weight's pins."""
  prices = costs.price(program, ways, size, routes_tokens=role == "expert")
  for weight in program.params:
    for dim, pin in zip(weight.dims, weight.pins_or_open):
      if pin and axis in pin:  # any other choice reshards the weight and its gradient
        prices.saving[dim] += 3 * costs.bytes_on_device(weight, ways)
  return prices


def _reason_by_price(dim: int, gain: float, demand: _Demand, prices: costs.Prices) -> str:
  if demand.strength:
    return demand.reason
  traffic = human_bytes(prices.traffic[dim])
  if gain > 0:
    return f"the work and memory saved outweigh {traffic} of traffic"
  dearest = f", most of it for {prices.dearest[dim][1]}" if dim in prices.dearest else ""
  return f"it would save too little for {traffic} of traffic{dearest}"


def _gains(
  program: Program, solution: Solution, axis: str, role: Role, sizes: Mapping[str, int], small: set[Tensor]
) -> dict[int, float]:
  """What each class would gain from the axis, for those that would. Notes a verdict on every class considered."""
  size = sizes[axis]
  ways = {dim: _ways(axes, sizes) for dim, axes in solution.axes.items()}
  prices = _prices(program, ways, axis, size, role)
  demands = _demands(program, axis, role)
  above_any_price = 1 + sum(prices.saving.values()) + sum(prices.traffic.values())
  of_weights = _classes_of(program.params)
  of_large_weights = _classes_of(weight for weight in program.params if weight not in small)

  gains = {}
  for dim in sorted(prices.saving.keys() | demands.keys()):
    demand = demands.get(dim, _Demand())
    # An axis of the batch splits no weight's work, and a model axis splits nothing else's.
    suits_role = dim in of_large_weights if role == "model" else dim not in of_weights
    if dim in program.looped:
      reason = f"{program.looped[dim]} steps through it"
    elif not suits_role and demand.strength <= 0:
      continue
    elif program.divisors[dim] % (ways.get(dim, 1) * size):
      reason = f"{size} does not divide it, or a dimension tied to it"
    else:
      gain = prices.saving[dim] - prices.traffic[dim] + demand.strength * above_any_price
      reason = _reason_by_price(dim, gain, demand, prices)
      if gain > 0:
        gains[dim] = gain
    solution.verdicts[dim, axis] = Verdict(reason)
  return gains


def _meetings(program: Program) -> list[_Meeting]:
  """All of them, with the matmuls first, which explain a conflict best."""
  meetings = [_Meeting(operation.split, operation) for operation in program.operations]
  meetings += [_Meeting(tensor.dims, operation) for operation in program.operations for tensor in operation.results]
  meetings += [_Meeting(tensor.dims, None) for tensor in program.params + program.inputs]
  return sorted(meetings, key=lambda meeting: not (meeting.operation and meeting.operation.flops))


def _give_axis(solution: Solution, axis: str, gains: Mapping[int, float], meetings: Sequence[_Meeting]) -> None:
  """Gives the axis to the best set of classes, and notes for each loser where it met a winner."""
  chosen = _best_set(gains, meetings)
  for dim in chosen:
    solution.axes[dim] += (axis,)

  for classes, operation in reversed(meetings):  # so that the first in which they meet is the one named
    winner = next((dim for dim in classes if dim in chosen), None)
    if winner is not None:
      for dim in (gains.keys() & classes) - chosen:
        solution.verdicts[dim, axis] = Verdict("conflict", winner, operation)


def solve(program: Program, roles: Mapping[str, Role], sizes: Mapping[str, int], small: set[Tensor]) -> Solution:
  """Gives out the batch's axes, then the experts', then the model's. The `small` weights ask for none."""
  order = [axis for role in ("batch", "expert", "model") for axis in roles if roles[axis] == role and sizes[axis] > 1]
  # With the batch over (data, fsdp) in that order, XLA miscompiles some concatenations of FSDP weights' results.
  order.sort(key=lambda axis: (axis, roles[axis]) != ("fsdp", "batch"))

  solution = Solution()
  meetings = _meetings(program)
  for axis in order:
    gains = _gains(program, solution, axis, roles[axis], sizes, small)
    _give_axis(solution, axis, gains, meetings)

  # Each axis was priced before the later ones made the tensors smaller.
  for axis in order:
    ways = {dim: _ways(without(axes, (axis,)), sizes) for dim, axes in solution.axes.items()}
    traffic = costs.price(program, ways, sizes[axis], routes_tokens=roles[axis] == "expert").traffic
    solution.traffic[axis] = sum(traffic[dim] for dim in sorted(solution.axes) if axis in solution.axes[dim])
  return solution
