"""Which arrays a compiler stores, for how long, and how often it reads them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from MaxText.analysis.cost.trace.graph import Array, Kind, Operation, Split

Sizes = Counter[Split]  # bytes, by what divides them
_MOST_FUSED_OPERANDS = 3  # of about the result's size. A longer chain, such as a residual stream's sum, is stored


class Kernel(NamedTuple):
  """One pass over memory: an operation, with the pointwise ones that are fused into it."""

  operation: Operation
  reads: Collection[Array]
  writes: Collection[Array]


def sizes_of(arrays: Collection[Array], times: float = 1) -> Sizes:
  sizes: Sizes = Counter()
  for array in arrays:
    sizes[array.split] += times * array.bytes  # type: ignore[assignment]
  return sizes


class Fusion:
  """Turns operations into kernels. A pointwise result is stored only when something needs it whole.

  A TPU's matmuls take pointwise operations in, as reductions do everywhere. A GPU's are library calls.
  """

  def __init__(self, fuses_into_matmuls: bool) -> None:
    self.kernels: list[Kernel] = []
    self._fusing = {Kind.REDUCTION, Kind.SHUFFLE, *([Kind.MATMUL] if fuses_into_matmuls else [])}
    self._viewed: dict[Array, Array] = {}
    self._unstored: dict[Array, tuple[Operation, dict[Array, None]]] = {}  # each with the stored arrays that it reads

  def _sources(self, arrays: Sequence[Array]) -> dict[Array, None]:
    sources: dict[Array, None] = {}  # a set with a fixed order, so that sums are rounded alike in every process
    for array in arrays:
      array = self._viewed.get(array, array)
      sources |= self._unstored[array][1] if array in self._unstored else {array: None}
    return sources

  def _store(self, array: Array) -> Array:
    """Gives the array whose memory holds this one."""
    array = self._viewed.get(array, array)
    if array in self._unstored:
      operation, sources = self._unstored.pop(array)
      self.kernels.append(Kernel(operation, sources, [array]))
    return array

  def run(self, operations: Sequence[Operation], then_stores: Sequence[Array] = ()) -> None:
    for operation in operations:
      if operation.kind is Kind.VIEW:
        for output, operand in zip(operation.outputs, operation.inputs):
          self._viewed[output] = self._viewed.get(operand, operand)
      elif operation.kind is Kind.POINTWISE:
        self._defer(operation)
      elif operation.kind in self._fusing:
        self.kernels.append(Kernel(operation, self._sources(operation.inputs), operation.outputs))
      else:
        reads = dict.fromkeys(map(self._store, operation.inputs))
        self.kernels.append(Kernel(operation, reads, [*operation.outputs, *self._filled_ahead(operation)]))

    for array in then_stores:
      self._store(array)

  def _filled_ahead(self, operation: Operation) -> list[Array]:
    """A GPU makes room for the next layer's loop while this one's results are in use, and copies the largest."""
    is_loop_in_layer = operation.kind is Kind.LOOP_END and operation.layer_call is not None
    if not is_loop_in_layer or Kind.MATMUL in self._fusing:
      return []
    largest = sorted(operation.outputs, key=lambda array: array.bytes * array.split.per_token)[-1:]
    return [replace(array) for array in (*operation.outputs, *largest)]

  def _defer(self, operation: Operation) -> None:
    sources = self._sources(operation.inputs)
    for output in operation.outputs:
      self._unstored[output] = (operation, sources)
      large = [one for one in sources if one.split.per_token and 2 * one.bytes >= output.bytes]
      if output.split.per_token and output.bytes and len(large) > _MOST_FUSED_OPERANDS:
        self._store(output)


def _last_uses(kernels: Sequence[Kernel]) -> dict[Array, int]:
  """Pointwise kernels that read the same large array become one, whose results then exist together."""
  last_use = {array: index for index, kernel in enumerate(kernels) for array in (*kernel.reads, *kernel.writes)}
  pointwise = {index: kernel for index, kernel in enumerate(kernels) if kernel.operation.kind is Kind.POINTWISE}
  last_sibling = {array: index for index, kernel in pointwise.items() for array in kernel.reads}
  for kernel in pointwise.values():
    for result in kernel.writes:
      shared = [last_sibling[array] for array in kernel.reads if array.bytes >= result.bytes]
      last_use[result] = max([last_use[result], *shared])
  return last_use


def live_arrays(kernels: Sequence[Kernel], held_elsewhere: Collection[Array]) -> Iterator[tuple[Kernel, Sizes]]:
  """Each kernel with all that is in memory while it runs. What no kernel writes is there from the start."""
  written = {array for kernel in kernels for array in kernel.writes}
  ending: dict[int, list[Array]] = defaultdict(list)
  for array, index in _last_uses(kernels).items():
    if array not in held_elsewhere:
      ending[index].append(array)

  live = sizes_of([array for arrays in ending.values() for array in arrays if array not in written])
  for index, kernel in enumerate(kernels):
    live.update(sizes_of([array for array in kernel.writes if array not in held_elsewhere]))
    yield kernel, live.copy()
    live.subtract(sizes_of(ending[index]))
