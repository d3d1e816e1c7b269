"""From any model's hidden states to logits and losses."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from MaxText.model.kernels.cross_entropy import Losses, LossOptions, Prediction, cross_entropy, losses
from MaxText.model.kernels.head_losses import Head
from MaxText.model.layers import mtp
from MaxText.model.layers.context import LayerContext
from MaxText.model.protocol import LanguageModel, StepAux
from MaxText.model.transformer import Transformer
from MaxText.sharding.activations import note, scope
from MaxText.sharding.layout import LOGITS, RESIDUAL
from MaxText.system.errors import UsageError

_PIECE_LENGTH = 256  # of each sequence, whose logits exist at once


def logits(model: LanguageModel, hidden: jax.Array) -> jax.Array:
  """hidden: [batch, length, embed]. Returns float32 [batch, length, vocab], soft-capped if the model is."""
  if isinstance(model, Transformer):
    return model.logits(hidden)
  return jnp.einsum("ble,ev->blv", hidden, model.output_matrix(), preferred_element_type=jnp.float32)


def token_log_probs(model: LanguageModel, hidden: jax.Array, targets: jax.Array) -> jax.Array:
  """The log-probability of each target, float32 [batch, length]. hidden: [batch, length, embed].

  It works through the length in pieces, and recomputes each for the backward pass, so all logits never exist at once.
  """
  if jnp.ndim(hidden) != 3 or jnp.shape(targets) != hidden.shape[:2]:
    raise UsageError(
      "token_log_probs takes hidden [batch, length, embed] and targets [batch, length], not "
      f"{list(jnp.shape(hidden))} and {list(jnp.shape(targets))}."
    )
  batch, length = targets.shape
  pieces = -(-length // _PIECE_LENGTH)

  def cut(array: jax.Array) -> jax.Array:
    """[batch, length, ...] to [pieces, batch, piece, ...]"""
    padding = [(0, 0), (0, -length % pieces)] + [(0, 0)] * (array.ndim - 2)
    return jnp.pad(array, padding).reshape(batch, pieces, -1, *array.shape[2:]).swapaxes(0, 1)

  @jax.checkpoint
  def of_piece(piece: tuple[jax.Array, jax.Array]) -> jax.Array:
    hidden, targets = piece
    log_probs = jax.nn.log_softmax(logits(model, hidden))
    # A sum works on a split vocabulary, where indexing would gather it.
    is_target = jax.nn.one_hot(targets, log_probs.shape[-1], dtype=bool)
    return jnp.where(is_target, log_probs, 0).sum(-1)

  with scope("loss"):
    by_piece = jax.lax.map(of_piece, (cut(hidden), cut(targets)))
    return by_piece.swapaxes(0, 1).reshape(batch, -1)[:, :length]


def _plain_head(model: LanguageModel, ctx: LayerContext, hidden: jax.Array) -> Head:
  """Of a model that has only the protocol's methods."""
  layout = ctx.layout
  hidden = layout.constrain(hidden, RESIDUAL).astype(ctx.dtype)
  matrix = model.output_matrix().astype(ctx.dtype)
  note((*hidden.shape[:2], matrix.shape[1]), jnp.dtype("float32"), LOGITS)

  # Taken to be stored as a built-in head is, so that its gradient is scattered and not summed whole.
  stored, _ = layout.dividing_axes(("embed", "vocab"), matrix.shape)
  options = LossOptions(
    ctx.backends.loss_piece_tokens, precision=ctx.precision, sums_online=ctx.backends.gpu is not None
  )
  return Head(hidden, matrix, stored, options, functools.partial(jnp.einsum, precision=ctx.precision))


def up_to_head(
  model: LanguageModel, ctx: LayerContext, fields: Mapping[str, jax.Array], keeps_order: bool = False
) -> tuple[Head, Mapping[str, jax.Array], StepAux]:
  """Runs all but the last product on a batch's fields, each [batch, length].

  Under context parallelism the tokens stay in their stored order, unless it `keeps_order`. The fields that it returns
  are in the head's order.
  """
  if isinstance(model, Transformer) and not keeps_order:
    fields = dict(zip(fields, model.in_stored_order(*fields.values())))
    embedded = model.embed(fields["inputs"], fields["positions"])
    hidden, aux = model.decoder(embedded, fields["positions"], fields["segment_ids"])
  else:
    hidden, aux = model.hidden(fields["inputs"], fields["positions"], fields["segment_ids"])
  with scope("loss"):
    return model.head(hidden) if isinstance(model, Transformer) else _plain_head(model, ctx, hidden), fields, aux


def losses_of(last: Head, predictions: Sequence[Prediction], ctx: LayerContext) -> Losses:
  """By the fused kernel, with this head's matrix."""
  with scope("loss"):
    return losses(predictions, last.w, last.stored, last.options, ctx.layout, last.einsum)


def predictions_ahead(
  model: Transformer, hidden: jax.Array, aux: StepAux, batch: Mapping[str, jax.Array], weight: jax.Array
) -> tuple[list[Prediction], StepAux]:
  """Runs the layers of multi-token prediction. The depths share a token's `weight`, and `aux` gets the layers' too.

  hidden: [batch, length, embed], in the stored order, as the predictions are. The batch's fields are in their own.
  """
  depths = range(1, len(model.decoder.prediction_stacks) + 1)
  ahead = [mtp.Ahead(*model.in_stored_order(*mtp.fields_ahead(batch, depth))) for depth in depths]
  positions, segment_ids = model.in_stored_order(batch["positions"], batch["segment_ids"])
  states, aux = model.hidden_ahead(hidden, aux, [fields.inputs for fields in ahead], positions, segment_ids)

  predictions = []
  for state, fields in zip(states, ahead):
    x = model.ctx.layout.by_tokens(state.astype(model.logit_dtype))
    predictions.append(Prediction(x, fields.targets, fields.loss_mask * (weight / len(depths))))
  return predictions, aux


def weighted_cross_entropy(
  model: LanguageModel,
  ctx: LayerContext,
  tokens: jax.Array,
  positions: jax.Array,
  segment_ids: jax.Array,
  targets: jax.Array,
  weights: jax.Array,
) -> tuple[jax.Array, StepAux]:
  """The weighted sum of the tokens' losses, by the fused kernel. Each array: [batch, length]."""
  if isinstance(model, Transformer):
    return model.cross_entropy(tokens, positions, segment_ids, targets, weights)

  hidden, aux = model.hidden(tokens, positions, segment_ids)
  with scope("loss"):
    last = _plain_head(model, ctx, hidden)
    return cross_entropy(last.x, last.w, targets, weights, last.stored, last.options, ctx.layout), aux
