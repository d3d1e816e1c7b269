"""One traced layer, and what a remat policy keeps of it and runs again."""

from collections.abc import Sequence
from typing import NamedTuple

from MaxText.analysis.cost.trace.graph import Array, Kind, Operation, needed
from MaxText.model.layers.remat import LAYER_INPUT, Remat


def read_from(makers: Sequence[Operation], readers: Sequence[Operation]) -> list[Array]:
  """The results of the first operations that the second ones read."""
  read = {array for operation in readers for array in operation.inputs}
  return [array for operation in makers for array in operation.outputs if array in read]


def _alike_in_all_layers(forward: Sequence[Operation], backward: Sequence[Operation]) -> dict[Array, None]:
  """What depends on neither the layer's input nor its weights, such as a mask. JAX stores it before the loop."""
  varying: set[Array] = set()
  alike: dict[Array, None] = {}
  for operation in forward:
    is_input = any(array.name == LAYER_INPUT for array in operation.outputs)
    if is_input or any(array.weight or array in varying for array in operation.inputs):
      varying.update(operation.outputs)
    else:
      alike |= dict.fromkeys(operation.outputs)

  readers = [operation for operation in forward if not varying.isdisjoint(operation.outputs)]
  read = {array for operation in (*readers, *backward) for array in operation.inputs}
  return {array: None for array in alike if array in read}


class Layer(NamedTuple):
  forward: list[Operation]
  backward: list[Operation]
  results: list[Array]
  gradients: list[Array]  # of its input; those of its weights count with the weights
  shared: dict[Array, None]  # with the other layers of its stack

  @classmethod
  def of(cls, operations: Sequence[Operation], call: int) -> "Layer":
    others = [operation for operation in operations if operation.layer_call != call]
    forward = [operation for operation in operations if operation.layer_call == call and not operation.is_backward]
    backward = [operation for operation in operations if operation.layer_call == call and operation.is_backward]
    shared = _alike_in_all_layers(forward, backward)
    return cls(forward, backward, read_from(forward, others), read_from(backward, others), shared)

  def under(
    self, remat: Remat, recomputes_experts: bool, is_unrolled: bool = False
  ) -> tuple[list[Array], list[Operation]]:
    """The arrays that are kept for the backward pass, and the operations that make the rest of what it reads.

    As in JAX, an array that the policy names is kept only if a gradient needs it. Where no policy and no loop
    fix what is kept, the compiler keeps the operands and results of its library calls.
    """
    residuals = dict.fromkeys(read_from(self.forward, self.backward))
    calls = [operation for operation in self.forward if operation.kind in (Kind.MATMUL, Kind.ATTENTION)]
    in_memory = {array for operation in calls for array in (*operation.inputs, *operation.outputs)}

    def may_keep(array: Array) -> bool:
      if array in self.shared or (recomputes_experts and array.split.is_routed):
        return False
      if array.name == LAYER_INPUT:
        return True
      if not remat.enabled:
        return array.split.per_token and array in (in_memory if is_unrolled else residuals)
      return bool(array.name) and not remat.recomputes(array.name)

    keepable = [array for operation in self.forward for array in operation.outputs if may_keep(array)]
    again = needed(self.forward, list(residuals), {*keepable, *self.shared})
    read = {array for operation in (*again, *self.backward) for array in operation.inputs}
    return [array for array in keepable if array in read], again
