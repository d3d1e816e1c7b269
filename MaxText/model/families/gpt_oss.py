"""GPT-OSS: windowed and global layers in turn, attention sinks, and experts with biases and a clamped gate."""

import functools
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.config.sections.model import SLIDING
from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.dropout import Dropout
from MaxText.model.layers.kv_cache import LayerCache
from MaxText.model.layers.mlp import ACTIVATIONS
from MaxText.model.layers.moe import Experts
from MaxText.model.layers.stack import StackSpec
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import RESIDUAL


class ClampedExperts(Experts):
  """With the activations [sigmoid, linear], the hidden values are gate * sigmoid(alpha * gate) * (linear + 1)."""

  def __init__(self, *arguments: Any, alpha: float, limit: float, **options: Any) -> None:
    super().__init__(*arguments, **options)
    self.alpha = alpha
    self.limit = limit  # below 0, there is none

  def combine(self, activated: jax.Array, linear: jax.Array) -> jax.Array:
    gate = checkpoint_name(activated, "mlpwi_0")
    linear = checkpoint_name(linear, "mlpwi_1")
    if self.limit > 0:
      gate = jnp.minimum(gate, self.limit)
      linear = jnp.clip(linear, -self.limit, self.limit)

    of_gate, of_linear = (ACTIVATIONS[name] for name in self.activations)
    steeper = (gate.astype(jnp.float32) * self.alpha).astype(gate.dtype)  # alpha itself must not be rounded
    return gate * of_gate(steeper) * (of_linear(linear) + 1)


class GptOssLayer(nnx.Module):
  def __init__(self, config: ModelConfig, ctx: LayerContext, index: int, rngs: nnx.Rngs) -> None:
    window = config.attention.sliding_window_size if config.layer_types[index] == SLIDING else 0
    heads = replace(parts.heads(config, scales_scores=True), window=window)
    routing = replace(parts.routing(config), logit_bias=config.experts.routed_bias)
    experts = functools.partial(
      ClampedExperts,
      alpha=config["swiglu_alpha"],
      limit=config["mlp_activations_limit"],
      use_bias=config.model.mlp_bias,
    )

    self.layout = ctx.layout
    self.dropout = Dropout()
    self.pre_self_attention_layer_norm = parts.norm(config, ctx)
    self.GptOssAttention = parts.attention(config, ctx, rngs, heads)
    self.post_self_attention_layer_norm = parts.norm(config, ctx)
    self.GptOssMlp = parts.experts(config, ctx, rngs, routing, experts)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]."""
    normed = self.layout.constrain(self.pre_self_attention_layer_norm(x), RESIDUAL)
    with scope("GptOssAttention"):
      attended = self.GptOssAttention(normed, positions, segment_ids, cache)
    x = x + self.dropout(attended, "attention")

    normed = self.layout.constrain(self.post_self_attention_layer_norm(x), RESIDUAL)
    with scope("GptOssMlp"):
      routed, aux = self.GptOssMlp(normed, segment_ids)
    x = x + self.dropout(routed, "mlp")

    return self.layout.constrain(x, RESIDUAL), aux


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  make = functools.partial(GptOssLayer, config, ctx)
  return parts.patterned_stacks(config, len(config.layer_types), make, has_aux_loss=True)
