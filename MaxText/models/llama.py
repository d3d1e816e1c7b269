"""Llama 2, Llama 3, Mistral and dense Qwen3: attention and a dense MLP in every layer."""

import functools

from flax import nnx

from MaxText.config import Config
from MaxText.layers.block import Block
from MaxText.layers.env import Env
from MaxText.models import parts


def dense_layer(config: Config, env: Env, rngs: nnx.Rngs) -> Block:
  attention = parts.attention(config, env, rngs)
  return parts.block(config, env, attention, "mlp", parts.mlp(config, config.model.base_mlp_dim, env, rngs))


def stacks(config: Config, env: Env) -> list[parts.Layers]:
  return [parts.Layers("layers", config.model.num_layers, functools.partial(dense_layer, config, env))]
