"""The embeddings of tokens, and of positions where those are learned."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.kernels.projection import gather_weight
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.dropout import Masks
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import LOGITS, RESIDUAL, partition_spec, position
from MaxText.sharding.rules import without
from MaxText.sharding.weights import Role


class Table(nnx.Module):
  """A learned vector for each id. Its rows are split over devices as a vocabulary's are."""

  def __init__(self, rows: int, emb_dim: int, role: Role, ctx: LayerContext, rngs: nnx.Rngs, uses: float = 0.0) -> None:
    self.ctx = ctx
    self.embedding = ctx.random({"vocab": rows, "embed": emb_dim}, 1, rngs, jax.random.normal, role=role, uses=uses)

  def vectors(self, ids: jax.Array) -> jax.Array:
    """ids: [batch, length]. Returns [batch, length, embed], with zeros for an id that has no row."""
    layout = self.ctx.layout
    batch, length = layout.dividing_axes(LOGITS[:2], ids.shape)
    vocab, embed = layout.dividing_axes(self.embedding.logical_axes, self.embedding.shape)
    vocab = without(vocab, batch + length)

    def look_up(table: jax.Array, ids: jax.Array) -> jax.Array:
      """On one device, with zeros for the ids that its part of the table lacks."""
      row = ids - position(vocab) * len(table)
      # Through float32, so that the gradient of a frequent token is not summed in bfloat16.
      wide = gather_weight(table, embed, 1).astype(jnp.float32)
      found = wide.at[row].get(mode="fill", fill_value=0, wrap_negative_indices=False)
      return found.astype(table.dtype)[None]

    in_specs = (partition_spec(vocab, embed), partition_spec(batch, length))
    sharded = layout.per_device(look_up, in_specs, partition_spec(vocab, batch, length))
    parts = sharded(self.ctx.cast(self.embedding), ids)  # [vocabulary shards, batch, length, embed]
    return layout.by_tokens(parts.sum(0, dtype=parts.dtype))


class Embedding(Table):
  def __init__(self, vocab_size: int, emb_dim: int, is_tied: bool, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    super().__init__(vocab_size, emb_dim, "embedding", ctx, rngs, uses=float(is_tied))
    self.microbatch_masks: Masks | None = None  # in a training step with dropout

  @scope("token_embedder")
  def __call__(self, tokens: jax.Array, added: jax.Array | None = None) -> jax.Array:
    """tokens: [batch, length]. Returns [batch, length, embed], the shape of what is `added` before dropout."""
    layout = self.ctx.layout
    x = self.vectors(tokens)
    if added is not None:
      x += added

    if masks := self.microbatch_masks:
      x = masks.in_stored_order(tokens.shape, layout).drop(x, masks.rate)
    return layout.constrain(x, RESIDUAL)
