"""Gives each mesh axis, in turn, to the set of classes that gains most and has no conflict within it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from MaxText.auto_shard import costs
from MaxText.auto_shard.program import Operation, Program, Tensor
from MaxText.sharding.rules import Axes, dividing_axes, without
from MaxText.system.phrases import human_bytes

Role = Literal["batch", "expert", "model"]


@dataclass(frozen=True)
class Verdict:
  """Why a class got an axis or did not; for a conflict, the class that won and where the two meet."""

  reason: str
  winner: int | None = None
  operation: Operation | None = None


@dataclass
class Solution:
  axes: dict[int, Axes] = field(default_factory=lambda: defaultdict(tuple))
  verdicts: dict[tuple[int, str], Verdict] = field(default_factory=dict)
  traffic: dict[str, float] = field(default_factory=dict)

  def spec(self, tensor: Tensor, sizes: Mapping[str, int], last_first: bool = False) -> list[Axes]:
    """Pins stand. Each open dimension takes those axes of its class that the tensor does not use yet."""
    pins = tensor.pins or (None,) * len(tensor.shape)
    # A constraint within the function may split unevenly; a spec for its result may not.
    spec = [
      dividing_axes(axes, size, sizes) if size % math.prod(sizes[axis] for axis in axes) else axes
      for axes, size in zip((pin or () for pin in pins), tensor.shape)
    ]
    for dim in sorted(range(len(spec)), reverse=last_first):
      if pins[dim] is None:
        spec[dim] = dividing_axes(without(self.axes[tensor.dims[dim]], sum(spec, ())), tensor.shape[dim], sizes)
    return spec


def _best_set(gains: Mapping[int, float], rivals: Iterable[Sequence[int]]) -> set[int]:
  """The classes of greatest total gain, with at most one from each group of rivals."""
  groups = sorted({tuple(sorted(within)) for group in rivals if len(within := gains.keys() & group) > 1})
  contested = sorted({dim for group in groups for dim in group})
  if not contested:
    return set(gains)
  from scipy import optimize, sparse  # slow to load

  column = {dim: index for index, dim in enumerate(contested)}
  rows, columns = zip(*((row, column[dim]) for row, group in enumerate(groups) for dim in group))
  matrix = sparse.csr_array((np.ones(len(rows)), (np.array(rows, np.int32), np.array(columns, np.int32))))
  values = np.array([gains[dim] for dim in contested])
  # Whole numbers leave rounding no say, and the last term sends a tie to the class that comes first.
  values = np.round(values / values.max() * 1e7) + np.linspace(0.5, 0.1, len(values))
  result = optimize.milp(
    -values,
    constraints=optimize.LinearConstraint(matrix, ub=1),
    integrality=1,
    bounds=(0, 1),
    options={"mip_rel_gap": 0},
  )
  return gains.keys() - {dim for dim, taken in zip(contested, result.x) if taken < 0.5}


def _demands(program: Program, axis: str, role: Role) -> tuple[dict[int, int], dict[int, str]]:
  """What outranks any price, the strongest first: the function's own constraints, then experts, then the batch."""
  strength: dict[int, int] = defaultdict(int)
  why: dict[int, str] = {}
  if role != "model":
    # Optimizer state and raw random keys are inputs too, but have no batch.
    unbatched = {dim for weight in program.params for dim in weight.dims}
    unbatched |= {op.operands[0].dims[-1] for op in program.operations if op.equation.primitive.name == "random_wrap"}
    for dim in {tensor.dims[0] for tensor in program.inputs if tensor.dims} - unbatched:
      strength[dim], why[dim] = 1, "it is the batch"
  if role == "expert":
    for dim in (dim for operation in program.operations for dim in operation.experts):
      strength[dim], why[dim] = 4, "it counts the experts"
  votes: dict[int, set[int]] = defaultdict(set)
  for tensor, pins, operation in program.pinned:
    manual = operation.equation.params.get("manual_axes", [axis])
    for dim, pin in zip(tensor.dims, pins):
      # A pin that leaves out the batch's axis asks for a gather there, not for every device to do all the work.
      # On a weight, that axis means storage.
      counts = not tensor.is_constant if role == "model" else tensor.from_inputs and axis in (pin or ())
      if pin is not None and axis in manual and counts:
        votes[dim].add(16 if axis in pin else -16)
        why[dim] = f"it is pinned by {operation}"
  for dim, cast in votes.items():
    strength[dim] += sum(cast)
  return strength, why


