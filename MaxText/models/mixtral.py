"""Mixtral: routed experts in every layer."""

from flax import nnx

from MaxText.config import Config
from MaxText.layers.block import Block
from MaxText.layers.env import Env
from MaxText.layers.router import Routing
from MaxText.models import parts


def stacks(config: Config, env: Env) -> list[parts.Layers]:
  routing = Routing(config.experts.num_experts, config.experts.num_experts_per_tok)

  def layer(rngs: nnx.Rngs) -> Block:
    attention = parts.attention(config, env, rngs)
    return Block(config.model.emb_dim, attention, env, MoeBlock_0=parts.experts(config, routing, env, rngs))

  return [parts.Layers("layers", config.model.num_layers, layer, routed=True)]
