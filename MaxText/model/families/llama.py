"""Llama 2, Llama 3, Mistral and dense Qwen3: attention and a dense MLP in every layer."""

import functools

from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model.families import parts
from MaxText.model.layers.block import Block
from MaxText.model.layers.context import LayerContext


def dense_layer(config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs) -> Block:
  attention = parts.attention(config, ctx, rngs)
  return parts.block(config, ctx, attention, "mlp", parts.mlp(config, config.model.base_mlp_dim, ctx, rngs))


def stacks(config: ModelConfig, ctx: LayerContext) -> list[parts.StackSpec]:
  return [parts.StackSpec("layers", config.model.num_layers, functools.partial(dense_layer, config, ctx))]
