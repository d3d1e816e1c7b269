"""The specs that each tensor has in turn, from where it is made to where it is read."""

import itertools

from MaxText.auto_shard.search.resharding import REPLICATED, Placement, Transfer, divides, settled, transfers
from MaxText.auto_shard.search.solution import SUMS, Solution
from MaxText.auto_shard.trace.graph import Kind, Tensor, Use
from MaxText.sharding.links import PERMUTE
from MaxText.sharding.rules import Axes, within, without

Spec = tuple[Axes, ...]  # for each dimension


class Routes:
  def __init__(self, solution: Solution) -> None:
    self._solution = solution
    self._regions = solution.function.regions
    self._machine = solution.machine

  def _spec(self, tensor: Tensor, placement: Placement) -> Spec:
    return tuple(self._solution.axes_by_dim(tensor, placement))

  def _steps(self, tensor: Tensor, source: Placement, target: Placement) -> list[Transfer]:
    steps = transfers(source, target, self._solution.nesting.of(tensor), self._machine.ways)
    return [step for step in steps if step.kind != PERMUTE]

  def _wanted(self, use: Use) -> Placement:
    return settled(self._solution.at(self._regions.read_at(use)))

  def as_read(self, use: Use) -> Spec:
    return self._spec(use.operation.operands[use.position], self._wanted(use))

  def as_made(self, tensor: Tensor) -> Spec:
    """Before any partial results are summed."""
    return self._spec(tensor, self._solution.as_made(tensor))

  def summed_over(self, tensor: Tensor) -> Axes:
    made = self._solution.as_made(tensor)
    return tuple(axis for axis, dim in zip(self._machine.axes, made) if dim < REPLICATED)

  def _first_placement(self, tensor: Tensor) -> Placement | None:
    assert tensor.producer
    made = self._solution.as_made(tensor)
    if made == settled(made):
      # A reshape that moves the batch, as into microbatches, needs no gather if XLA sees both ends.
      is_whole = set(made) == {REPLICATED} and tensor.producer.primitive == "reshape"
      is_open = is_whole and made not in map(self._wanted, tensor.uses)
      return None if is_open or tensor.producer.kind is Kind.UNKNOWN else made
    if not tensor.uses:
      return None

    target = self._solution.at(self._regions.forks.get(tensor) or self._regions.read_at(tensor.uses[0]))
    summed = [step.after for step in self._steps(tensor, made, target) if step.kind in SUMS][-1]
    return summed if divides(tensor.shape, summed, self._machine.ways) else settled(made)

  def first(self, tensor: Tensor) -> Spec | None:
    """The spec that it is given as it is made, once any partial results are summed. None leaves it to XLA."""
    placement = self._first_placement(tensor)
    return None if placement is None else self._spec(tensor, placement)

  def _between(self, tensor: Tensor, source: Placement, target: Placement) -> list[Spec]:
    """One collective at a time, each over minor axes. Asked for more at once, XLA may gather the whole tensor."""
    specs = []
    for step in self._steps(tensor, source, target):
      moving = tuple(self._machine.axes[axis] for axis in step.axes)
      before = self._spec(tensor, source)
      order = within(sum(before, ()), moving)  # an exchange keeps it
      can_stop = all(divides(tensor.shape, each, self._machine.ways) for each in (source, step.after))
      source = step.after
      if can_stop:
        after = self._spec(tensor, source)
        specs.append(tuple(without(axes, moving) + within(axes, moving) for axes in before))
        specs.append(tuple(without(axes, moving) + within(order or axes, within(axes, moving)) for axes in after))
    return [*specs, self._spec(tensor, target)]

  def to(self, use: Use) -> list[Spec]:
    """The specs after the first that a tensor goes through for one reader."""
    tensor = use.operation.operands[use.position]
    target = self._wanted(use)
    if tensor.is_constant:
      return [self._spec(tensor, target)] if set(target) != {REPLICATED} else []
    first = self._first_placement(tensor)
    if first is None:
      return [self._spec(tensor, target)]
    if first == target:
      return []

    fork = self._regions.forks.get(tensor)
    between = self._solution.at(fork) if fork else first
    specs = [self._spec(tensor, first), *self._between(tensor, first, between), *self._between(tensor, between, target)]
    return [spec for last, spec in itertools.pairwise(specs) if spec != last]
