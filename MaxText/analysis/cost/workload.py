"""One device's share of a model, whatever the batch. It is read from the weights' records, the stacks and the layout.

Activations are known only in the stacks' built-in layers and at the head. A user's whole model has no stacks.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from MaxText.model.layers.attention import Heads
from MaxText.sharding.layout import HIDDEN, QUERIES, RESIDUAL, Layout
from MaxText.sharding.rules import Axes, dividing_axes, joined, within, without
from MaxText.sharding.weights import WeightInfo
from MaxText.training.setup.run_spec import RunSpec

LAYER_INPUT = "decoder_layer_input"
MLP_INPUTS = ("mlpwi_0", "mlpwi_1")
_LATENTS = ("mla_q", "mla_kv")
_EXPERTS = "exp"  # the logical name of the dimension that counts them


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
  optimizer_bytes_per_element: float
  storage_axes: Axes  # split it at rest, and are gathered for its use
  matmul_axes: Axes  # split its matmul
  expert_axes: Axes  # split its experts
  replica_axes: Axes  # split the tokens and not the weight
  flops: float  # for each of the device's tokens, forward
  sides: tuple[float, float]  # of its matrix on this device


@dataclass(frozen=True, kw_only=True)
class StackWorkload:
  """A run of like layers. Widths are elements for each of the device's tokens, in one layer."""

  name: str
  depth: int
  shards: list[WeightShard]
  heads: Sequence[Heads]  # of each attention block in a layer
  head_axes: Axes
  widths: dict[str, float]  # by the names that remat policies have
  routed_width: float  # the part of mlpwi_0 and mlpwi_1 together that is in routed experts
  expert_axes: Axes

  def width(self, *names: str) -> float:
    """Of these tensors together. A layer may lack some."""
    return sum(self.widths.get(name, 0) for name in names)

  def kept_width(self, name: str) -> float:
    """What a policy that keeps this tensor holds of it. Experts that exchange tokens always recompute."""
    if self.expert_axes and name in MLP_INPUTS:
      return self.width(name) - self.routed_width / 2
    return self.width(name)


class DeviceWorkload:
  """It depends on the model and the mesh only, so one serves for every batch and remat policy."""

  def __init__(self, spec: RunSpec) -> None:
    layout = spec.layout
    self._spec = spec
    self.stages = layout.sizes.get("stage", 1)
    self.token_axes = joined(layout.requested_axes(HIDDEN)[:2])
    self.residual_axes = without(joined(layout.requested_axes(RESIDUAL)), self.token_axes)

    self.shards = [self._shard(weight) for weight in spec.weights]
    self.stacks = [self._stack(stack.name, stack.depth, stack.heads) for stack in spec.stacks]
    self.outside_stacks = [shard for shard in self.shards if not shard.weight.stack]

    # The table is the embedding or the head, whichever is larger on a device.
    vocab_size = spec.config.model.vocab_size
    tables = [shard for shard in self.outside_stacks if vocab_size in shard.weight.shape]
    self.table = max(tables or self.outside_stacks, key=lambda shard: shard.gathered)
    self.emb_dim = spec.config.model.emb_dim if spec.stacks else min(self.table.weight.shape, default=1)

  def tokens(self, spec: RunSpec) -> float:
    """The tokens that a device sees in one accumulation step. A stage takes them through its own layers only."""
    sequences = spec.config.run.per_device_batch_size * spec.target.devices
    return sequences * spec.config.data.max_target_length / spec.layout.size(self.token_axes)

  def _sides(self, weight: WeightInfo, dims: Sequence[Axes], parallel_axes: Axes) -> tuple[float, float]:
    """The sides of one layer's and one expert's matrix. With more than two dimensions, both count as the longest."""
    lengths = [
      weight.shape[dim] / self._spec.layout.size(within(dims[dim], parallel_axes))
      for dim, name in enumerate(weight.logical_axes)
      if dim != weight.stacked_on and name != _EXPERTS
    ]
    if len(lengths) == 2:
      return lengths[0], lengths[1]
    longest = max(lengths, default=1)
    return longest, longest

  def _shard(self, weight: WeightInfo) -> WeightShard:
    layout = self._spec.layout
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

    return WeightShard(
      weight=weight,
      stored=stored,
      gathered=stored * layout.size(storage_axes),
      stored_with_zero1=stored_with_zero1,
      optimizer_bytes_per_element=self._spec.optimizer_bytes_per_element(weight),
      storage_axes=storage_axes,
      matmul_axes=without(parallel_axes, of_experts),
      expert_axes=of_experts,
      replica_axes=without(splitting_tokens, all_axes),
      flops=2 * weight.size * weight.uses / work_shared_by,
      sides=self._sides(weight, dims, parallel_axes),
    )

  def _head_axes(self, heads: Heads) -> Axes:
    layout = self._spec.layout
    return dividing_axes(without(layout.requested_axes(QUERIES)[2], self.token_axes), heads.count, layout.sizes)

  def _attention_widths(self, heads: Heads) -> dict[str, float]:
    ways = self._spec.layout.size(self._head_axes(heads))
    query_heads = heads.count / ways
    kv_heads = max(heads.kv_count / ways, 1)
    return {
      "query_proj": query_heads * heads.qk_dim,
      "key_proj": kv_heads * heads.qk_dim,
      "value_proj": kv_heads * heads.v_dim,
      "context": query_heads * heads.v_dim,
    }

  def _stack(self, name: str, depth: int, heads: Sequence[Heads]) -> StackWorkload:
    emb_dim = self._spec.config.model.emb_dim
    shards = [shard for shard in self.shards if shard.weight.stack == name]

    residual = emb_dim / self._spec.layout.size(self.residual_axes)
    widths = {LAYER_INPUT: residual, "out_proj": residual * len(heads)}
    for block in heads:
      for tensor, width in self._attention_widths(block).items():
        widths[tensor] = widths.get(tensor, 0) + width

    routed_width = 0.0
    for shard in shards:
      tensor = shard.weight.produces
      if shard.flops and tensor in _LATENTS:
        widths[tensor] = shard.sides[1]
      elif shard.flops and tensor in MLP_INPUTS:
        width = shard.flops / (2 * emb_dim * depth)  # counts only the experts that a token visits
        widths[tensor] = widths.get(tensor, 0) + width
        if has_experts(shard.weight):
          routed_width += width

    return StackWorkload(
      name=name,
      depth=depth,
      shards=shards,
      heads=heads,
      head_axes=self._head_axes(heads[-1]) if heads else (),
      widths=widths,
      routed_width=routed_width,
      expert_axes=next((shard.expert_axes for shard in shards if shard.expert_axes), ()),
    )
