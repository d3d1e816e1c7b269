"""One device's share of a model, whatever the batch: read from the weights' records, the layers and the layout."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from MaxText.model.layers.attention import Heads
from MaxText.sharding.layout import HIDDEN, QUERIES, RESIDUAL
from MaxText.sharding.rules import Axes, dividing_axes, within, without
from MaxText.sharding.weights import WeightInfo
from MaxText.training.setup.run_spec import RunSpec

OTHER = ""  # the result of a matmul that no remat policy can keep


class WeightShard(NamedTuple):
  """A device's part of one weight. Sizes are in elements, over all of the weight's layers."""

  weight: WeightInfo
  stack: str  # empty outside the layers
  shard: float
  moment_shard: float
  stored: Axes  # split it at rest, and are gathered for its use
  parallel: Axes  # split its matmul
  owners: Axes  # split its experts
  copies: Axes  # split the tokens and not the weight
  gathered: float
  result: str  # the name that remat policies have for what its matmul gives
  flops: float  # for each of the device's tokens, forward
  sides: tuple[float, float]  # of its matrix on this device


@dataclass(frozen=True)
class StackWorkload:
  """A run of like layers. Widths are elements for each of the device's tokens, in one layer."""

  depth: int
  parts: list[WeightShard]
  heads: list[Heads]
  head_axes: Axes
  widths: dict[str, float]  # by the names that remat policies have
  routed: float  # the part of mlpwi_0 and mlpwi_1 together that is in routed experts
  owners: Axes

  def keeps(self, name: str) -> float:
    """Experts that exchange tokens always recompute."""
    return self.widths.get(name, 0) - (self.routed / 2 if self.owners and name.startswith("mlpwi") else 0)


def _result(weight: WeightInfo) -> str:
  names = [name for dim, name in enumerate(weight.logical_axes) if dim != weight.stacked_on and name != "exp"]
  if len(names) < 2:
    return OTHER
  by_output = {"q_heads": "query_proj", "kv_heads": "key_proj", "q_lora_up_proj": "mla_q", "kv_lora_up_proj": "mla_kv"}
  if names[1] == "mlp":
    return "mlpwi_1" if "wi_1" in weight.keys else "mlpwi_0"
  if "value" in weight.keys:
    return "value_proj"
  return by_output.get(names[1] or "") or {"heads": "out_proj", "mlp": "mlpwo"}.get(names[0] or "", OTHER)


class DeviceWorkload:
  def __init__(self, spec: RunSpec) -> None:
    layout, self._plan = spec.layout, spec
    self.token_axes = sum(layout.requested_axes(HIDDEN)[:2], ())
    self.stages = layout.sizes.get("stage", 1)
    self.residual_axes = without(sum(layout.requested_axes(RESIDUAL), ()), self.token_axes)
    self.parts = [self._part(weight) for weight in spec.weights]
    self.stacks = list(self._stacks())
    self.ends = [part for part in self.parts if not part.stack]

  def _part(self, weight: WeightInfo) -> WeightShard:
    spec, layout = self._plan, self._plan.layout
    dims, stacks = weight.dividing_axes(layout), [stack.name for stack in spec.model.decoder.stacks]
    stack = next((name for name in stacks if str(weight.keys[1]).rstrip("_0123456789") == name), "")
    owners = sum((axes for name, axes in zip(weight.logical_axes, dims) if name == "exp"), ())
    every = sum(dims, ())
    stored, parallel = within(without(every, owners), self.token_axes), without(every, (*self.token_axes, "stage"))
    shard = weight.size / layout.size(every)
    lengths = [
      length / layout.size(within(axes, parallel))
      for dim, (name, length, axes) in enumerate(zip(weight.logical_axes, weight.shape, dims))
      if dim != weight.stacked_on and name != "exp"
    ]
    # A matrix that no axis splits still shares its work, as the residual stream is split.
    ways = layout.size(parallel or self.residual_axes)
    return WeightShard(
      weight,
      stack,
      shard,
      weight.size / layout.size(sum(layout.spread(dims, weight.shape, "data"), ()))
      if "data" in self.token_axes and "data" not in every
      else shard,
      stored,
      without(parallel, owners),
      owners,
      without(self.token_axes if "stage" in every or self.stages == 1 else (*self.token_axes, "stage"), every),
      shard * layout.size(stored),
      _result(weight),
      2 * weight.size * weight.uses / ways,
      (lengths[0], lengths[1]) if len(lengths) == 2 else (max(lengths, default=1),) * 2,
    )

  def _stacks(self) -> Iterator[StackWorkload]:
    layout, emb = self._plan.layout, self._plan.config.model.emb_dim
    for stack, heads in zip(self._plan.model.decoder.stacks, self._plan.heads_by_stack):
      parts = [part for part in self.parts if part.stack == stack.name]
      residual, head_axes = emb / layout.size(self.residual_axes), Axes()
      widths = Counter[str]({"decoder_layer_input": residual, "out_proj": residual * len(heads)})
      for one in heads:
        head_axes = dividing_axes(without(layout.requested_axes(QUERIES)[2], self.token_axes), one.count, layout.sizes)
        count, kv_count = one.count / layout.size(head_axes), max(one.kv_count / layout.size(head_axes), 1)
        sizes = count * one.qk_dim, kv_count * one.qk_dim, kv_count * one.v_dim, count * one.v_dim
        widths.update(dict(zip(("query_proj", "key_proj", "value_proj", "context"), sizes)))
      routed = 0.0
      for part in parts:
        if part.result.startswith(("mlpwi", "mla_")):
          width = part.sides[1] if part.result.startswith("mla_") else part.flops / (2 * emb * stack.depth)
          widths[part.result] = width + widths[part.result] * part.result.startswith("mlpwi")  # type: ignore[assignment]
          routed += width * ("exp" in part.weight.logical_axes)
      owners = next((part.owners for part in parts if part.owners), ())
      yield StackWorkload(stack.depth, parts, heads, head_axes, dict(widths), routed, owners)

  def tokens(self, spec: RunSpec) -> float:
    """That a device sees in one pass. A stage takes them through its own layers only."""
    config = spec.config
    rows = config.run.per_device_batch_size * spec.target.devices
    return rows * config.data.max_target_length / spec.layout.size(self.token_axes)
