"""What may leave a loop: the gathering of a weight that it reads, and the summing of a gradient that it adds up."""

import bisect
from collections.abc import Collection

from MaxText.auto_shard.trace.graph import Kind, Operation, Tensor, Use
from MaxText.auto_shard.trace.program import Program

_REARRANGING = ("transpose", "reshape", "convert_element_type", "slice", "split")


class Loops:
  def __init__(self, program: Program, activations: Collection[Tensor]) -> None:
    self._activations = activations
    matmuls = program.matmuls
    self._forward = [matmul.position for matmul in matmuls if not matmul.is_backward]
    self._backward = [matmul.position for matmul in matmuls if matmul.is_backward]
    weights = (operand for matmul in matmuls for operand in matmul.operands if operand not in activations)
    self._largest_matrix = max((weight.bytes for weight in weights), default=0)

  def _has_both_passes(self, loop: range) -> bool:
    """As one over microbatches has."""
    passes = (self._forward, self._backward)
    return all(bisect.bisect_left(found, loop.start) < bisect.bisect_left(found, loop.stop) for found in passes)

  def gathers_too_early(self, use: Use) -> bool:
    """Whether gathering a weight for this reader would hold many layers at once, and so undo FSDP."""
    reader = use.operation
    tensor = reader.operands[use.position]
    if tensor in self._activations or reader.kind not in (Kind.SLICE, Kind.ENTER):
      return False
    is_stack = reader.kind is Kind.SLICE or tensor.bytes > self._largest_matrix
    return is_stack or reader.loop is None or self._has_both_passes(reader.loop)

  def accumulator(self, tensor: Tensor) -> Operation | None:
    """The carry of a recurrent layer's backward loop, if the tensor is only added to that.

    XLA then moves an all-reduce of the tensor to after the loop.
    """
    if len(tensor.uses) != 1 or tensor.uses[0].operation.times == 1:
      return None
    reader = tensor.uses[0].operation
    if reader.primitive in _REARRANGING:
      carries = list(map(self.accumulator, reader.results))
      return carries[0] if all(carries) else None
    if reader.primitive not in ("add", "add_any"):
      return None

    later = [use.operation for use in reader.results[0].uses]
    for carry in (operand.producer for operand in reader.operands):
      if carry and carry.loop and later == [carry] and not self._has_both_passes(carry.loop):
        is_read_within = sum(use.operation.position in carry.loop for use in carry.results[0].uses) > 1
        return None if is_read_within else carry
    return None
