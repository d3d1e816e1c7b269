"""The work and the memory of each traced part of a model, under a remat policy."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from MaxText.analysis.cost.trace.fusion import Fusion, Kernel, Sizes, live_arrays, sizes_of
from MaxText.analysis.cost.trace.graph import Array, Graph, Kind, Operation, Split, needed
from MaxText.analysis.cost.trace.layer import Layer, read_from
from MaxText.analysis.cost.trace.recording import FUSED, attention_to_trace, record, row_prime
from MaxText.analysis.cost.trace.work import Work, work_of
from MaxText.model.layers.remat import LAYER_INPUT, Remat
from MaxText.system.parts import is_part_name
from MaxText.training.setup.run_spec import RunSpec


@dataclass(frozen=True, kw_only=True)
class PartCosts:
  """Of a stack's layer, a pattern's block, or all outside the stacks. Arrays have bytes for each of `Trace.splits`."""

  stack: str
  work: Work  # forward and backward
  forward: Work
  recomputation: Work
  saved: np.ndarray  # [splits]: on the device, from the forward pass to the backward pass
  saved_input: np.ndarray  # [splits]: the layer's input, which is part of that unless it is offloaded
  offloaded: np.ndarray  # [splits]
  recomputed: np.ndarray  # [splits]: what the recomputation leaves for the backward pass
  working: np.ndarray  # [moments, splits]: held besides, at each moment of the backward pass that may be its peak
  in_attention: np.ndarray  # [moments, splits]: the same, during fused attention
  forward_only: np.ndarray  # [moments, splits]: the same in evaluation
  around_stacks: np.ndarray  # [moments, splits]: held once, all the while that the stacks run


def _graph_of(spec: RunSpec) -> Graph:
  """By the first way of tracing that the model takes. The last asks no more of it than training does."""
  config = spec.config
  length = config.data.max_target_length
  attention = attention_to_trace(config)

  def traced(rows: int, row_factor: int, attention: str) -> Graph:
    graph = Graph(record(spec, rows, row_factor, attention), length, config.model.emb_dim)
    if graph.has_opaque_kernel and is_part_name(config.compute.attention) and attention != FUSED:
      return traced(rows, row_factor, FUSED)  # a user's fused attention is taken to be like ours
    return graph

  prime = row_prime(spec.info, length)
  if not config.has_users_code:
    return traced(prime, prime, attention)

  rows = max(round(config.run.per_device_batch_size * spec.target.devices), 1)
  # A user's code may group rows, may insist on their real number, or may differentiate attention twice.
  for attempt in ((24 * prime, prime, attention), (rows, rows * length, attention)):
    with contextlib.suppress(TypeError, ValueError, AssertionError, ArithmeticError, IndexError, NotImplementedError):
      return traced(*attempt)
  return traced(rows, rows * length, "dot_product")


class Trace:
  """One model at one sequence length."""

  def __init__(self, spec: RunSpec) -> None:
    self._graph = _graph_of(spec)
    self.sides = self._graph.sides
    self._layer_calls = self._graph.recording.layer_calls
    self._layers = [Layer.of(self._graph.operations, call) for call in range(len(self._layer_calls))]
    self._costs: dict[tuple[Remat, bool, bool, bool], list[PartCosts]] = {}
    self._in_evaluation: dict[tuple[int, bool], np.ndarray] = {}
    self._outside: dict[bool, PartCosts] = {}

    arrays = (array for operation in self._graph.operations for array in (*operation.inputs, *operation.outputs))
    self.splits = list(dict.fromkeys([Split(), *(array.split for array in arrays)]))
    self._columns = {split: index for index, split in enumerate(self.splits)}

  def costs(
    self, remat: Remat, recomputes_experts: bool, fuses_into_matmuls: bool, is_unrolled: bool = False
  ) -> list[PartCosts]:
    """The part outside the stacks, and then a layer, or each block of a pattern, for each run of a stack."""
    key = (remat, recomputes_experts, fuses_into_matmuls, is_unrolled)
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
    rows = rows[np.argsort(-rows.sum(1), kind="stable")]
    kept = []
    while len(rows):
      kept.append(rows[0])
      rows = rows[(rows > rows[0]).any(1)]
    return np.array(kept)

  def _forward_only(self, forward: Sequence[Operation], results: Sequence[Array], fuses: bool) -> np.ndarray:
    fusion = Fusion(fuses)
    fusion.run(needed(forward, results), then_stores=results)
    return self._peaks([sizes for _, sizes in live_arrays(fusion.kernels, ())])

  def _layer(self, call: int, remat: Remat, recomputes_experts: bool, fuses: bool, is_unrolled: bool) -> PartCosts:
    layer = self._layers[call]
    kept, again = layer.under(remat, recomputes_experts, is_unrolled)
    on_device = [array for array in kept if array.name not in remat.on_host]

    first = Fusion(fuses)
    first.run(needed(layer.forward, [*layer.results, *kept]), then_stores=[*layer.results, *kept])
    second = Fusion(fuses)
    second.run(again)
    recomputing = len(second.kernels)
    second.run(layer.backward, then_stores=layer.gradients)
    moments = list(live_arrays(second.kernels, held_elsewhere={*on_device, *layer.shared}))

    if (call, fuses) not in self._in_evaluation:
      self._in_evaluation[call, fuses] = self._forward_only(layer.forward, layer.results, fuses)
    read = {array for operation in (*again, *layer.backward) for array in operation.inputs}
    return PartCosts(
      stack=self._layer_calls[call],
      work=work_of([*first.kernels, *second.kernels[recomputing:]]),
      forward=work_of(first.kernels),
      recomputation=work_of(second.kernels[:recomputing]),
      saved=self.vector(sizes_of(on_device)),
      saved_input=self.vector(sizes_of([array for array in on_device if array.name == LAYER_INPUT])),
      offloaded=self.vector(sizes_of([array for array in kept if array.name in remat.on_host])),
      recomputed=self.vector(moments[recomputing - 1][1] if recomputing else Counter()),
      working=self._peaks([sizes for _, sizes in moments]),
      in_attention=self._peaks([sizes for kernel, sizes in moments if kernel.operation.attention]),
      forward_only=self._in_evaluation[call, fuses],
      around_stacks=self._peaks([sizes_of([array for array in layer.shared if array in read])]),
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
        collapsed.append(Operation(Kind.LAYER, read_from(outside, run), read_from(run, outside), call, is_backward))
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
      work=work_of(fusion.kernels),
      forward=work_of([kernel for kernel in fusion.kernels if not kernel.operation.is_backward]),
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
