"""The work and the memory of each traced part of a model, under a remat policy."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from MaxText.analysis.cost.trace.fusion import Fusion, Kernel, Sizes, live_arrays, sizes_of
from MaxText.analysis.cost.trace.graph import Array, AttentionCall, Graph, Kind, Operation, needed
from MaxText.analysis.cost.trace.recording import attention_to_trace, record
from MaxText.model.layers.remat import Remat
from MaxText.training.setup.run_spec import RunSpec

_LAYER_INPUT = "decoder_layer_input"


@dataclass
class Work:
  """Of one pass. FLOPs and bytes are for each token, where their split says so."""

  weight_flops: Counter[str] = field(default_factory=Counter)  # by the path of the weight that is multiplied
  other_flops: Sizes = field(default_factory=Counter)  # of matmuls between activations
  attention: Counter[AttentionCall] = field(default_factory=Counter)
  streamed: Sizes = field(default_factory=Counter)  # read and written by all other kernels


@dataclass(frozen=True, kw_only=True)
class PartCosts:
  """Of one layer of a stack, or of all that is outside the stacks. Each array has bytes for each of `Trace.splits`."""

  stack: str
  work: Work  # forward and backward
  recomputation: Work
  saved: np.ndarray  # [splits]: on the device, from the forward pass to the backward pass
  saved_input: np.ndarray  # [splits]: the layer's input, which is part of that unless it is offloaded
  offloaded: np.ndarray  # [splits]
  recomputed: np.ndarray  # [splits]: what the recomputation leaves for the backward pass
  working: np.ndarray  # [moments, splits]: held besides, at each moment of the backward pass that may be its peak
  in_attention: np.ndarray  # [moments, splits]: the same, during fused attention
  forward_only: np.ndarray  # [moments, splits]: the same in evaluation
  around_stacks: np.ndarray  # [moments, splits]: of the part outside the stacks, held while they run


def _work(kernels: Sequence[Kernel]) -> Work:
  work = Work()
  read: set[tuple[Array, bool]] = set()  # within a pass, kernels that read the same array are fused with each other
  for kernel in kernels:
    operation = kernel.operation
    if operation.attention:
      work.attention[operation.attention] += operation.times  # type: ignore[assignment]
    elif operation.kind is Kind.MATMUL:
      _add_matmul(work, kernel)
    elif operation.kind is Kind.SHUFFLE:  # it reads no more than it writes, however large its table is
      work.streamed.update(sizes_of(kernel.writes, 2 * operation.times))
    elif operation.kind not in (Kind.LOOP_END, Kind.LAYER):
      unread = [array for array in kernel.reads if (array, operation.is_backward) not in read]
      read.update((array, operation.is_backward) for array in unread)
      work.streamed.update(sizes_of([*unread, *kernel.writes], operation.times))
  return work


def _add_matmul(work: Work, kernel: Kernel) -> None:
  operation = kernel.operation
  arrays = [*operation.inputs[:2], *operation.outputs]
  weight = next((array.weight for array in arrays if array.weight), None)
  growing = [array for array in arrays if array.split.per_token]
  flops = operation.flops * operation.times
  if weight and growing:
    work.weight_flops[weight.path] += flops  # type: ignore[assignment]
  else:
    largest = max(growing or arrays, key=lambda array: array.bytes)
    work.other_flops[largest.split] += flops  # type: ignore[assignment]
    work.streamed.update(sizes_of([*kernel.reads, *kernel.writes], operation.times))


def _read_from(makers: Sequence[Operation], readers: Sequence[Operation]) -> list[Array]:
  """The results of the first operations that the second ones read."""
  read = {array for operation in readers for array in operation.inputs}
  return [array for operation in makers for array in operation.outputs if array in read]


def _alike_in_all_layers(forward: Sequence[Operation], backward: Sequence[Operation]) -> dict[Array, None]:
  """What depends on neither the layer's input nor its weights, such as a mask. JAX stores it before the loop."""
  varying: set[Array] = set()
  alike: dict[Array, None] = {}
  for operation in forward:
    is_input = any(array.name == _LAYER_INPUT for array in operation.outputs)
    if is_input or any(array.weight or array in varying for array in operation.inputs):
      varying.update(operation.outputs)
    else:
      alike |= dict.fromkeys(operation.outputs)

  readers = [operation for operation in forward if not varying.isdisjoint(operation.outputs)]
  read = {array for operation in (*readers, *backward) for array in operation.inputs}
  return {array: None for array in alike if array in read}


