"""OLMo 3: a norm after each branch and none before it, and one over all heads' queries and one over their keys."""

from dataclasses import replace

import jax
from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.layers.attention import Heads
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.dropout import Dropout
from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.layers.stack import StackSpec
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL


class Olmo3Layer(nnx.Module):
  def __init__(self, config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, heads: Heads) -> None:
    self.layout = ctx.layout
    self.dropout = Dropout()
    self.self_attention = parts.attention(config, ctx, rngs, replace(heads, share_norms=True))
    self.post_self_attention_layer_norm = parts.norm(config, ctx)
    self.mlp = parts.mlp(config, ctx, rngs)
    self.post_mlp_layer_norm = parts.norm(config, ctx)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]."""
    x = self.layout.constrain(x, RESIDUAL)
    with scope("self_attention"):
      attended = self.self_attention(x, positions, segment_ids, cache)
    x = x + self.dropout(self.post_self_attention_layer_norm(attended), "attention")

    x = self.layout.constrain(x, RESIDUAL)
    with scope("mlp"):
      transformed = self.mlp(x)
    x = x + self.dropout(self.post_mlp_layer_norm(transformed), "mlp")

    return self.layout.constrain(x, RESIDUAL), StepAux()


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  heads = parts.local_and_global_heads(config)
  return parts.patterned_stacks(config, len(heads), lambda index, rngs: Olmo3Layer(config, ctx, rngs, heads[index]))
