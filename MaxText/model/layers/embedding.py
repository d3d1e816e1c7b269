"""The token embedding."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.kernels.projection import gather_weight
from MaxText.model.layers.context import LayerContext
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import LOGITS, RESIDUAL, partition_spec, position
from MaxText.sharding.rules import without


class Embedding(nnx.Module):
  def __init__(self, vocab_size: int, emb_dim: int, tied: bool, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    self.ctx = ctx
    self.embedding = ctx.random({"vocab": vocab_size, "embed": emb_dim}, 1, rngs, jax.random.normal, uses=tied)

  @scope("token_embedder")
  def __call__(self, tokens: jax.Array) -> jax.Array:
    layout = self.ctx.layout
    batch, length = layout.dividing_axes(LOGITS[:2], tokens.shape)
    vocab, embed = layout.dividing_axes(self.embedding.logical_axes, self.embedding.shape)
    vocab = without(vocab, batch + length)

    def on_device(table: jax.Array, tokens: jax.Array) -> jax.Array:
      row = tokens - position(vocab) * len(table)
      # Through float32, so that the gradient of a frequent token is not summed in bfloat16.
      wide = gather_weight(table, embed, 1).astype(jnp.float32)
      return wide.at[row].get(mode="fill", fill_value=0, wrap_negative_indices=False).astype(table.dtype)[None]

    in_specs = (partition_spec(vocab, embed), partition_spec(batch, length))
    parts = layout.per_device(on_device, in_specs, partition_spec(vocab, batch, length))(
      self.ctx.cast(self.embedding), tokens
    )
    return layout.constrain(layout.by_tokens(parts.sum(0, dtype=parts.dtype)), RESIDUAL)