class Trace:
  """One model at one sequence length."""

  def __init__(self, spec: RunSpec) -> None:
    recording = record(spec.config, spec.info, spec.batch_fields)
    self._graph = Graph(recording, spec.config.data.max_target_length, spec.config.model.emb_dim)
    self._layer_calls = recording.layer_calls
    self._costs: dict[tuple[Remat, bool, bool], list[PartCosts]] = {}
    self._outside: dict[bool, PartCosts] = {}

    arrays = (array for operation in self._graph.operations for array in (*operation.inputs, *operation.outputs))
    self.splits = list(dict.fromkeys(array.split for array in arrays))
    self._columns = {split: index for index, split in enumerate(self.splits)}

  def costs(self, remat: Remat, recomputes_experts: bool, fuses_into_matmuls: bool) -> list[PartCosts]:
    """The part outside the stacks, and then a layer for each time that a stack is run."""
    key = (remat, recomputes_experts, fuses_into_matmuls)
    if fuses_into_matmuls not in self._outside:
      self._outside[fuses_into_matmuls] = self._outside_stacks(fuses_into_matmuls)
    if key not in self._costs:
      layers = [self._layer(call, *key) for call in range(len(self._layer_calls))]
      self._costs[key] = [self._outside[fuses_into_matmuls], *layers]
    return self._costs[key]

  def vector(self, sizes: Sizes) -> np.ndarray:
    vector = np.zeros(len(self.splits))
    for split, size in sizes.items():
      vector[self._columns[split]] = size
    return vector

  def _peaks(self, moments: Sequence[Sizes]) -> np.ndarray:
    """[moments, splits], without those that another exceeds in every split."""
    rows = np.array([self.vector(sizes) for sizes in moments] or [self.vector(Counter())])
    kept: list[np.ndarray] = []
    for row in rows[np.argsort(-rows.sum(1), kind="stable")]:
      if not kept or not (np.array(kept) >= row).all(1).any():
        kept.append(row)
    return np.array(kept)

  def _forward_only(self, forward: Sequence[Operation], results: Sequence[Array], fuses: bool) -> np.ndarray:
    fusion = Fusion(fuses)
    fusion.run(needed(forward, results))
    for result in results:
      fusion.store(result)
    return self._peaks([sizes for _, sizes in live_arrays(fusion.kernels, ())])

  def _layer(self, call: int, remat: Remat, recomputes_experts: bool, fuses: bool) -> PartCosts:
    operations = self._graph.operations
    others = [operation for operation in operations if operation.layer_call != call]
    forward = [operation for operation in operations if operation.layer_call == call and not operation.is_backward]
    backward = [operation for operation in operations if operation.layer_call == call and operation.is_backward]
    results = _read_from(forward, others)
    residuals = _read_from(forward, backward)
    is_residual = set(residuals)

    def is_kept(array: Array) -> bool:
      if recomputes_experts and array.split.is_routed:
        return False
      if not remat.enabled:
        return array.split.per_token and (array in is_residual or array.name == _LAYER_INPUT)
      return array.name == _LAYER_INPUT or (bool(array.name) and not remat.recomputes(array.name))

    shared = _alike_in_all_layers(forward, backward)
    keepable = [array for operation in forward for array in operation.outputs if is_kept(array) and array not in shared]
    again = needed(forward, residuals, {*keepable, *shared})
    read = {array for operation in (*again, *backward) for array in operation.inputs}
    kept = [array for array in keepable if array in read]
    on_device = [array for array in kept if array.name not in remat.on_host]

    first = Fusion(fuses)
    first.run(needed(forward, [*results, *kept]))
    for array in (*results, *kept):
      first.store(array)

    second = Fusion(fuses)
    second.run(again)
    recomputing = len(second.kernels)
    second.run(backward)
    for array in _read_from(backward, others):
      second.store(array)
    moments = list(live_arrays(second.kernels, held_elsewhere={*on_device, *shared}))

    return PartCosts(
      stack=self._layer_calls[call],
      work=_work([*first.kernels, *second.kernels[recomputing:]]),
      recomputation=_work(second.kernels[:recomputing]),
      saved=self.vector(sizes_of(on_device)),
      saved_input=self.vector(sizes_of([array for array in on_device if array.name == _LAYER_INPUT])),
      offloaded=self.vector(sizes_of([array for array in kept if array.name in remat.on_host])),
      recomputed=self.vector(moments[recomputing - 1][1] if recomputing else Counter()),
      working=self._peaks([sizes for _, sizes in moments]),
      in_attention=self._peaks([sizes for kernel, sizes in moments if kernel.operation.attention]),
      forward_only=self._forward_only(forward, results, fuses),
      around_stacks=self._peaks([sizes_of([array for array in shared if array in read])]),
    )

  def _with_stacks_as_calls(self) -> list[Operation]:
    """The operations outside the stacks, with one in place of each pass through a layer."""
    operations = self._graph.operations
    outside = [operation for operation in operations if operation.layer_call is None]
    collapsed = []
    for (call, is_backward), group in itertools.groupby(operations, lambda one: (one.layer_call, one.is_backward)):
      run = list(group)
      if call is None:
        collapsed += run
      else:
        collapsed.append(Operation(Kind.LAYER, _read_from(outside, run), _read_from(run, outside), call, is_backward))
    return collapsed

  def _outside_stacks(self, fuses: bool) -> PartCosts:
    """Nothing is recomputed here but by the user's own code, and the compiler fuses across the two passes."""
    operations = self._with_stacks_as_calls()
    fusion = Fusion(fuses)
    fusion.run(operations)
    moments = list(live_arrays(fusion.kernels, ()))

    forward = [operation for operation in operations if not operation.is_backward]
    nothing = self.vector(Counter())
    return PartCosts(
      stack="",
      work=_work(fusion.kernels),
      recomputation=Work(),
      saved=nothing,
      saved_input=nothing,
      offloaded=nothing,
      recomputed=nothing,
      working=self._peaks([sizes for _, sizes in moments]),
      in_attention=self._peaks([sizes for kernel, sizes in moments if kernel.operation.attention]),
      forward_only=self._forward_only(forward, self._graph.results[-1:], fuses),
      around_stacks=self._peaks([_across(*moment) for moment in moments if moment[0].operation.kind is Kind.LAYER]),
    )


def _across(kernel: Kernel, live: Sizes) -> Sizes:
  """Without the layer's own operands and results, which it counts itself."""
  return live - sizes_of([*kernel.reads, *kernel.writes])


def trace_of(spec: RunSpec) -> Trace:
  """Made once for a model, whatever the mesh, the batch and the remat policy."""
  config = spec.config
  key = (config.data.max_target_length, attention_to_trace(config), tuple(spec.batch_fields))
  if key not in spec.info.traces:
    spec.info.traces[key] = Trace(spec)
  return spec.info.traces[key]
