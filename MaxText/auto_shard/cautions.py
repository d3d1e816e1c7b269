"""What to warn of: a batch that cannot be split, and specs of which XLA alone makes a wrong or slow program."""

import jax

from MaxText.auto_shard.planned import Planned
from MaxText.auto_shard.search.resharding import REPLICATED
from MaxText.sharding.rules import joined, within

_CONVOLUTION_FIXED_IN = (0, 12, 1)


def _repeated_convolution(planned: Planned) -> str | None:
  splits = planned.outcome.draft.solution.splits
  for matmul in planned.function.program.matmuls if jax.__version_info__ < _CONVOLUTION_FIXED_IN else ():
    if matmul.fragile and REPLICATED in splits[planned.function.regions.index_of(matmul)]:
      return (
        f"Under these specs alone, jax {jax.__version__} computes a wrong gradient for the grouped {matmul}, since a "
        "mesh axis does not split it. Use auto_shard.jit, or jax 0.12.1 or later."
      )
  return None


def _stored_in_scan(planned: Planned) -> str | None:
  """The partitioner reaches a scan's matmuls before it knows how the scan's carry is split."""
  function = planned.function
  draft = planned.outcome.draft
  of_batch = tuple(axis for tensor in function.batches for axis in joined(draft.spec(tensor)))
  for weight in function.weights:
    scan = next((function.program.looped[dim] for dim in weight.dims if dim in function.program.looped), None)
    shared = within(joined(draft.spec(weight)), of_batch)
    if scan and shared:
      return (
        f"Under these specs alone, XLA may split activations in {scan} as the weights are over {shared[0]}, and not by "
        "the batch, and send many times the planned traffic. Use auto_shard.jit."
      )
  return None


def unsplit_batch(planned: Planned) -> str | None:
  function = planned.function
  solution = planned.outcome.solution
  useful = function.meanings.tokens | function.meanings.experts
  for axis in planned.request.machine.having("batch") if function.batches and function.program.matmuls else ():
    classes = (solution.class_split(function.regions.index_of(matmul), axis) for matmul in function.program.matmuls)
    if useful.isdisjoint(classes):
      batch = function.batches[0]
      return (
        f"The axis {axis}, of size {solution.machine.sizes[axis]}, cannot split {function.name(batch)} "
        f"{list(batch.shape)}, so the plan is slower than it could be. Make the batch a multiple of the mesh."
      )
  return None


def cautions_for(planned: Planned) -> list[str]:
  return [text for text in (unsplit_batch(planned), _repeated_convolution(planned), _stored_in_scan(planned)) if text]
