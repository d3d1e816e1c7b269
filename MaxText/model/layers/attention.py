"""Self-attention layers: grouped-query, and DeepSeek's multi-head latent attention."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend
from MaxText.model.layers.context import Dims, LayerContext
from MaxText.model.layers.kv_cache import KVArrays, KVCache, empty
from MaxText.model.layers.linear import Linear, RMSNorm
from MaxText.model.layers.rope import Rope
from MaxText.sharding.layout import HIDDEN, KEYS, QUERIES, RESIDUAL
from MaxText.sharding.rules import dividing_axes, without


@dataclass(frozen=True)
class Heads:
  count: int
  kv_count: int
  qk_dim: int
  v_dim: int
  rope: Rope
  window: int = 0
  soft_cap: float = 0.0
  score_scale: float = 1.0  # where it is 1, 1/sqrt(dim) is part of the query kernel, as in MaxText's checkpoints

  def flops_per_token(self, length: int) -> float:
    """Of the forward pass's two score matmuls. A causal mask leaves half of the square."""
    window = min(self.window or length, length)
    return 2 * self.count * (self.qk_dim + self.v_dim) * (window - window**2 / (2 * length))

  def scaled(self, q: jax.Array) -> jax.Array:
    """A Python scalar would be rounded to bfloat16 first, and bias every score."""
    return q if self.score_scale == 1 else (q.astype(jnp.float32) * self.score_scale).astype(q.dtype)


def _projection(inputs: Dims, outputs: Dims, ctx: LayerContext, rngs: nnx.Rngs, gain: float = 1) -> Linear:
  return Linear(inputs, outputs, ctx, rngs, jax.random.normal, gain)


class SelfAttention(nnx.Module):
  """Attends, and projects back to the residual stream. A subclass makes the queries, keys and values."""

  def __init__(self, emb_dim: int, heads: Heads, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    self.heads, self.ctx = heads, ctx
    self.out = _projection({"heads": heads.count, "kv": heads.v_dim}, {"embed": emb_dim}, ctx, rngs)

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    raise NotImplementedError

  def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
    by_matmul = self.ctx.backends.rotates_by_matmul
    rotated = self.heads.rope(x, positions, by_matmul)
    # Unpinned, the partitioner trades tokens for heads within the rotation, once for each of its terms.
    return rotated if by_matmul else self.whole_heads(rotated)

  def whole_heads(self, x: jax.Array) -> jax.Array:
    """For RoPE and norms, which work across a head. An axis that splits tokens gives way to heads only after them."""
    layout = self.ctx.layout
    (batch, length), heads = layout.dividing_axes(HIDDEN[:2], x.shape[:2]), layout.requested_axes(QUERIES)[2]
    return layout.constrain_to(
      x, batch, length, dividing_axes(without(heads, batch + length), x.shape[2], layout.sizes)
    )

  def empty_cache(self, rows: int, slots: int) -> KVArrays:
    heads, ctx = self.heads, self.ctx
    return tuple(empty(ctx.layout, rows, heads.kv_count, slots, dim, ctx.dtype) for dim in (heads.qk_dim, heads.v_dim))

  def attend_cached(self, x: jax.Array, positions: jax.Array, cache: KVCache, options: AttentionOptions) -> jax.Array:
    q, k, v = self.project(x, positions)
    k, v = cache.extend(k, v)
    return cache.attend(q, k, v, options)

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: KVCache | None = None
  ) -> jax.Array:
    layout, backends = self.ctx.layout, self.ctx.backends
    options = AttentionOptions(
      self.heads.window,
      self.heads.soft_cap,
      self.ctx.precision,
      backends.attention_blocks,
      skips_blocks=backends.gpu is None,
      cudnn=backends.cudnn,
    )
    if cache:
      context = self.attend_cached(x, positions, cache, options)
    else:
      q, k, v = self.project(x, positions)
      q = checkpoint_name(layout.constrain(q, QUERIES), "query_proj")
      k = checkpoint_name(layout.constrain(k, KEYS), "key_proj")
      v = checkpoint_name(layout.constrain(v, KEYS), "value_proj")
      tokens = Tokens.in_order(segment_ids)
      context = attend(q, k, v, tokens, tokens, options, backends.attention, layout)
    return checkpoint_name(layout.constrain(self.out(context), RESIDUAL), "out_proj")


