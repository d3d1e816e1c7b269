"""The decoder-only model around a family's layers: embedding, stacks, norm and head."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from MaxText.config.views import ModelConfig
from MaxText.model import placement
from MaxText.model.kernels.attention.context import balanced_order
from MaxText.model.kernels.attention.masks import soft_cap
from MaxText.model.kernels.cross_entropy import LossOptions, cross_entropy
from MaxText.model.kernels.head_losses import Head
from MaxText.model.layers import mtp
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.embedding import Embedding, Table
from MaxText.model.layers.linear import Linear
from MaxText.model.layers.moe import Experts
from MaxText.model.layers.pattern import Pattern, blocks_of
from MaxText.model.layers.pipeline import Pipeline
from MaxText.model.layers.remat import Remat
from MaxText.model.layers.stack import FlatStack, SingleLayer, Stack, StackSpec
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import note, scope
from MaxText.sharding.layout import LOGITS, RESIDUAL
from MaxText.sharding.weights import WeightInfo, annotate, info_of
from MaxText.system.errors import UsageError

MakeNorm = Callable[[ModelConfig, LayerContext], Any]  # gives the module that follows the last layer


def _stack(
  config: ModelConfig, spec: StackSpec, first_block: int, remat: Remat, pipeline: Pipeline | None, ctx: LayerContext
) -> Stack:
  """Stored as in MaxText's checkpoints, where a remainder has no dimension for its one layer."""
  scan = config.model.scan_layers
  kind: Callable[..., Stack] = Stack
  if spec.period and not scan:
    kind = functools.partial(FlatStack, period=spec.period, first_block=first_block)
  elif spec.is_remainder:
    kind = SingleLayer
  return kind(
    name=spec.name,
    depth=spec.depth,
    scan=scan and not spec.is_remainder,
    scan_axis=config.model.param_scan_axis,
    remat=remat.keeping_inputs() if spec.period > 1 else remat,
    call=spec.call,
    layout=ctx.layout,
    pipeline=pipeline,
    unrolled=spec.depth <= ctx.backends.unrolls_up_to and not remat.enabled,
  )


def _has_aux_losses(spec: StackSpec, layer: nnx.Module) -> list[bool]:
  """For each block of a layer, whether it counts in their mean. In a pattern, only those with experts do."""
  if not (spec.has_aux_loss and isinstance(layer, Pattern)):
    return [spec.has_aux_loss]
  return [any(isinstance(part, Experts) for _, part in nnx.iter_modules(block)) for block in blocks_of(layer)]


class Decoder(nnx.Module):
  """The stacks of layers and the final norm.

  An untied head is stored here too, as in MaxText's checkpoints, and so are any learned positions and the
  layers of multi-token prediction.
  """

  def __init__(
    self, config: ModelConfig, specs: Sequence[StackSpec], make_norm: MakeNorm, ctx: LayerContext, rngs: nnx.Rngs
  ) -> None:
    model = config.model
    remat = Remat.named(config.remat.remat_policy, config.remat.model_dump(exclude={"remat_policy"}))
    specs = [spec for spec in specs if spec.depth]
    main = ([spec for spec in specs if not spec.is_remainder] or specs)[-1]
    self.main_stack = main.name  # which a pipeline takes, and multi-token prediction continues

    stacks = []
    losses = {}
    first_block = 0
    for spec in specs:
      stack = _stack(config, spec, first_block, remat, ctx.pipeline if spec is main else None, ctx)
      stack.build(self, spec.make, rngs)
      stacks.append(stack)
      losses[spec.name] = _has_aux_losses(spec, stack.layer(self))
      first_block += spec.depth * spec.period
    self.stacks = tuple(stacks)
    self.layers_with_aux_loss = sum(spec.depth * sum(losses[spec.name]) for spec in specs)

    self.decoder_norm = make_norm(config, ctx)
    if not model.logits_via_embedding:
      self.logits_dense = Linear({"embed": model.emb_dim}, {"vocab": model.vocab_size}, ctx, rngs, role="head")
    if model.learns_positions:
      self.position_embedder = Table(model.trainable_position_size, model.emb_dim, "positions", ctx, rngs)

    # Drawn last, so that all other weights start as they would without them.
    depths = range(1, config.mtp.mtp_num_layers + 1)
    self.prediction_stacks = tuple(mtp.build(self, depth, model.emb_dim, main, remat, ctx, rngs) for depth in depths)
    self.predictions_with_aux_loss = len(depths) if losses[main.name][-1] else 0

  def __call__(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, StepAux]:
    """x: [batch, length, embed]. The auxiliary loss is the layers' mean, and each metric is [layers, ...]."""
    loss = jnp.zeros(())
    metrics: dict[str, jax.Array] = {}
    for stack in self.stacks:
      x, aux = stack(self, x, positions, segment_ids)
      loss += jnp.sum(aux.loss)
      metrics |= aux.metrics

    with scope("decoder_norm"):
      return self.decoder_norm(x), StepAux(loss / max(self.layers_with_aux_loss, 1), metrics)


