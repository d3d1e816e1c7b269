"""Self-attention, and its grouped-query form."""

import copy
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels import head_norm
from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend, max_scores
from MaxText.model.layers.context import Dims, LayerContext
from MaxText.model.layers.kv_cache import KVArrays, KVCache, LayerCache, empty_array
from MaxText.model.layers.linear import Linear
from MaxText.model.layers.max_logits import Recorder
from MaxText.model.layers.norm import RMSNorm
from MaxText.model.layers.rope import Rope
from MaxText.model.layers.rope_stretch import document_lengths
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import KEYS, QUERIES, RESIDUAL
from MaxText.sharding.weights import annotate


@dataclass(frozen=True)
class Heads:
  """The heads of one attention layer, and what they see."""

  count: int
  kv_count: int
  qk_dim: int
  v_dim: int
  rope: Rope
  window: int = 0  # 0 is the whole document
  soft_cap: float = 0.0
  score_scale: float = 1.0  # where it is 1, 1/sqrt(dim) is part of the query kernel, as in MaxText's checkpoints
  has_sinks: bool = False  # a learned score for each head, which takes part in the softmax and has no value
  chunk: int = 0  # a token sees only its own run of so many, counted from the document's start; 0 is off
  share_norms: bool = False  # a norm of queries or keys spans all heads, instead of each by itself

  def reach(self, length: int) -> int:
    """The window for a kernel. Chunks are within one of their size, which lets it skip the work beyond."""
    return min(self.window or self.chunk, self.chunk) if 0 < self.chunk < length else self.window

  def flops_per_token(self, length: int) -> float:
    """Of the forward pass's two score matmuls. A causal mask leaves half of the square."""

    def keys_per_query(run: int) -> float:
      window = min(self.window or run, run)
      return window - window**2 / (2 * run)

    keys = keys_per_query(min(self.chunk or length, length))
    if 0 < self.chunk < length and (rest := length % self.chunk):
      keys += (keys_per_query(rest) - keys) * rest / length
    return 2 * self.count * (self.qk_dim + self.v_dim) * keys

  def segments(self, segment_ids: jax.Array, positions: jax.Array) -> jax.Array:
    """[batch, length]: with each chunk as a document of its own, in ids that still count up. Padding stays 0."""
    length = segment_ids.shape[1]
    if not 0 < self.chunk < length:
      return segment_ids
    chunks = length // self.chunk + 2  # more than a document in this row can touch
    return jnp.where(segment_ids == 0, 0, segment_ids * chunks + positions // self.chunk % chunks)

  def scaled(self, q: jax.Array) -> jax.Array:
    """Multiplies by `score_scale` in float32: a Python scalar would be rounded to bfloat16, and bias every score."""
    if self.score_scale == 1:
      return q
    return (q.astype(jnp.float32) * self.score_scale).astype(q.dtype)


def projection(
  inputs: Dims,
  outputs: Dims,
  ctx: LayerContext,
  rngs: nnx.Rngs,
  produces: str,
  use_bias: bool = False,
  gain: float = 1,
) -> Linear:
  """Attention's weights are drawn from a plain normal distribution."""
  return Linear(
    inputs, outputs, ctx, rngs, use_bias=use_bias, initializer=jax.random.normal, gain=gain, produces=produces
  )


class SelfAttention(nnx.Module):
  """Attends, and projects back to the residual stream. A subclass makes the queries, keys and values."""

  def __init__(self, emb_dim: int, heads: Heads, ctx: LayerContext, rngs: nnx.Rngs, out_bias: bool = False) -> None:
    self.heads = heads
    self.ctx = ctx
    self.layer_path = ""  # its stack fills this in
    self.recorder: Recorder | None = None  # and this, in a training step with QK-Clip
    self.out = projection(
      {"heads": heads.count, "kv": heads.v_dim}, {"embed": emb_dim}, ctx, rngs, "out_proj", out_bias
    )
    if heads.has_sinks:  # every device has all of them, as in MaxText: the rules have that name for unsplit heads
      self.sinks = ctx.constant({"cache_heads_none": heads.count}, 0, role="bias")

  @property
  def sink_scores(self) -> jax.Array | None:
    """Float32 [heads]."""
    return self.sinks[...].astype(jnp.float32) if self.heads.has_sinks else None

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> jax.Array:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]. Returns the shape of x."""
    layout = self.ctx.layout
    backends = self.ctx.backends
    options = AttentionOptions(
      window=self.heads.reach(x.shape[1]),
      soft_cap=self.heads.soft_cap,
      precision=self.ctx.precision,
      blocks=backends.attention_blocks,
      skips_blocks=backends.gpu is None,
      cudnn=backends.cudnn,
    )

    layer = self._knowing_lengths(positions, segment_ids, cache)
    if cache:
      cache[self.layer_path].divide(self.heads.chunk)
      context = layer.attend_cached(x, positions, cache[self.layer_path], options)
    else:
      q, k, v = layer.project(x, positions)
      q = checkpoint_name(layout.constrain(q, QUERIES), "query_proj")
      k = checkpoint_name(layout.constrain(k, KEYS), "key_proj")
      v = checkpoint_name(layout.constrain(v, KEYS), "value_proj")
      tokens = Tokens.in_order(self.heads.segments(segment_ids, positions))
      context = attend(q, k, v, tokens, tokens, options, backends.attention, layout, self.sink_scores)
      if self.recorder:
        with scope("max_logits"):
          self.recorder.record(self.layer_path, max_scores(q, k, tokens, options, layout))

    return checkpoint_name(layout.constrain(self.project_back(context, x), RESIDUAL), "out_proj")

  def project_back(self, context: jax.Array, x: jax.Array) -> jax.Array:
    """From the heads' results [batch, length, heads, v_dim] to the shape of the layer's input x."""
    return self.out(context)

  def _knowing_lengths(self, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None) -> "SelfAttention":
    """This layer for one call, with the documents' lengths in a RoPE that depends on them."""
    rope = self.heads.rope
    if rope.stretch is None:
      return self

    lengths = cache[self.layer_path].lengths if cache else document_lengths(positions, segment_ids, self.ctx.layout)
    layer = copy.copy(self)
    vars(layer)["heads"] = replace(self.heads, rope=replace(rope, lengths=lengths))  # NNX guards an outer trace's
    return layer

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Scaled queries [batch, length, heads, dim], and keys and values [batch, length, kv_heads, dim]."""
    raise NotImplementedError

  def clip_exponents(self) -> dict[str, np.ndarray]:
    """To multiply one head's scores by a factor: the power of it for each of the head's outputs, by projection."""
    raise NotImplementedError

  def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Applies RoPE to x [batch, length, heads, dim]."""
    by_matmul = self.ctx.backends.rotates_by_matmul
    rotated = self.heads.rope(x, positions, by_matmul)
    # Unconstrained, the partitioner trades tokens for heads within the rotation, once for each of its terms.
    return rotated if by_matmul else self.whole_heads(rotated)

  def whole_heads(self, x: jax.Array) -> jax.Array:
    """Keeps each head of x [batch, length, heads, dim] on one device, for RoPE and norms, which work across it."""
    return self.ctx.layout.constrain_to(x, *self.ctx.layout.whole_heads(x.shape))

  def empty_cache(self, rows: int, slots: int) -> KVArrays:
    heads = self.heads
    keys = empty_array(self.ctx.layout, (rows, heads.kv_count, slots, heads.qk_dim), self.ctx.dtype)
    values = empty_array(self.ctx.layout, (rows, heads.kv_count, slots, heads.v_dim), self.ctx.dtype)
    return keys, values

  def attend_cached(self, x: jax.Array, positions: jax.Array, cache: KVCache, options: AttentionOptions) -> jax.Array:
    """x: [batch, new tokens, embed]. Returns [batch, new tokens, heads, v_dim]."""
    q, k, v = self.project(x, positions)
    k, v = cache.extend(k, v)
    return cache.attend(q, k, v, options, self.sink_scores)