def _solve_axis(
  program: Program, solution: Solution, axis: str, role: Role, sizes: Mapping[str, int], small: set[Tensor]
) -> None:
  size = sizes[axis]
  ways = {dim: math.prod(sizes[name] for name in axes) for dim, axes in solution.axes.items()}
  prices = costs.price(program, ways, size, routes_tokens=role == "expert")
  strength, why = _demands(program, axis, role)
  for weight in program.params:
    for dim, pin in zip(weight.dims, weight.pins or ()):
      if pin and axis in pin:  # any other choice reshards the weight and its gradient
        prices.saving[dim] += 3 * costs.bytes_on_device(weight, ways)
  stored = {dim for weight in program.params for dim in weight.dims}
  splittable = {dim for weight in program.params if weight not in small for dim in weight.dims}
  overriding = 1 + sum(prices.saving.values()) + sum(prices.traffic.values())

  gains: dict[int, float] = {}
  for dim in sorted(prices.saving.keys() | strength.keys()):
    # An axis of the batch splits no weight's work, and a model axis splits nothing else's.
    suits = dim in splittable if role == "model" else dim not in stored
    gain = prices.saving[dim] - prices.traffic[dim] + strength[dim] * overriding
    if dim in program.looped:
      verdict = Verdict(f"{program.looped[dim]} steps through it")
    elif not suits and strength[dim] <= 0:
      continue
    elif program.divisors[dim] % (ways.get(dim, 1) * size):
      verdict = Verdict(f"{size} does not divide it, or a dimension tied to it")
    elif gain > 0:
      gains[dim] = gain
      traffic = human_bytes(prices.traffic[dim])
      verdict = Verdict(why[dim] if strength[dim] else f"the work and memory saved outweigh {traffic} of traffic")
    elif strength[dim]:
      verdict = Verdict(why[dim])
    else:
      worst = f", most of it for {prices.dearest[dim][1]}" if dim in prices.dearest else ""
      verdict = Verdict(f"it would save too little for {human_bytes(prices.traffic[dim])} of traffic{worst}")
    solution.verdicts[dim, axis] = verdict

  meetings: list[tuple[list[int], Operation | None]] = [
    (operation.split, operation) for operation in program.operations
  ]
  meetings += [(tensor.dims, operation) for operation in program.operations for tensor in operation.results]
  meetings += [(tensor.dims, None) for tensor in program.params + program.inputs]
  chosen = _best_set(gains, (classes for classes, _ in meetings))
  meetings.sort(key=lambda meeting: not (meeting[1] and meeting[1].flops))
  for classes, operation in reversed(meetings):  # so that the first matmul in which they meet is the one named
    if (winner := next((dim for dim in classes if dim in chosen), None)) is not None:
      for dim in (gains.keys() & classes) - chosen:
        solution.verdicts[dim, axis] = Verdict("conflict", winner, operation)
  for dim in chosen:
    solution.axes[dim] += (axis,)


def solve(program: Program, roles: Mapping[str, Role], sizes: Mapping[str, int], small: set[Tensor]) -> Solution:
  solution = Solution()
  order = [axis for role in ("batch", "expert", "model") for axis in roles if roles[axis] == role and sizes[axis] > 1]
  # With the batch over (data, fsdp) in that order, XLA miscompiles some concatenations of FSDP weights' results.
  order.sort(key=lambda axis: (axis, roles[axis]) != ("fsdp", "batch"))
  for axis in order:
    _solve_axis(program, solution, axis, roles[axis], sizes, small)
  # Each axis was priced before the later ones made the tensors smaller.
  for axis in order:
    ways = {dim: math.prod(sizes[name] for name in without(axes, (axis,))) for dim, axes in solution.axes.items()}
    traffic = costs.price(program, ways, sizes[axis], routes_tokens=roles[axis] == "expert").traffic
    solution.traffic[axis] = sum(traffic[dim] for dim in sorted(solution.axes) if axis in solution.axes[dim])
  return solution
