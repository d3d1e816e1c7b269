"""One device's share of a model, whatever the batch: of its weights, and of the arrays in its trace."""

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from MaxText.analysis.cost.trace.costs import PartCosts, Trace, trace_of
from MaxText.analysis.cost.trace.graph import Split
from MaxText.model.abilities import StackInfo
from MaxText.model.kernels.exchange import SLACK
from MaxText.model.layers.attention import Heads
from MaxText.model.layers.delta_net import DeltaHeads
from MaxText.model.layers.pipeline import Pipeline
from MaxText.model.layers.remat import LAYER_INPUT
from MaxText.sharding.layout import HIDDEN, QUERIES, RESIDUAL, Layout
from MaxText.sharding.rules import Axes, dividing_axes, joined, within, without
from MaxText.sharding.weights import WeightInfo
from MaxText.training.setup.quantization import travels_as_codes
from MaxText.training.setup.run_spec import RunSpec

FLOAT32_BYTES = 4
_LATENTS = ("mla_q", "mla_kv")
_EXPERTS = "exp"  # the logical name of the dimension that counts them


@functools.cache  # a search asks for each plan
def _itemsize(dtype: str) -> int:
  return np.dtype(dtype).itemsize


def compute_itemsize(spec: RunSpec) -> int:
  return _itemsize(spec.config.compute.dtype)


def has_experts(weight: WeightInfo) -> bool:
  return _EXPERTS in weight.logical_axes


def expert_count(weight: WeightInfo) -> int:
  return weight.shape[weight.logical_axes.index(_EXPERTS)]


def expert_axes(weight: WeightInfo, layout: Layout) -> Axes:
  """The mesh axes that share out a weight's experts."""
  return weight.dividing_axes(layout)[weight.logical_axes.index(_EXPERTS)] if has_experts(weight) else ()


@dataclass(frozen=True, kw_only=True)
class WeightShard:
  """A device's part of one weight. Sizes are in elements, over all of the weight's layers."""

  weight: WeightInfo
  stored: float  # at rest
  gathered: float  # while it is used
  stored_with_zero1: float  # the elements whose optimizer state it holds, if that is split over `data` too
  restacked: float  # while an interleaved pipeline takes its layers to their stages
  itemsize: float  # bytes of an element at rest
  travelling_itemsize: float  # as it is gathered: in the type of the matmuls, or still quantized
  optimizer_bytes_per_element: float
  storage_axes: Axes  # split it at rest, and are gathered for its use
  matmul_axes: Axes  # split its matmul
  expert_axes: Axes  # split its experts
  replica_axes: Axes  # split the tokens and not the weight
  work_shared_by: int  # devices, which each multiply the same tokens by a part of it
  sides: tuple[float, float]  # of its matrix on this device


@dataclass(frozen=True, kw_only=True)
class StackWorkload:
  """A run of like layers. Widths are elements for each of the device's tokens, in one layer."""

  name: str
  depth: int
  frozen_first: int  # unscanned layers before the model's first weight that trains, which have no backward pass
  shards: list[WeightShard]
  period: int  # blocks in a layer that is a pattern
  heads: Sequence[Heads]  # of each attention block in a layer
  delta_heads: Sequence[DeltaHeads]  # of each that has a Gated DeltaNet instead
  head_axes: Axes
  widths: dict[str, float]  # of the tensors that travel, by the names that remat policies have
  expert_axes: Axes
  in_use: float  # the elements of all of a layer's weights, gathered or not
  gathered_bytes: float  # of those that are gathered for their use, in their types at rest

  # The elements of one layer's weights, or of those of a pattern's largest block:
  gathered: float  # those that are gathered, without the experts'
  gathered_experts: float
  dequantized: float  # those that are quantized, and have to be widened for their use

  def width(self, *names: str) -> float:
    """Of these tensors together. A layer may lack some."""
    return sum(self.widths.get(name, 0) for name in names)


class Totals(NamedTuple):
  """Sums over a device's shards, in elements unless they say bytes."""

  stored_bytes: float
  saved_bytes: float  # those that a checkpoint holds
  saved_whole_bytes: float  # the same, of the model on all devices
  trained: float
  trained_bytes: float
  trained_whole: float  # of weights that are used as they are stored
  largest_trained: float  # of one weight
  gathered: float
  stacked_bytes: float  # stored of the stacks' weights, without the experts'
  stacked_expert_bytes: float
  restacked_bytes: float
  optimizer_bytes: float
  optimizer_bytes_with_zero1: float


