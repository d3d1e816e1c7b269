"""Mixtral: routed experts in every layer."""

from flax import nnx

from MaxText.config import Config
from MaxText.layers.block import Block
from MaxText.layers.env import Env
from MaxText.layers.router import Routing
from MaxText.models import parts


def stacks(config: Config, env: Env) -> list[parts.Layers]:
  keys = config.experts
  routing = Routing(keys.num_experts, keys.num_experts_per_tok, keys.load_balance_loss_weight)

  def layer(rngs: nnx.Rngs) -> Block:
    attention = parts.attention(config, env, rngs)
    return parts.block(config, env, attention, "MoeBlock_0", parts.experts(config, routing, env, rngs))

  return [parts.Layers("layers", config.model.num_layers, layer, has_loss=True)]
