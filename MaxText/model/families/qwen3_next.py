"""Qwen3-Next: several blocks of Gated DeltaNet to each of gated attention, with routed experts and a shared one."""

import functools
from dataclasses import replace

import jax
from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.delta_net import DeltaHeads, GatedDeltaNet
from MaxText.model.layers.dropout import Dropout
from MaxText.model.layers.gated_attention import GatedAttention
from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.layers.linear import Linear
from MaxText.model.layers.stack import StackSpec
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL


def _delta_heads(config: ModelConfig) -> DeltaHeads:
  return DeltaHeads(
    count=config["gdn_num_value_heads"],
    key_count=config["gdn_num_key_heads"],
    key_dim=config["gdn_key_head_dim"],
    value_dim=config["gdn_value_head_dim"],
    taps=config["gdn_conv_kernel_dim"],
    chunk=config["gdn_chunk_size"],
    activation=config.model.mlp_activations[0],
    normalizes=config["use_qk_norm_in_gdn"],
  )


class ExpertsWithGatedShared(nnx.Module):
  """Routed experts beside an MLP that every token visits, and weighs by a sigmoid."""

  def __init__(self, config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    routing = parts.routing(config)
    if not config.experts.norm_topk_prob:
      routing = replace(routing, score="softmax")

    self.routed_experts = parts.experts(config, ctx, rngs, routing)
    self.shared_expert = parts.mlp(config, ctx, rngs)
    self.shared_expert_gate = Linear({"embed": config.model.emb_dim}, {"router_exp": 1}, ctx, rngs)

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. segment_ids: [batch, length]."""
    routed, aux = self.routed_experts(x, segment_ids)
    with scope("shared_expert"):
      return routed + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x), aux


class Qwen3NextBlock(nnx.Module):
  """Number `index` of the pattern, whose last has attention. In a family without experts, its MLP is dense."""

  def __init__(self, config: ModelConfig, ctx: LayerContext, index: int, rngs: nnx.Rngs) -> None:
    emb_dim = config.model.emb_dim
    self.layout = ctx.layout
    self.dropout = Dropout()
    self.attends = index + 1 == config.model.inhomogeneous_layer_cycle_interval

    self.pre_self_attention_layer_norm = parts.norm(config, ctx)
    if self.attends:
      heads = parts.heads(config, scales_scores=True)
      self.self_attention = GatedAttention(emb_dim, heads, ctx, rngs, config.attention.attention_bias)
    else:
      self.delta_net = GatedDeltaNet(emb_dim, _delta_heads(config), ctx, rngs)
    self.post_self_attention_layer_norm = parts.norm(config, ctx)
    self.mlp = ExpertsWithGatedShared(config, ctx, rngs) if config.has_experts else parts.mlp(config, ctx, rngs)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]."""
    normed = self.layout.constrain(self.pre_self_attention_layer_norm(x), RESIDUAL)
    mixer = "self_attention" if self.attends else "delta_net"
    with scope(mixer):
      mixed = getattr(self, mixer)(normed, positions, segment_ids, cache)
    x = x + self.dropout(mixed, "attention")

    normed = self.layout.constrain(self.post_self_attention_layer_norm(x), RESIDUAL)
    with scope("mlp"):
      if isinstance(self.mlp, ExpertsWithGatedShared):
        transformed, aux = self.mlp(normed, segment_ids)
      else:
        transformed, aux = self.mlp(normed), StepAux()
    x = x + self.dropout(transformed, "mlp")

    return self.layout.constrain(x, RESIDUAL), aux


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  make_block = functools.partial(Qwen3NextBlock, config, ctx)
  return parts.patterned_stacks(config, config.model.inhomogeneous_layer_cycle_interval, make_block, config.has_experts)