def _stored_bytes(shards: Iterable[WeightShard]) -> float:
  return sum(shard.stored * shard.itemsize for shard in shards)


def _totals(shards: Sequence[WeightShard]) -> Totals:
  stacked = [shard for shard in shards if shard.weight.stack]
  saved = [shard for shard in shards if not shard.weight.is_base]
  return Totals(
    stored_bytes=_stored_bytes(shards),
    saved_bytes=_stored_bytes(saved),
    saved_whole_bytes=sum(shard.weight.bytes for shard in saved),
    trained=sum(shard.stored for shard in shards if shard.weight.trainable),
    trained_bytes=_stored_bytes(shard for shard in shards if shard.weight.trainable),
    trained_whole=sum(shard.stored for shard in shards if shard.weight.trainable and not shard.storage_axes),
    largest_trained=max((shard.stored for shard in shards if shard.weight.trainable), default=0),
    gathered=sum(shard.gathered for shard in shards),
    stacked_bytes=_stored_bytes(shard for shard in stacked if not has_experts(shard.weight)),
    stacked_expert_bytes=_stored_bytes(shard for shard in stacked if has_experts(shard.weight)),
    restacked_bytes=sum(shard.restacked * shard.itemsize for shard in shards),
    optimizer_bytes=sum(shard.stored * shard.optimizer_bytes_per_element for shard in shards),
    optimizer_bytes_with_zero1=sum(shard.stored_with_zero1 * shard.optimizer_bytes_per_element for shard in shards),
  )


