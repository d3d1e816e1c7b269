"""Splits weights only to store them, as FSDP does: each is gathered for its use. Least traffic never chooses this."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence

from MaxText.auto_shard.program import Program, Tensor
from MaxText.sharding.rules import Axes, without
from MaxText.system.errors import UsageError
from MaxText.system.phrases import human_bytes


class Storage:
  """Changes the `specs` of the `movable` weights in place, and notes what it adds."""

  def __init__(
    self, program: Program, specs: dict[Tensor, list[Axes]], movable: Sequence[Tensor], sizes: Mapping[str, int]
  ) -> None:
    self._specs, self._movable, self._sizes, self._looped = specs, movable, sizes, program.looped
    self._cut = {dim for operation in program.operations for _, dim in operation.whole}
    self._elements: Counter[int] = Counter()
    for weight in program.params:
      self._elements.update(dict.fromkeys(weight.dims, math.prod(weight.shape)))
    self.added: dict[tuple[Tensor, str], str] = {}  # why each axis went to each weight

  def _ways(self, axes: Axes) -> int:
    return math.prod(self._sizes[axis] for axis in axes)

  def _bytes(self, weight: Tensor, spec: Sequence[Axes]) -> int:
    return math.prod(weight.shape) * weight.itemsize // self._ways(sum(spec, ()))

  def bytes_per_device(self, weight: Tensor | None = None) -> int:
    return sum(self._bytes(each, self._specs[each]) for each in ([weight] if weight else self._specs))

  def _open_dims(self, weight: Tensor) -> list[int]:
    return [dim for dim in range(len(weight.shape)) if weight.pins is None or weight.pins[dim] is None]

  def _add(self, weight: Tensor, axis: str, why: str, beside_others: bool = False) -> None:
    spec = self._specs[weight]
    fitting = [
      dim
      for dim in self._open_dims(weight)
      if weight.shape[dim] % self._ways((*spec[dim], axis)) == 0 and weight.dims[dim] not in self._looped
    ]
    if fitting and axis not in sum(spec, ()):
      # Best is a dimension that nothing splits or cuts, and that most weights share: a transformer's embedding width.
      is_split = [any(not beside_others or (weight, name) not in self.added for name in axes) for axes in spec]
      dim = min(fitting, key=lambda d: (is_split[d], weight.dims[d] in self._cut, -self._elements[weight.dims[d]]))
      spec[dim] += (axis,)
      self.added[weight, axis] = why

  def spread(self, axis: str, vectors_too: bool, beside_others: bool) -> None:
    """Gathering a vector costs more time than it saves memory. `beside_others` joins the axes added before."""
    for weight in self._movable:
      if vectors_too or sum(size > 1 and dim not in self._looped for size, dim in zip(weight.shape, weight.dims)) > 1:
        self._add(weight, axis, "it stores the weight in parts", beside_others)

  def _smallest(self, weight: Tensor) -> list[Axes]:
    """The spec of fewest bytes, whatever it does to traffic."""
    open_dims = self._open_dims(weight)
    fixed = [() if dim in open_dims else axes for dim, axes in enumerate(self._specs[weight])]
    free = without(tuple(axis for axis, size in self._sizes.items() if size > 1), sum(fixed, ()))
    specs = (
      [axes + tuple(axis for axis, place in zip(free, places) if place == dim) for dim, axes in enumerate(fixed)]
      for places in itertools.product([*open_dims, None], repeat=len(free))
    )
    valid = (spec for spec in specs if all(size % self._ways(axes) == 0 for size, axes in zip(weight.shape, spec)))
    return min(itertools.chain([self._specs[weight]], valid), key=lambda spec: self._bytes(weight, spec))

  def meet(self, budget: float, axes: Sequence[str]) -> None:
    """Splits the largest weights first, and no further than the budget needs."""
    why, excess = "memory_budget needs it", self.bytes_per_device() - budget
    for axis in (*axes, None):
      for weight in sorted(self._movable, key=lambda weight: -self.bytes_per_device(weight)):
        if excess <= 0:
          return
        before, old = self.bytes_per_device(weight), list(self._specs[weight])
        if axis:
          self._add(weight, axis, why)
        else:
          self._specs[weight] = self._smallest(weight)
          self.added |= {
            (weight, name): why for new, was in zip(self._specs[weight], old) for name in without(new, was)
          }
        excess -= before - self.bytes_per_device(weight)
    if excess > 0:
      least = self.bytes_per_device()
      raise UsageError(
        f"memory_budget={budget} cannot be met: the least possible is {least} bytes "
        f"({human_bytes(least)}) on each device. Raise it, use more devices, or leave more dimensions open."
      )