class Transformer(nnx.Module):
  """Every built-in family, and a user's block, as a LanguageModel."""

  def __init__(
    self, config: ModelConfig, specs: Sequence[StackSpec], make_norm: MakeNorm, ctx: LayerContext, rngs: nnx.Rngs
  ) -> None:
    model = config.model
    self.ctx = ctx
    self.sections = config.sections  # so that `fit` can tell whether it is given the same model
    self.has_users_layers = model.is_custom
    self.learns_positions = model.learns_positions
    self.is_tied = model.logits_via_embedding
    self.logit_scale = model.emb_dim**-0.5 if self.is_tied and model.normalize_embedding_logits else 1.0
    self.logit_dtype = "float32" if config.compute.logits_dot_in_fp32 else ctx.dtype
    self.loss_options = LossOptions(
      piece_tokens=ctx.backends.loss_piece_tokens,
      least_pieces=config.compute.num_vocab_tiling,
      soft_cap=model.final_logits_soft_cap,
      precision=ctx.precision,
      gathers_as_table=self.is_tied and ctx.backends.gpu is not None,
      sums_online=ctx.backends.gpu is not None,
    )

    self.token_embedder = Embedding(model.vocab_size, model.emb_dim, self.is_tied, ctx, rngs)
    self.decoder = Decoder(config, specs, make_norm, ctx, rngs)
    prediction_norms = [getattr(self.decoder, stack.name).final_norm for stack in self.decoder.prediction_stacks]
    if self.is_tied:
      annotate([self.decoder.decoder_norm, *prediction_norms], logit_scale=self.logit_scale)
    if prediction_norms:
      self._head.set_metadata(uses=1.0 + len(prediction_norms))

  def embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
    """The first layer's input, [batch, length, embed]. Each argument: [batch, length]."""
    if not self.learns_positions:
      return self.token_embedder(tokens)
    with scope("position_embedder"):
      of_positions = self.decoder.position_embedder.vectors(positions)
    return self.token_embedder(tokens, of_positions)

  def hidden(self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, StepAux]:
    """Each argument: [batch, length]. Returns [batch, length, embed]."""
    tokens, positions, segment_ids = self.in_stored_order(tokens, positions, segment_ids)
    x, aux = self.decoder(self.embed(tokens, positions), positions, segment_ids)
    order = balanced_order(self.ctx.layout, tokens.shape[1])
    return (x if order is None else x[:, np.argsort(order)]), aux

  def hidden_ahead(
    self, hidden: jax.Array, aux: StepAux, tokens: Sequence[jax.Array], positions: jax.Array, segment_ids: jax.Array
  ) -> tuple[list[jax.Array], StepAux]:
    """The hidden states of each layer of multi-token prediction, from the decoder's; and its StepAux with theirs.

    `tokens` has each layer's, [batch, length]. All arrays are in the stored order.
    """
    decoder = self.decoder
    loss = aux.loss * max(decoder.layers_with_aux_loss, 1)
    metrics = dict(aux.metrics)
    states = []
    for stack, ahead in zip(decoder.prediction_stacks, tokens, strict=True):
      hidden, of_layer = mtp.predict(decoder, stack, hidden, self.token_embedder(ahead), positions, segment_ids)
      states.append(hidden)
      loss += jnp.sum(of_layer.loss)
      metrics |= of_layer.metrics

    layers = decoder.layers_with_aux_loss + decoder.predictions_with_aux_loss
    return states, StepAux(loss / max(layers, 1), metrics)

  def output_matrix(self) -> jax.Array:
    """[embed, vocab]"""
    weight = self._head[...]
    matrix = weight.T * self.logit_scale if self.is_tied else weight
    return matrix.astype(self.logit_dtype)

  def logits(self, x: jax.Array) -> jax.Array:
    """x: [batch, length, embed]. Returns float32 [batch, length, vocab]."""
    equation = "ble,ve->blv" if self.is_tied else "ble,ev->blv"
    matrix = self._head[...].astype(self.logit_dtype)
    logits = self.ctx.matmuls.einsum(equation, x, matrix, info_of(self._head), preferred_element_type=jnp.float32)
    logits = soft_cap(logits * self.logit_scale, self.loss_options.soft_cap)
    return self.ctx.layout.constrain(logits, LOGITS)

  def cross_entropy(
    self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array, targets: jax.Array, weights: jax.Array
  ) -> tuple[jax.Array, StepAux]:
    """The weighted sum of the tokens' losses. Each argument: [batch, length]. The tokens stay in their stored order."""
    tokens, positions, segment_ids, targets, weights = self.in_stored_order(
      tokens, positions, segment_ids, targets, weights
    )
    x, aux = self.decoder(self.embed(tokens, positions), positions, segment_ids)

    with scope("loss"):
      x, matrix, stored, options, einsum = self.head(x)
      return cross_entropy(x, matrix, targets, weights, stored, options, self.ctx.layout, einsum), aux

  def head(self, x: jax.Array) -> Head:
    """The operands of the last product, for a loss that works in pieces. x: [batch, length, embed]"""
    layout = self.ctx.layout
    matrix = self.output_matrix()
    embed_dim = 1 if self.is_tied else 0
    stored = layout.dividing_axes(self._head.logical_axes, self._head.shape)[embed_dim]
    note((*x.shape[:2], matrix.shape[1]), jnp.dtype("float32"), LOGITS)  # split so, though never all held at once

    einsum = functools.partial(self.ctx.matmuls.einsum, info=info_of(self._head))
    return Head(layout.by_tokens(x.astype(matrix.dtype)), matrix, stored, self.loss_options, einsum)

  def __call__(
    self, tokens: ArrayLike, positions: ArrayLike | None = None, segment_ids: ArrayLike | None = None
  ) -> jax.Array:
    """Float32 logits [batch, length, vocab]. By default each row is one document that starts at position 0."""
    tokens = jnp.asarray(tokens)
    _check_tokens(tokens, vocab_size=self.token_embedder.embedding.shape[0])
    positions = np.arange(tokens.shape[1]) if positions is None else positions
    if self.learns_positions:
      _check_positions(positions, table_size=self.decoder.position_embedder.embedding.shape[0])
    segment_ids = 1 if segment_ids is None else segment_ids
    fields = [jnp.broadcast_to(jnp.asarray(field), tokens.shape) for field in (tokens, positions, segment_ids)]
    return self._compiled_logits(*[field.astype(jnp.int32) for field in fields])

  def place_weights(self, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
    """Tells each weight of the layers where among them it lies. `describe` calls this."""
    return placement.place_weights(weights, self.decoder, self.decoder.stacks, self.decoder.prediction_stacks)

  @jax.jit
  def _compiled_logits(self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
    x, _ = self.hidden(tokens, positions, segment_ids)
    return self.logits(x)

  @property
  def _head(self) -> nnx.Param:
    return self.token_embedder.embedding if self.is_tied else self.decoder.logits_dense.kernel

  def in_stored_order(self, *fields: jax.Array) -> list[jax.Array]:
    """Reorders arrays [batch, length] so that context parallelism gives every device the same causal work."""
    layout = self.ctx.layout
    order = balanced_order(layout, fields[0].shape[1])
    (batch,) = layout.dividing_axes(RESIDUAL[:1], fields[0].shape[:1])
    stored = []
    for field in fields:
      whole_rows = layout.constrain_to(field, batch)
      stored.append(layout.by_tokens(whole_rows if order is None else whole_rows[:, order]))
    return stored


def _check_tokens(tokens: jax.Array, vocab_size: int) -> None:
  if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
    raise UsageError(f"tokens must be integers of shape [batch, length], not {tokens.dtype}{list(tokens.shape)}.")
  is_outside = ((tokens < 0) | (tokens.astype(jnp.int32) >= vocab_size)).any()
  if not isinstance(is_outside, jax.core.Tracer) and is_outside:
    raise UsageError(
      f"Token ids must be from 0 to below vocab_size={vocab_size}, but span {tokens.min()} to {tokens.max()}."
    )


def _check_positions(positions: ArrayLike, table_size: int) -> None:
  if isinstance(positions, jax.core.Tracer):
    return
  known = np.asarray(positions)
  if ((known < 0) | (known >= table_size)).any():
    raise UsageError(
      f"Positions must be from 0 to below trainable_position_size={table_size}, but span {known.min()} to "
      f"{known.max()}. The model has learned no others: give it shorter sequences."
    )