class DeviceWorkload:
  """It depends on the model and the mesh only, so one serves for every batch and remat policy."""

  def __init__(self, spec: RunSpec) -> None:
    layout = spec.layout
    self.spec = spec
    self.stages = layout.sizes.get("stage", 1)
    self.token_axes = joined(layout.requested_axes(HIDDEN)[:2])
    self.residual_axes = without(joined(layout.requested_axes(RESIDUAL)), self.token_axes)

    self.shards = [self._shard(weight) for weight in spec.weights]
    self.stacks = [self._stack(stack) for stack in spec.stacks]
    self._exchanges_tokens = any(stack.expert_axes for stack in self.stacks)
    self.totals = _totals(self.shards)
    self.by_path = {shard.weight.path: shard for shard in self.shards}
    self.known: dict[Hashable, Any] = {}  # by `for_each_mesh`
    self.outside_stacks = [shard for shard in self.shards if not shard.weight.stack]

    # The table is the embedding or the head, whichever is larger on a device.
    vocab_size = spec.config.model.vocab_size
    tables = [shard for shard in self.outside_stacks if vocab_size in shard.weight.shape]
    self.table = max(tables or self.outside_stacks, key=lambda shard: shard.gathered)
    self.embedding = next((shard for shard in tables if shard.weight.role == "embedding"), self.table)
    self.head = next((shard for shard in tables if shard.weight.uses), self.table)
    self.emb_dim = spec.config.model.emb_dim if spec.stacks else min(self.table.weight.shape, default=1)

  def tokens(self, spec: RunSpec) -> float:
    """The tokens that a device sees in one accumulation step. A stage takes them through its own layers only."""
    sequences = spec.config.run.per_device_batch_size * spec.sequences_per_row * spec.target.devices
    return sequences * spec.config.data.max_target_length / spec.layout.size(self.token_axes)

  @functools.cached_property
  def second(self) -> "DeviceWorkload | None":
    """Of the model that only runs forward beside this one: a teacher, or DPO's reference."""
    if self.spec.teacher:
      return DeviceWorkload(self.spec.teacher)
    return self if self.spec.reference_weights else None

  @functools.cached_property
  def reference_bytes(self) -> float:
    """What that model holds on a device besides this one's weights."""
    return sum(weight.bytes_per_device(self.spec.layout) for weight in self.spec.reference_weights)

  @functools.cached_property
  def trace(self) -> Trace:
    return trace_of(self.spec)

  def parts(self, spec: RunSpec) -> list[PartCosts]:
    """The trace's part outside the stacks, and then its layers. Experts that exchange tokens always recompute."""
    fuses_into_matmuls = spec.target.platform == "tpu"
    return self.trace.costs(spec.remat, self._exchanges_tokens, fuses_into_matmuls, spec.unrolls_on_a_gpu)

  def stack(self, name: str) -> StackWorkload:
    return next(stack for stack in self.stacks if stack.name == name)

  def pipeline_of(self, spec: RunSpec, stack: str) -> Pipeline | None:
    """The pipeline that runs this stack. Only the last stack is in one."""
    return spec.pipeline if self.stages > 1 and stack == self.stacks[-1].name else None

  def share(self, split: Split) -> float:
    """A device's part of a traced array, for each of its tokens."""
    layout = self.spec.layout
    shard = self.by_path.get(split.weight)
    axes: Axes = ()
    if shard and shard.matmul_axes:
      weight = shard.weight
      dims = weight.dividing_axes(layout)
      side = (weight.input_dims if split.is_input else weight.output_dims) or range(len(dims))
      axes = within(joined([dims[dim] for dim in side]), shard.matmul_axes)
    if split.is_residual and not axes:
      axes = self.residual_axes

    is_exchanged = split.is_routed and self._exchanges_tokens
    return (SLACK if is_exchanged else 1) / layout.size(axes)

  @functools.cached_property
  def shares(self) -> np.ndarray:
    """[the trace's splits, 2]: what turns traced sizes into a device's for each of its tokens, and for any batch."""
    return np.array([(self.share(split), 0) if split.per_token else (0, 1) for split in self.trace.splits])

  def _sides(self, weight: WeightInfo, dims: Sequence[Axes], parallel_axes: Axes) -> tuple[float, float]:
    """The inputs and outputs of one layer's and one expert's matrix. Where it does not say, its first dimension is."""
    own = [dim for dim, name in enumerate(weight.logical_axes) if dim != weight.stacked_on and name != _EXPERTS]
    inputs = weight.input_dims or own[:1]
    shape = weight.unpacked_shape
    lengths = {dim: shape[dim] / self.spec.layout.size(within(dims[dim], parallel_axes)) for dim in own}
    outputs = [dim for dim in own if dim not in inputs]
    return math.prod(lengths[dim] for dim in inputs), math.prod(lengths[dim] for dim in outputs)

  def _restacked(self, weight: WeightInfo, dims: Sequence[Axes]) -> float:
    """The layers change stage by way of another dimension. If the stages divide none, each of them gets all layers."""
    if self.stages == 1 or not weight.stack:
      return 0
    layout = self.spec.layout
    lengths = [length // layout.size(without(axes, ("stage",))) for length, axes in zip(weight.shape, dims)]
    is_shared = any(length % self.stages == 0 for dim, length in enumerate(lengths) if dim != weight.stacked_on)
    return math.prod(lengths) * weight.per_byte / (self.stages if is_shared else 1)

  def _shard(self, weight: WeightInfo) -> WeightShard:
    layout = self.spec.layout
    dims = weight.dividing_axes(layout)
    all_axes = joined(dims)
    of_experts = expert_axes(weight, layout)
    storage_axes = within(without(all_axes, of_experts), self.token_axes)
    parallel_axes = without(all_axes, (*self.token_axes, "stage"))

    stored = weight.size / layout.size(all_axes)
    stored_with_zero1 = stored
    if "data" in self.token_axes and "data" not in all_axes:
      stored_with_zero1 = weight.size / layout.size(joined(layout.spread(dims, weight.shape, "data")))

    # Outside the pipeline, the stages share out the tokens too.
    splitting_tokens = (*self.token_axes, "stage") if self.stages > 1 else self.token_axes
    # A matrix that no axis splits still shares its work, as the residual stream is split.
    work_shared_by = layout.size(parallel_axes or self.residual_axes)
    itemsize = weight.dtype.itemsize / weight.per_byte
    is_rounded = self.spec.config.compute.quantization and travels_as_codes(weight, self.spec.pipeline)
    used_itemsize = 1 if is_rounded else compute_itemsize(self.spec)

    return WeightShard(
      weight=weight,
      stored=stored,
      gathered=stored * layout.size(storage_axes),
      stored_with_zero1=stored_with_zero1,
      restacked=self._restacked(weight, dims),
      itemsize=itemsize,
      travelling_itemsize=itemsize if weight.is_quantized else used_itemsize,
      optimizer_bytes_per_element=self.spec.optimizer_bytes_per_element(weight),
      storage_axes=storage_axes,
      matmul_axes=without(parallel_axes, of_experts),
      expert_axes=of_experts,
      replica_axes=without(splitting_tokens, all_axes),
      work_shared_by=work_shared_by,
      sides=self._sides(weight, dims, parallel_axes),
    )

  def _head_axes(self, heads: Heads | DeltaHeads) -> Axes:
    layout = self.spec.layout
    return dividing_axes(without(layout.requested_axes(QUERIES)[2], self.token_axes), heads.count, layout.sizes)

  def _attention_widths(self, heads: Heads) -> dict[str, float]:
    ways = self.spec.layout.size(self._head_axes(heads))
    query_heads = heads.count / ways
    kv_heads = max(heads.kv_count / ways, 1)
    return {
      "query_proj": query_heads * heads.qk_dim,
      "key_proj": kv_heads * heads.qk_dim,
      "value_proj": kv_heads * heads.v_dim,
      "context": query_heads * heads.v_dim,
    }

  def _frozen_first(self, shards: Sequence[WeightShard]) -> int:
    trained = [shard.weight for shard in self.shards if shard.weight.trainable]
    if any(weight.role in ("embedding", "positions") for weight in trained):
      return 0
    first = min((weight.blocks.start for weight in trained if weight.stack), default=0)
    layers = {shard.weight.layer_index for shard in shards}
    return len(layers - {None, *(shard.weight.layer_index for shard in shards if shard.weight.blocks.start >= first)})

  def _stack(self, stack: StackInfo) -> StackWorkload:
    emb_dim = self.spec.config.model.emb_dim
    shards = [shard for shard in self.shards if shard.weight.stack == stack.name]

    residual = emb_dim / self.spec.layout.size(self.residual_axes)
    widths = {LAYER_INPUT: residual}
    for block in stack.heads:
      for tensor, width in self._attention_widths(block).items():
        widths[tensor] = widths.get(tensor, 0) + width

    for shard in shards:
      if shard.weight.uses and shard.weight.produces in _LATENTS:
        widths[shard.weight.produces] = shard.sides[1]

    gathered = [shard for shard in shards if shard.storage_axes]
    mixers: list[Heads | DeltaHeads] = [*stack.delta_heads, *stack.heads]
    layers_here = stack.depth / self.stages

    def in_largest_block(shards: Iterable[WeightShard]) -> float:
      """The blocks of a pattern take turns, as layers do."""
      blocks = [0.0] * stack.period
      for shard in shards:
        blocks[shard.weight.blocks.start % stack.period] += shard.gathered
      return max(blocks) / layers_here

    return StackWorkload(
      name=stack.name,
      depth=stack.depth,
      frozen_first=self._frozen_first(shards),
      shards=shards,
      period=stack.period,
      heads=stack.heads,
      delta_heads=stack.delta_heads,
      head_axes=self._head_axes(mixers[-1]) if mixers else (),
      widths=widths,
      expert_axes=next((shard.expert_axes for shard in shards if shard.expert_axes), ()),
      gathered=in_largest_block(shard for shard in gathered if not has_experts(shard.weight)),
      in_use=sum(shard.gathered for shard in shards) / layers_here,
      dequantized=in_largest_block(shard for shard in shards if shard.weight.is_quantized),
      gathered_bytes=sum(shard.gathered * shard.itemsize for shard in gathered) / layers_here,
      gathered_experts=in_largest_block(shard for shard in gathered if has_experts(shard.weight)),
    )


Result = TypeVar("Result")


def for_each_mesh(
  depends_on: Callable[[RunSpec], Hashable],
) -> Callable[[Callable[[RunSpec, DeviceWorkload], Result]], Callable[[RunSpec, DeviceWorkload], Result]]:
  """Keeps a function's results in the workload, since a search asks for them with every batch.

  `depends_on` gives all that the function reads of the keys that the planner chooses, the mesh aside.
  """

  def decorate(function: Callable[[RunSpec, DeviceWorkload], Result]) -> Callable[[RunSpec, DeviceWorkload], Result]:
    @functools.wraps(function)
    def remembered(spec: RunSpec, workload: DeviceWorkload) -> Result:
      key = (function, depends_on(spec))
      if key not in workload.known:
        workload.known[key] = function(spec, workload)
      return workload.known[key]

    return remembered

  return decorate
