"""GPT-2 and GPT-3: LayerNorm, a bias in every projection, and no RoPE, since the positions are learned."""

import functools
from dataclasses import replace

import jax
from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.layers.attention import GroupedQueryAttention
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.dropout import Dropout
from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.layers.mlp import MLP
from MaxText.model.layers.norm import LayerNorm
from MaxText.model.layers.rope import NO_ROPE
from MaxText.model.layers.stack import StackSpec
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL


class GptLayer(nnx.Module):
  def __init__(self, config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    model = config.model
    heads = replace(parts.heads(config, scales_scores=True), rope=NO_ROPE)

    self.layout = ctx.layout
    self.dropout = Dropout()
    self.pre_self_attention_norm = LayerNorm(model.emb_dim, ctx)
    self.self_attention = GroupedQueryAttention(model.emb_dim, heads, ctx, rngs, qkv_bias=True, out_bias=True)
    self.pre_ffw_norm = LayerNorm(model.emb_dim, ctx)
    self.mlp = MLP(model.emb_dim, model.widened(model.base_mlp_dim), model.mlp_activations, ctx, rngs, use_bias=True)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]."""
    normed = self.layout.constrain(self.pre_self_attention_norm(x), RESIDUAL)
    with scope("self_attention"):
      attended = self.self_attention(normed, positions, segment_ids, cache)
    x = x + self.dropout(attended, "attention")

    normed = self.layout.constrain(self.pre_ffw_norm(x), RESIDUAL)
    with scope("mlp"):
      transformed = self.mlp(normed)
    x = x + self.dropout(transformed, "mlp")

    return self.layout.constrain(x, RESIDUAL), StepAux()


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  return [StackSpec("layers", config.model.num_layers, functools.partial(GptLayer, config, ctx))]


def final_norm(config: ModelConfig, ctx: LayerContext) -> LayerNorm:
  """The embedding starts at variance 1. Where it makes the logits unscaled, a small scale starts them there too."""
  model = config.model
  is_unscaled = model.logits_via_embedding and not model.normalize_embedding_logits
  return LayerNorm(model.emb_dim, ctx, initial_scale=model.emb_dim**-0.5 if is_unscaled else 1)
