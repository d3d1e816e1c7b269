"""The order of the mesh axes that split one dimension."""

from collections.abc import Iterable

from MaxText.auto_shard.machine import Machine
from MaxText.auto_shard.search.resharding import Orders
from MaxText.auto_shard.search.rules import Rules
from MaxText.auto_shard.trace.function import Function
from MaxText.auto_shard.trace.graph import Tensor
from MaxText.sharding.rules import Axes, without


def _has_small_batch(function: Function, machine: Machine) -> bool:
  """Whether it pays to move the batch's shards on entry, so that `fsdp` is minor and can be exchanged by itself."""
  meanings = function.meanings
  ends = [tensor for tensor in function.paths if not meanings.batch.isdisjoint(tensor.dims)]
  moved = sum(tensor.bytes for tensor in ends) / machine.devices
  weights = sum(weight.bytes for weight in function.weights if weight not in function.leaders)
  return bool(meanings.experts or meanings.indexed) and moved < weights / 1000


class Nesting:
  """The order is the same throughout a class, or shards would change devices."""

  def __init__(self, rules: Rules) -> None:
    function = rules.function
    machine = rules.machine
    meanings = function.meanings
    self._axes = machine.axes
    self._for_tokens = tuple(range(len(machine.axes)))
    # An axis that only stores a weight is the minor one, so that a plain gather removes it.
    self._for_features = tuple(sorted(self._for_tokens, key=lambda axis: machine.roles[machine.axes[axis]] == "batch"))
    # Tokens travel to experts and tables, in one exchange if both have their axes in one order.
    self._stored = meanings.features - meanings.experts - meanings.columns
    if rules.drafted and rules.stored_over and _has_small_batch(function, machine):
      plain = [machine.axes.index(axis) for axis in without(machine.having("batch"), tuple(rules.stored_over))]
      self._for_tokens = (*plain, *(axis for axis in self._for_tokens if axis not in plain))

    self._pinned: dict[int, tuple[int, ...]] = {}
    constraints = [(each.results[0], each.pins) for each in function.program.operations if each.pins]
    for tensor, given in [*rules.pins.items(), *constraints]:
      self._follow(zip(tensor.dims, given))
    for tensor, given in rules.drafted.items():
      self._follow((dim, pin) for dim, pin in zip(tensor.dims, given) if dim in self._stored)

  def _follow(self, pins: Iterable[tuple[int, Axes | None]]) -> None:
    """The first pin that has several axes gives its class their order."""
    for dim, pin in pins:
      axes = [self._axes.index(axis) for axis in pin or () if axis in self._axes]
      if len(axes) > 1 and dim not in self._pinned:
        self._pinned[dim] = (*axes, *(axis for axis in self._of_class(dim) if axis not in axes))

  def _of_class(self, dim: int) -> tuple[int, ...]:
    if dim in self._pinned:
      return self._pinned[dim]
    return self._for_features if dim in self._stored else self._for_tokens

  def of(self, tensor: Tensor) -> Orders:
    return tuple(map(self._of_class, tensor.dims))
