"""DeepSeek-V2, DeepSeek-V3 and Kimi K2: a few dense layers, then routed and shared experts."""

import functools

from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model.families import llama, parts
from MaxText.model.layers.block import Block
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.moe import ExpertsWithShared
from MaxText.model.layers.router import Routing


def stacks(config: ModelConfig, ctx: LayerContext) -> list[parts.StackSpec]:
  keys = config.experts
  routing = Routing(
    keys.num_experts,
    keys.num_experts_per_tok,
    keys.load_balance_loss_weight,
    score=keys.routed_score_func,
    bias=keys.routed_bias,
    scale=keys.routed_scaling_factor,
    groups=max(keys.n_routing_groups, 0),
    best_groups=keys.topk_routing_group,
  )

  def moe_layer(rngs: nnx.Rngs) -> Block:
    attention = parts.attention(config, ctx, rngs)
    shared = parts.mlp(config, keys.shared_experts * keys.base_moe_mlp_dim, ctx, rngs) if keys.shared_experts else None
    experts = ExpertsWithShared(parts.experts(config, routing, ctx, rngs), shared)
    return parts.block(config, ctx, attention, "DeepSeekMoeBlock_0", experts)

  return [
    parts.StackSpec("dense_layers", keys.first_num_dense_layers, functools.partial(llama.dense_layer, config, ctx)),
    parts.StackSpec("moe_layers", config.model.num_layers - keys.first_num_dense_layers, moe_layer, has_loss=True),
  ]
