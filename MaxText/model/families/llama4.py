"""Llama 4: attention in chunks between layers without RoPE, and experts in every layer or in every few."""

import math
from dataclasses import replace

import jax
from flax import nnx

from MaxText.config import nope
from MaxText.config.hf import intervals
from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.families.deepseek import RoutedAndSharedExperts
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.dropout import Dropout
from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.layers.rope import NO_ROPE
from MaxText.model.layers.stack import StackSpec
from MaxText.model.layers.tempered import Temperature, TemperedAttention
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL


def _attention(config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, has_rope: bool) -> TemperedAttention:
  """With RoPE it has chunks and any norms. Without, it sees the whole document, at any temperature."""
  keys = config.attention
  heads = parts.heads(config, scales_scores=True)
  temperature = Temperature(config["temperature_tuning_floor_scale"], config["temperature_tuning_scale"])
  return TemperedAttention(
    config.model.emb_dim,
    replace(heads, chunk=keys.chunk_attn_window_size) if has_rope else replace(heads, chunk=0, rope=NO_ROPE),
    ctx,
    rngs,
    normalizes=keys.use_qk_norm and has_rope,
    temperature=temperature if config["temperature_tuning"] and not has_rope else None,
    use_bias=keys.attention_bias,
  )


class Llama4Block(nnx.Module):
  def __init__(self, config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, has_rope: bool, has_experts: bool) -> None:
    self.has_experts = has_experts
    self.layout = ctx.layout
    self.dropout = Dropout()
    self.pre_self_attention_layer_norm = parts.norm(config, ctx)
    self.self_attention = _attention(config, ctx, rngs, has_rope)
    self.post_self_attention_layer_norm = parts.norm(config, ctx)
    if self.has_experts:
      routing = replace(parts.routing(config), score="sigmoid", scales_input=True)
      self.Llama4MoEBlock_0 = RoutedAndSharedExperts(config, ctx, rngs, routing)
    else:
      self.mlp = parts.mlp(config, ctx, rngs)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]."""
    normed = self.layout.constrain(self.pre_self_attention_layer_norm(x), RESIDUAL)
    with scope("self_attention"):
      attended = self.self_attention(normed, positions, segment_ids, cache)
    x = x + self.dropout(attended, "attention")

    normed = self.layout.constrain(self.post_self_attention_layer_norm(x), RESIDUAL)
    if self.has_experts:
      with scope("Llama4MoEBlock_0"):
        transformed, aux = self.Llama4MoEBlock_0(normed, segment_ids)
    else:
      with scope("mlp"):
        transformed = self.mlp(normed)
      aux = StepAux()
    x = x + self.dropout(transformed, "mlp")

    return self.layout.constrain(x, RESIDUAL), aux


def _expert_pattern(config: ModelConfig) -> list[bool]:
  """What the layers repeat: whether each has experts."""
  layers = config.model.num_layers
  with_experts = config["moe_layers"] or intervals.last_of_every(config["interleave_moe_layer_step"], layers)
  return intervals.shortest_period([index in with_experts for index in range(layers)])


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  """A cycle that the patterns of RoPE and of experts do not divide is lengthened until they do."""
  has_rope = config["no_rope_layers"] or nope.interval_pattern(config)
  has_experts = _expert_pattern(config)
  period = math.lcm(config.model.inhomogeneous_layer_cycle_interval, len(has_rope), len(has_experts))

  def make_block(index: int, rngs: nnx.Rngs) -> Llama4Block:
    return Llama4Block(config, ctx, rngs, bool(has_rope[index % len(has_rope)]), has_experts[index % len(has_experts)])

  return parts.patterned_stacks(config, period, make_block, has_aux_loss=any(has_experts))
