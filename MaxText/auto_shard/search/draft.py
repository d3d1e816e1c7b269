"""The specs of a function's arguments and outputs, and how a solution for its inside revises them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from MaxText.auto_shard.search.rules import Rules
from MaxText.auto_shard.search.solution import Solution
from MaxText.auto_shard.trace.function import Function
from MaxText.auto_shard.trace.graph import Operation, Tensor, first_matmul
from MaxText.sharding.rules import Axes, joined, without

_LARGE_BATCH = 0.005  # of the peak


def _major_dim(function: Function, weight: Tensor) -> int | None:
  """Of a layer's part of a scanned weight. To gather along another, XLA keeps a transposed copy of the whole stack."""
  program = function.program
  is_stacked = len(weight.dims) > 2 and weight.dims[0] in program.looped
  return 1 if is_stacked and weight.dims[1] not in program.fragile else None


@dataclass(frozen=True)
class Draft:
  rules: Rules
  solution: Solution  # in which each axis keeps to its role
  specs: Mapping[Tensor, list[Axes]]  # of those that follow no other
  reasons: Mapping[tuple[Tensor, str], str]  # for the axes that this solution does not explain
  bytes_per_device: int

  def spec(self, tensor: Tensor) -> list[Axes]:
    return self.specs[self.rules.function.leader(tensor)]

  def _with(self, changes: Mapping[Tensor, list[Axes]], why: str) -> "Draft":
    reasons = dict(self.reasons)
    for tensor, spec in changes.items():
      for new, old in zip(spec, self.specs[tensor]):
        reasons.update({(tensor, axis): why for axis in without(new, old)})
    return replace(self, specs={**self.specs, **changes}, reasons=reasons)

  def as_in(self, solution: Solution, weights: Iterable[Tensor]) -> "Draft":
    return self._with({weight: solution.spec(weight) for weight in weights}, "the step sends least with it here")

  def _moved(self, tensor: Tensor, axis: str, dim: int) -> list[Axes] | None:
    """The spec with the axis on this dimension, if that is new and divides."""
    spec = [without(axes, (axis,)) for axes in self.specs[tensor]]
    spec[dim] += (axis,)
    ways = math.prod(self.rules.machine.sizes[each] for each in spec[dim])
    return spec if spec != self.specs[tensor] and tensor.shape[dim] % ways == 0 else None

  def with_axis_as_fsdp(self, axis: str, solution: Solution, peak_bytes: int) -> "Draft":
    """Revises the specs if the solution mostly uses a model axis for the batch, and gathers the weights over it.

    One gather then serves that axis and `fsdp` if they share a dimension, and the batch can come split over it.
    """
    function = self.rules.function
    batch = function.meanings.batch

    def splits_batch(matmul: Operation | None) -> bool:
      return matmul is not None and solution.class_split(function.regions.index_of(matmul), axis) in batch

    work = {matmul: matmul.times * matmul.flops for matmul in function.program.matmuls}
    if 2 * sum(flops for matmul, flops in work.items() if splits_batch(matmul)) <= sum(work.values()):
      return self

    weights = {}
    for weight in function.weights:
      spec = self.specs.get(weight, [])
      stored = next((dim for dim, axes in enumerate(spec) if without(axes, (axis,))), _major_dim(function, weight))
      is_open = weight not in self.rules.pins and function.meanings.experts.isdisjoint(weight.dims)
      if stored is not None and is_open and axis in joined(spec) and splits_batch(first_matmul(weight)):
        weights[weight] = self._moved(weight, axis, stored)

    batches = {}
    for tensor in function.batches:
      dims = [index for index, dim in enumerate(tensor.dims) if dim in batch and self.specs[tensor][index]]
      if dims and tensor not in self.rules.pins:
        batches[tensor] = self._moved(tensor, axis, dims[0])
    held = sum(tensor.bytes for tensor in batches) * self.rules.machine.sizes[axis] / self.rules.machine.devices
    if not any(weights.values()) and held < _LARGE_BATCH * peak_bytes:
      return self

    revised = self._with({tensor: spec for tensor, spec in weights.items() if spec}, "it stores the weight in parts")
    why = "gathering the weights sends less than splitting their work would, so it splits the batch"
    return revised._with({tensor: spec for tensor, spec in batches.items() if spec}, why)
