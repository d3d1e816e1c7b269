"""DeepSeek-V2, DeepSeek-V3 and Kimi K2: a few dense layers, then routed and shared experts."""

import functools
from dataclasses import replace

import jax
from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.families.llama2 import LlamaLayer
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.dropout import Dropout
from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.layers.router import Routing
from MaxText.model.layers.stack import StackSpec
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL


def usual_routing(config: ModelConfig) -> Routing:
  keys = config.experts
  return replace(
    parts.routing(config),
    score=keys.routed_score_func,
    bias=keys.routed_bias,
    scale=keys.routed_scaling_factor,
    groups=max(keys.n_routing_groups, 0),
    best_groups=keys.topk_routing_group,
  )


class RoutedAndSharedExperts(nnx.Module):
  """Routed experts beside an MLP that every token visits."""

  def __init__(self, config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, routing: Routing | None = None) -> None:
    keys = config.experts
    shared_width = keys.shared_experts * keys.base_moe_mlp_dim
    self.shared_experts = parts.mlp(config, ctx, rngs, shared_width) if shared_width else None
    self.MoeBlock_0 = parts.experts(config, ctx, rngs, routing or usual_routing(config))

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. segment_ids: [batch, length]."""
    routed, aux = self.MoeBlock_0(x, segment_ids)
    if self.shared_experts is None:
      return routed, aux
    with scope("shared_experts"):
      return routed + self.shared_experts(x), aux


class DeepSeekMoeLayer(nnx.Module):
  def __init__(
    self,
    config: ModelConfig,
    ctx: LayerContext,
    rngs: nnx.Rngs,
    routing: Routing | None = None,
    biases_out: bool = True,
  ) -> None:
    self.layout = ctx.layout
    self.dropout = Dropout()
    self.pre_self_attention_layer_norm = parts.norm(config, ctx)
    self.self_attention = parts.attention(config, ctx, rngs, biases_out=biases_out)
    self.post_self_attention_layer_norm = parts.norm(config, ctx)
    self.DeepSeekMoeBlock_0 = RoutedAndSharedExperts(config, ctx, rngs, routing)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]."""
    normed = self.layout.constrain(self.pre_self_attention_layer_norm(x), RESIDUAL)
    with scope("self_attention"):
      attended = self.self_attention(normed, positions, segment_ids, cache)
    x = x + self.dropout(attended, "attention")

    normed = self.layout.constrain(self.post_self_attention_layer_norm(x), RESIDUAL)
    with scope("DeepSeekMoeBlock_0"):
      routed, aux = self.DeepSeekMoeBlock_0(normed, segment_ids)
    x = x + self.dropout(routed, "mlp")

    return self.layout.constrain(x, RESIDUAL), aux


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  dense_depth = config.experts.first_num_dense_layers
  moe_depth = config.model.num_layers - dense_depth
  return [
    StackSpec("dense_layers", dense_depth, functools.partial(LlamaLayer, config, ctx)),
    StackSpec("moe_layers", moe_depth, functools.partial(DeepSeekMoeLayer, config, ctx), has_aux_loss=True),
  ]
