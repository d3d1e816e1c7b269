"""The FLOPs of kernels, and the bytes that they move."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from MaxText.analysis.cost.trace.fusion import Kernel, Sizes, sizes_of
from MaxText.analysis.cost.trace.graph import Array, AttentionCall, Kind, Operation, Split


@dataclass
class Work:
  """Of one pass. FLOPs and bytes are for each token, where their split says so."""

  weight_flops: Counter[str] = field(default_factory=Counter)  # by the path of the weight that is multiplied
  other_flops: Sizes = field(default_factory=Counter)  # of matmuls between activations
  attention: Counter[AttentionCall] = field(default_factory=Counter)
  streamed: Sizes = field(default_factory=Counter)  # read and written by all other kernels


def _moved(operation: Operation, arrays: Collection[Array]) -> Sizes:
  sizes = sizes_of(arrays, operation.times)
  return Counter({Split(): sizes.total()}) if operation.in_token_loop else sizes


def work_of(kernels: Sequence[Kernel]) -> Work:
  work = Work()
  read: set[tuple[Array, bool]] = set()  # within a pass, kernels that read the same array are fused with each other
  for kernel in kernels:
    operation = kernel.operation
    if operation.attention:
      work.attention[operation.attention] += operation.times  # type: ignore[assignment]
    elif operation.kind is Kind.MATMUL:
      _add_matmul(work, kernel)
    elif operation.kind is Kind.SHUFFLE:  # it reads no more than it writes, however large its table is
      work.streamed.update(_moved(operation, [*kernel.writes, *kernel.writes]))
    elif operation.kind not in (Kind.LOOP_END, Kind.LAYER):
      unread = [array for array in kernel.reads if (array, operation.is_backward) not in read]
      read.update((array, operation.is_backward) for array in unread)
      work.streamed.update(_moved(operation, [*unread, *kernel.writes]))
  return work


def _add_matmul(work: Work, kernel: Kernel) -> None:
  operation = kernel.operation
  arrays = [*operation.inputs[:2], *operation.outputs]
  weight = next((array.weight for array in arrays if array.weight), None)
  growing = [array for array in arrays if array.split.per_token]
  flops = operation.flops * operation.times
  if weight and (growing or operation.in_token_loop):
    work.weight_flops[weight.path] += flops  # type: ignore[assignment]
  else:
    largest = max(growing or arrays, key=lambda array: array.bytes)
    work.other_flops[Split() if operation.in_token_loop else largest.split] += flops  # type: ignore[assignment]
    work.streamed.update(_moved(operation, [*kernel.reads, *kernel.writes]))
