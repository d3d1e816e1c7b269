"""The decoder-only model around a family's layers."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike

from MaxText.config.views import ModelConfig
from MaxText.model.families.parts import StackSpec
from MaxText.model.kernels import cross_entropy
from MaxText.model.kernels.attention.context import balanced_order
from MaxText.model.kernels.attention.masks import soft_cap
from MaxText.model.layers.attention import Heads, SelfAttention
from MaxText.model.layers.context import LayerContext, Statistics
from MaxText.model.layers.embedding import Embedding
from MaxText.model.layers.linear import Linear, RMSNorm
from MaxText.model.layers.remat import Remat
from MaxText.model.layers.stack import Stack
from MaxText.sharding.activations import note, scope
from MaxText.sharding.layout import LOGITS, RESIDUAL
from MaxText.sharding.rules import Axes
from MaxText.system.errors import UsageError


class Decoder(nnx.Module):
  def __init__(self, config: ModelConfig, layers: Sequence[StackSpec], ctx: LayerContext, rngs: nnx.Rngs) -> None:
    model, present = config.model, [run for run in layers if run.depth]
    remat = Remat.named(config.remat.remat_policy, config.remat.model_dump(exclude={"remat_policy"}))
    self.stacks = tuple(
      Stack(
        run.name,
        run.depth,
        model.scan_layers,
        model.param_scan_axis,
        remat,
        run.call,
        ctx.layout,
        ctx.pipeline if run is present[-1] else None,
        unrolled=run.depth <= ctx.backends.unrolls_up_to and not remat.enabled,
      )
      for run in present
    )
    self.layers_with_loss = sum(run.depth for run in layers if run.has_loss)
    for stack, run in zip(self.stacks, present):
      stack.build(self, run.make, rngs)
    self.decoder_norm = RMSNorm(model.emb_dim, ctx)
    if not model.logits_via_embedding:
      self.logits_dense = Linear({"embed": model.emb_dim}, {"vocab": model.vocab_size}, ctx, rngs)

  def heads_by_stack(self) -> list[list[Heads]]:
    """Of the attention in one layer of each stack."""
    firsts = (getattr(self, stack.name if stack.scan else f"{stack.name}_0") for stack in self.stacks)
    return [[part.heads for _, part in nnx.iter_modules(one) if isinstance(part, SelfAttention)] for one in firsts]

  def attention_heads(self) -> list[Heads]:
    """Of every attention layer that a token passes."""
    return [heads for stack, each in zip(self.stacks, self.heads_by_stack()) for heads in each * stack.depth]

  def __call__(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, Statistics]:
    """The statistics have the layers' mean `loss`, and the experts' figures for each layer."""
    loss, statistics = jnp.zeros(()), Statistics()
    for stack in self.stacks:
      x, statistics = stack(self, x, positions, segment_ids)
      loss += statistics["loss"].sum()
    with scope("decoder_norm"):
      return self.decoder_norm(x), statistics | {"loss": loss / max(self.layers_with_loss, 1)}


class Transformer(nnx.Module):
  def __init__(self, config: ModelConfig, layers: Sequence[StackSpec], ctx: LayerContext, rngs: nnx.Rngs) -> None:
    model = config.model
    self.ctx, self.tied = ctx, model.logits_via_embedding
    self.logit_scale = model.emb_dim**-0.5 if self.tied and model.normalize_embedding_logits else 1.0
    self.logit_dtype = "float32" if config.compute.logits_dot_in_fp32 else ctx.dtype
    self.loss_options = cross_entropy.LossOptions(
      ctx.backends.loss_piece_tokens,
      config.compute.num_vocab_tiling,
      model.final_logits_soft_cap,
      ctx.precision,
      gathers_as_table=self.tied and ctx.backends.gpu is not None,
    )
    self.token_embedder = Embedding(model.vocab_size, model.emb_dim, self.tied, ctx, rngs)
    self.decoder = Decoder(config, layers, ctx, rngs)

  def _output_projection(self) -> tuple[jax.Array, Axes]:
    """The [embed, vocab] matrix, and the axes over which its rows are stored."""
    weight = self.token_embedder.embedding if self.tied else self.decoder.logits_dense.kernel
    stored = self.ctx.layout.dividing_axes(weight.logical_axes, weight.shape)[self.tied]
    matrix = weight[...].T * self.logit_scale if self.tied else weight[...]
    return matrix.astype(self.logit_dtype), stored

  def _as_stored(self, *fields: jax.Array) -> tuple[jax.Array, ...]:
    layout, order = self.ctx.layout, balanced_order(self.ctx.layout, fields[0].shape[1])
    whole = (layout.constrain_to(field, layout.dividing_axes(RESIDUAL[:1], field.shape[:1])[0]) for field in fields)
    return tuple(layout.by_tokens(field if order is None else field[:, order]) for field in whole)

  def losses(
    self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array, targets: jax.Array, weights: jax.Array
  ) -> tuple[jax.Array, Statistics]:
    """The weighted sum of cross-entropies, and the decoder's statistics."""
    tokens, positions, segment_ids, targets, weights = self._as_stored(tokens, positions, segment_ids, targets, weights)
    x, statistics = self.decoder(self.token_embedder(tokens), positions, segment_ids)
    with scope("loss"):
      matrix, stored = self._output_projection()
      note((*tokens.shape, matrix.shape[1]), jnp.dtype("float32"), LOGITS)  # split so, though never all held at once
      x, options, layout = self.ctx.layout.by_tokens(x.astype(matrix.dtype)), self.loss_options, self.ctx.layout
      return cross_entropy.cross_entropy(x, matrix, targets, weights, stored, options, layout), statistics

  def project(self, x: jax.Array) -> jax.Array:
    """The logits of the decoder's result."""
    weight, equation = (
      (self.token_embedder.embedding, "ble,ve") if self.tied else (self.decoder.logits_dense.kernel, "ble,ev")
    )
    matrix, precision = weight[...].astype(self.logit_dtype), self.ctx.precision
    logits = jnp.einsum(f"{equation}->blv", x, matrix, precision=precision, preferred_element_type=jnp.float32)
    return self.ctx.layout.constrain(soft_cap(logits * self.logit_scale, self.loss_options.soft_cap), LOGITS)

  @jax.jit
  def _logits(self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
    tokens, positions, segment_ids = self._as_stored(tokens, positions, segment_ids)
    x, _ = self.decoder(self.token_embedder(tokens), positions, segment_ids)
    order = balanced_order(self.ctx.layout, tokens.shape[1])
    return self.project(x if order is None else x[:, np.argsort(order)])

  def __call__(
    self, tokens: ArrayLike, positions: ArrayLike | None = None, segment_ids: ArrayLike | None = None
  ) -> jax.Array:
    """Float32 logits [batch, length, vocab]. By default each row is one document that starts at position 0."""
    tokens = jnp.asarray(tokens)
    vocab_size = self.token_embedder.embedding.shape[0]
    if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
      raise UsageError(f"tokens must be integers of shape [batch, length], not {tokens.dtype}{list(tokens.shape)}.")
    outside = ((tokens < 0) | (tokens.astype(jnp.int32) >= vocab_size)).any()
    if not isinstance(outside, jax.core.Tracer) and outside:
      raise UsageError(
        f"Token ids must be from 0 to below vocab_size={vocab_size}, but span {tokens.min()} to {tokens.max()}."
      )
    positions = jnp.asarray(np.arange(tokens.shape[1]) if positions is None else positions)
    segment_ids = jnp.asarray(1 if segment_ids is None else segment_ids)
    return self._logits(
      *(jnp.broadcast_to(x, tokens.shape).astype(jnp.int32) for x in (tokens, positions, segment_ids))
    )
