"""Splits weights only to store them, as FSDP does: each is gathered for its use. Least traffic never chooses this."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from MaxText.auto_shard.trace.function import Function
from MaxText.auto_shard.trace.graph import Kind, Pins, Tensor, first_matmul
from MaxText.sharding.rules import Axes, without
from MaxText.system.errors import UsageError
from MaxText.system.phrases import human_bytes

_FOR_BUDGET = "memory_budget needs it"
TO_STORE = "it stores the weight in parts"


class Storage:
  """Changes the `specs` of the weights in place, and notes what it adds. Moments count with their weight."""

  def __init__(
    self,
    function: Function,
    specs: dict[Tensor, list[Axes]],
    pins: Mapping[Tensor, Pins],
    small: Collection[Tensor],
    sizes: Mapping[str, int],
    is_always_constrained: bool,
  ) -> None:
    program = function.program
    self._specs = specs
    self._pins = pins
    self._movable = [weight for weight in function.weights if weight in specs and weight not in small]
    self._sizes = sizes
    self._is_always_constrained = is_always_constrained
    self._looped = program.looped
    self._fragile = program.fragile
    self._meanings = function.meanings
    self.added: dict[tuple[Tensor, str], str] = {}  # why each axis went to each weight

    self._budgeted: Counter[Tensor] = Counter()  # the bytes that `memory_budget` counts for each weight
    for tensor in function.params:
      self._budgeted[function.leader(tensor)] += tensor.bytes

    self._cut: set[int] = set()  # classes that an operation needs whole
    for operation in program.operations:
      if operation.groups is not None:
        self._cut.add(operation.classes[operation.groups])
      if operation.kind in (Kind.COMPUTE, Kind.UNKNOWN):
        for tensor, term in zip(operation.operands, operation.operand_terms):
          self._cut.update(dim for dim, label in zip(tensor.dims, term) if label is None)

    self._elements: Counter[int] = Counter()  # of all weights that have the class
    for weight in self._movable:
      self._elements.update(dict.fromkeys(weight.dims, math.prod(weight.shape)))

  def _ways(self, axes: Axes) -> int:
    return math.prod(self._sizes[axis] for axis in axes)

  def _bytes(self, weight: Tensor, spec: Sequence[Axes]) -> int:
    return self._budgeted[weight] // self._ways(sum(spec, ()))

  def _shard_bytes(self, weight: Tensor) -> int:
    return self._bytes(weight, self._specs[weight])

  def bytes_per_device(self) -> int:
    """Of all that `memory_budget` counts."""
    return sum(map(self._shard_bytes, self._budgeted))

  def _open_dims(self, weight: Tensor) -> list[int]:
    pins = self._pins.get(weight, (None,) * len(weight.shape))
    return [index for index, pin in enumerate(pins) if pin is None and weight.dims[index] not in self._fragile]

  def _harmless_classes(self, weight: Tensor) -> Collection[int]:
    """Without constraints, XLA passes an axis on from a table's columns, and in a scan from a matrix's outputs."""
    if self._is_always_constrained:
      return ()
    matmul = None if self._looped.keys().isdisjoint(weight.dims) else first_matmul(weight)
    return [matmul.classes[label] for label in matmul.summed] if matmul else self._meanings.indexed

  def _add(self, weight: Tensor, axis: str, why: str, beside_others: bool = False) -> None:
    """Gives the axis to the weight's best dimension, if any can take it."""
    spec = self._specs[weight]
    fitting = [
      index
      for index in self._open_dims(weight)
      if weight.shape[index] % self._ways((*spec[index], axis)) == 0 and weight.dims[index] not in self._looped
    ]
    if not fitting or axis in sum(spec, ()):
      return

    harmless = self._harmless_classes(weight)

    def drawbacks(index: int) -> tuple[int, ...]:
      """Best is a dimension that nothing splits or cuts, and that most weights share: a transformer's embedding.

      Tables that outweigh all activations are stored by columns, from which a lookup sends least.
      """
      rivals = [name for name in spec[index] if not (beside_others and (weight, name) in self.added)]
      dim = weight.dims[index]
      is_column = dim in self._meanings.columns
      return not is_column, bool(rivals), dim not in harmless, dim in self._cut, -self._elements[dim]

    spec[min(fitting, key=drawbacks)] += (axis,)
    self.added[weight, axis] = why

  def _is_matrix(self, weight: Tensor) -> bool:
    """In each step of a loop that goes through it. A depthwise kernel is a vector, whatever its window."""
    return (
      len(
        [
          dim
          for size, dim in zip(weight.shape, weight.dims)
          if size > 1 and dim not in self._looped and dim not in self._fragile
        ]
      )
      > 1
    )

  def spread(self, axis: str, vectors_too: bool, beside_others: bool, why: str = TO_STORE) -> None:
    """Stores the weights in parts over an axis. `beside_others` lets it share a dimension with those added before.

    Gathering a vector costs more time than it saves memory, so those are left out unless `vectors_too`.
    """
    for weight in self._movable:
      if vectors_too or self._is_matrix(weight):
        self._add(weight, axis, why, beside_others)

  def _smallest(self, weight: Tensor) -> list[Axes]:
    """The spec of fewest bytes, whatever it does to traffic. It tries every place for every axis that is not pinned."""
    open_dims = self._open_dims(weight)
    pinned = [() if index in open_dims else axes for index, axes in enumerate(self._specs[weight])]
    free = without(tuple(axis for axis, size in self._sizes.items() if size > 1), sum(pinned, ()))

    best = self._specs[weight]
    for places in itertools.product([*open_dims, None], repeat=len(free)):
      spec = list(pinned)
      for axis, place in zip(free, places):
        if place is not None:
          spec[place] += (axis,)
      divides = all(size % self._ways(axes) == 0 for size, axes in zip(weight.shape, spec))
      if divides and self._bytes(weight, spec) < self._bytes(weight, best):
        best = spec
    return best

  def _make_smallest(self, weight: Tensor) -> None:
    old = self._specs[weight]
    self._specs[weight] = self._smallest(weight)
    for new_axes, old_axes in zip(self._specs[weight], old):
      for axis in without(new_axes, old_axes):
        self.added[weight, axis] = _FOR_BUDGET

  def meet(self, budget: float, axes: Sequence[str]) -> None:
    """Splits the largest weights first, and no further than the budget needs: by each axis, and at last by any."""
    excess = self.bytes_per_device() - budget
    for axis in (*axes, None):
      for weight in sorted(filter(self._shard_bytes, self._movable), key=self._shard_bytes, reverse=True):
        if excess <= 0:
          return
        before = self._shard_bytes(weight)
        if axis:
          self._add(weight, axis, _FOR_BUDGET)
        else:
          self._make_smallest(weight)
        excess -= before - self._shard_bytes(weight)

    if excess > 0:
      least = self.bytes_per_device()
      raise UsageError(
        f"memory_budget={budget} cannot be met: the least possible is {least} bytes "
        f"({human_bytes(least)}) on each device. Raise it, use more devices, or leave more dimensions open."
      )
