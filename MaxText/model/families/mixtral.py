"""Mixtral: routed experts in every layer."""

from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model.families import parts
from MaxText.model.layers.block import Block
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.router import Routing


def stacks(config: ModelConfig, ctx: LayerContext) -> list[parts.StackSpec]:
  keys = config.experts
  routing = Routing(keys.num_experts, keys.num_experts_per_tok, keys.load_balance_loss_weight)

  def layer(rngs: nnx.Rngs) -> Block:
    attention = parts.attention(config, ctx, rngs)
    return parts.block(config, ctx, attention, "MoeBlock_0", parts.experts(config, routing, ctx, rngs))

  return [parts.StackSpec("layers", config.model.num_layers, layer, has_loss=True)]