class GroupedQueryAttention(SelfAttention):
  def __init__(self, emb_dim: int, heads: Heads, norms_heads: bool, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    super().__init__(emb_dim, heads, ctx, rngs)
    embed, kv = {"embed": emb_dim}, {"kv_heads": heads.kv_count, "kv_head_dim": heads.qk_dim}
    gain = heads.qk_dim**-0.5 if heads.score_scale == 1 else 1
    self.query = _projection(embed, {"q_heads": heads.count, "kv": heads.qk_dim}, ctx, rngs, gain)
    self.key = _projection(embed, kv, ctx, rngs)
    self.value = _projection(embed, kv, ctx, rngs)
    self.norms_heads = norms_heads
    if norms_heads:
      self.query_norm, self.key_norm = RMSNorm(heads.qk_dim, ctx), RMSNorm(heads.qk_dim, ctx)

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    q, k = self.whole_heads(self.query(x)), self.whole_heads(self.key(x))
    if self.norms_heads:
      q, k = self.query_norm(q), self.key_norm(k)
    return self.heads.scaled(self.rotate(q, positions)), self.rotate(k, positions), self.value(x)


class LatentAttention(SelfAttention):
  """Keys and values come from one low-rank vector. The end of each head is rotated, and keys share that part."""

  def __init__(self, emb_dim: int, heads: Heads, q_rank: int, kv_rank: int, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    super().__init__(emb_dim, heads, ctx, rngs)
    self.q_rank, self.kv_rank, self.rotated = q_rank, kv_rank, 2 * len(heads.rope.frequencies)
    self.unrotated = heads.qk_dim - self.rotated
    embed, queries = {"embed": emb_dim}, {"q_heads": heads.count, "kv": heads.qk_dim}
    if q_rank:
      self.wq_a = _projection(embed, {"q_lora_up_proj": q_rank}, ctx, rngs)
      self.q_norm = RMSNorm(q_rank, ctx)
      self.wq_b = _projection({"q_lora": q_rank}, queries, ctx, rngs)
    else:
      self.query = _projection(embed, queries, ctx, rngs)
    self.wkv_a = _projection(embed, {"kv_lora_up_proj": kv_rank + self.rotated}, ctx, rngs)
    self.kv_norm = RMSNorm(kv_rank, ctx)
    keys_and_values = {"kv_heads": heads.count, "kv_head_dim": self.unrotated + heads.v_dim}
    self.wkv_b = _projection({"kv_lora": kv_rank}, keys_and_values, ctx, rngs)

  def _parts(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The queries' plain and rotated parts; the compressed keys and values, and the keys' rotated part."""
    rope, constrain = self.rotate, self.ctx.layout.constrain

    def latent(projection: Linear, name: str) -> jax.Array:
      return checkpoint_name(constrain(projection(x), (*RESIDUAL[:2], None)), name)

    q = self.wq_b(self.q_norm(latent(self.wq_a, "mla_q"))) if self.q_rank else self.query(x)
    q_plain, q_rotated = jnp.split(self.whole_heads(q), [self.unrotated], axis=-1)
    compressed, k_rotated = jnp.split(latent(self.wkv_a, "mla_kv"), [self.kv_rank], axis=-1)
    return q_plain, rope(q_rotated, positions), self.kv_norm(compressed), rope(k_rotated[:, :, None], positions)

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    q_plain, q_rotated, compressed, k_rotated = self._parts(x, positions)
    k_plain, v = jnp.split(self.whole_heads(self.wkv_b(compressed)), [self.unrotated], axis=-1)
    k = jnp.concatenate([k_plain, jnp.broadcast_to(k_rotated, q_rotated.shape)], -1)
    return self.heads.scaled(jnp.concatenate([q_plain, q_rotated], -1)), k, v

  def empty_cache(self, rows: int, slots: int) -> KVArrays:
    return (empty(self.ctx.layout, rows, 1, slots, self.kv_rank + self.rotated, self.ctx.dtype),)

  def attend_cached(self, x: jax.Array, positions: jax.Array, cache: KVCache, options: AttentionOptions) -> jax.Array:
    """Attends among the compressed vectors: their expansion moves to the queries and to the result."""
    einsum = functools.partial(jnp.einsum, precision=options.precision)
    q_plain, q_rotated, compressed, k_rotated = self._parts(x, positions)
    to_keys, to_values = jnp.split(self.ctx.cast(self.wkv_b.kernel), [self.unrotated], axis=-1)
    q = self.heads.scaled(jnp.concatenate([einsum("bqhd,rhd->bqhr", q_plain, to_keys), q_rotated], -1))
    (kept,) = cache.extend(jnp.concatenate([compressed[:, :, None], k_rotated], -1))
    return einsum("bqhr,rhd->bqhd", cache.attend(q, kept, kept, options)[..., : self.kv_rank], to_values)
