"""Multi-token prediction, as in DeepSeek-V3 (2024, section 2.2).

The model predicts token i + 1 at place i. The layer of depth k takes the hidden state of the depth before it and the
embedding of token i + k, and predicts token i + k + 1 with the model's own head.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.layers import pipeline
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.linear import Linear
from MaxText.model.layers.norm import RMSNorm
from MaxText.model.layers.pattern import blocks_of
from MaxText.model.layers.remat import Remat
from MaxText.model.layers.stack import SingleLayer, Stack, StackSpec
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import HIDDEN, RESIDUAL
from MaxText.sharding.weights import prediction_layer_name


class Ahead(NamedTuple):
  """What the layer of one depth reads and predicts at each place. Each array: [batch, length]."""

  inputs: jax.Array
  targets: jax.Array
  loss_mask: jax.Array


def fields_ahead(batch: Mapping[str, jax.Array], depth: int) -> Ahead:
  """The fields of the place that is `depth` further on in the same document. The tokens are in their own order.

  A document's last places have none. They get no loss, and read their own target, so that no other document shows.
  """

  def shifted(name: str) -> jax.Array:
    return jnp.pad(batch[name][:, depth:], ((0, 0), (0, depth)))

  segment_ids = batch["segment_ids"]
  is_within = (shifted("segment_ids") == segment_ids) & (segment_ids != 0)
  return Ahead(
    inputs=jnp.where(is_within, shifted("inputs"), batch["targets"]),
    targets=shifted("targets"),
    loss_mask=jnp.where(is_within, shifted("loss_mask"), 0),
  )


class PredictionLayer(nnx.Module):
  """The weights of one depth: a layer of the family, and what comes before and after it."""

  def __init__(self, emb_dim: int, spec: StackSpec, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    self.layout = ctx.layout
    self.embedding_norm = RMSNorm(emb_dim, ctx)
    self.hidden_norm = RMSNorm(emb_dim, ctx)
    # Split as an MLP's first matrix is, which leaves its result split as the residual stream is.
    self.projection = Linear({"embed": 2 * emb_dim}, {"mlp": emb_dim}, ctx, rngs)
    self.layer: Any = blocks_of(spec.make(rngs))[-1]  # of a pattern, only the last block
    self.final_norm = RMSNorm(emb_dim, ctx)

  def combined(self, hidden: jax.Array, embedded: jax.Array) -> jax.Array:
    """The input of `layer`. All three: [batch, length, embed]."""
    layout = self.layout

    def of_rows(hidden: jax.Array, embedded: jax.Array) -> tuple[jax.Array, tuple[()]]:
      # The paper writes the hidden state first, but the published weights take the embedding first.
      halves = [self.embedding_norm(embedded), self.hidden_norm(hidden)]
      tokens = layout.dividing_axes(HIDDEN[:2], hidden.shape[:2])
      both = jnp.concatenate([layout.constrain_to(half, *tokens) for half in halves], -1)  # [batch, length, 2 * embed]
      return layout.constrain(self.projection(both), RESIDUAL), ()

    x, _ = pipeline.beside(layout, of_rows, layout.constrain(hidden, RESIDUAL), embedded)
    return x

  @property
  def block_names(self) -> tuple[str, ...]:
    return self.layer.block_names if hasattr(self.layer, "place_in_block") else ("layer",)

  def place_in_block(self, keys: tuple[Any, ...]) -> tuple[int, tuple[Any, ...]]:
    """Which block a weight belongs to, and its path there. Those of `layer` have the paths of any other layer's."""
    if keys[0] != "layer":
      return 0, keys
    return self.layer.place_in_block(keys[1:]) if hasattr(self.layer, "place_in_block") else (0, keys[1:])


def build(
  owner: nnx.Module, depth: int, emb_dim: int, spec: StackSpec, remat: Remat, ctx: LayerContext, rngs: nnx.Rngs
) -> Stack:
  """Gives the owner the PredictionLayer of this depth, around a layer of `spec`. The Stack runs that inner layer."""
  stack = SingleLayer(
    name=prediction_layer_name(depth),
    depth=1,
    scan=False,
    scan_axis=0,
    remat=remat,
    call=lambda outer, *arguments: spec.call(outer.layer, *arguments),
    layout=ctx.layout,
  )
  stack.build(owner, lambda rngs: PredictionLayer(emb_dim, spec, ctx, rngs), rngs)
  return stack


def predict(
  owner: nnx.Module, stack: Stack, hidden: jax.Array, embedded: jax.Array, positions: jax.Array, segment_ids: jax.Array
) -> tuple[jax.Array, StepAux]:
  """The hidden state of this depth, after its last norm, from that of the one before. Each: [batch, length, embed]."""
  outer = getattr(owner, stack.name)
  with scope(stack.name):
    x = outer.combined(hidden, embedded)
    x, aux = stack(owner, x, positions, segment_ids)
    return outer.final_norm(x), aux