class GroupedQueryAttention(SelfAttention):
  def __init__(
    self,
    emb_dim: int,
    heads: Heads,
    ctx: LayerContext,
    rngs: nnx.Rngs,
    *,
    use_qk_norm: bool = False,
    qkv_bias: bool = False,
    out_bias: bool = False,
  ) -> None:
    super().__init__(emb_dim, heads, ctx, rngs, out_bias)
    embed = {"embed": emb_dim}
    query_dims = {"q_heads": heads.count, "kv": heads.qk_dim}
    kv_dims = {"kv_heads": heads.kv_count, "kv_head_dim": heads.qk_dim}
    gain = heads.qk_dim**-0.5 if heads.score_scale == 1 else 1

    self.query = projection(embed, query_dims, ctx, rngs, "query_proj", qkv_bias, gain)
    self.key = projection(embed, kv_dims, ctx, rngs, "key_proj", qkv_bias)
    self.value = projection(embed, kv_dims, ctx, rngs, "value_proj", qkv_bias)
    self.query_norm = self._norm(query_dims) if use_qk_norm else None
    self.key_norm = self._norm(kv_dims) if use_qk_norm else None

    annotate([self.query, self.key, self.query_norm, self.key_norm], rope_pairing=heads.rope.pairing)
    annotate([self.query_norm or self.query], score_scale=heads.score_scale)

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    q = self.whole_heads(self.query(x))
    k = self.whole_heads(self.key(x))
    if self.query_norm and self.key_norm:
      if self.ctx.backends.fuses_head_norms:
        q = self._norm_and_rotate(q, self.query_norm, positions, self.heads.score_scale)
        k = self._norm_and_rotate(k, self.key_norm, positions)
        return q, k, self.value(x)
      q = self.query_norm(q)
      k = self.key_norm(k)

    q = self.heads.scaled(self.rotate(q, positions))
    k = self.rotate(k, positions)
    return q, k, self.value(x)

  def clip_exponents(self) -> dict[str, np.ndarray]:
    """A key that several heads share stays as it is."""
    ones = np.ones(self.heads.qk_dim, np.float32)
    if self.heads.kv_count < self.heads.count:
      return {"query": ones}
    return {"query": ones / 2, "key": ones / 2}

  def _norm(self, dims: Dims) -> RMSNorm:
    return RMSNorm(dims if self.heads.share_norms else self.heads.qk_dim, self.ctx)

  def _norm_and_rotate(self, x: jax.Array, norm: RMSNorm, positions: jax.Array, gain: float = 1) -> jax.Array:
    """By one kernel, for a model on one device. x: [batch, length, heads, dim]."""
    cos, sin = self.heads.rope.of_pairs(positions)
    scale = gain * norm.factors.astype(jnp.float32)
    return head_norm.norm_and_rotate(x, scale, cos, sin, self.ctx.norm_epsilon)
