"""DeepSeek's multi-head latent attention."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels.attention import AttentionOptions
from MaxText.model.layers.attention import Heads, SelfAttention, projection
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.kv_cache import KVArrays, KVCache, empty_array
from MaxText.model.layers.norm import RMSNorm
from MaxText.sharding.layout import RESIDUAL
from MaxText.sharding.weights import annotate, info_of

_LATENT = (*RESIDUAL[:2], None)  # [batch, length, rank]


class LatentAttention(SelfAttention):
  """Keys and values come from one low-rank vector. The end of each head is rotated, and keys share that part."""

  def __init__(self, emb_dim: int, heads: Heads, q_rank: int, kv_rank: int, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    super().__init__(emb_dim, heads, ctx, rngs)
    self.q_rank = q_rank
    self.kv_rank = kv_rank
    self.rotated = heads.rope.pairing.rotated
    self.unrotated = heads.qk_dim - self.rotated

    embed = {"embed": emb_dim}
    query_dims = {"q_heads": heads.count, "kv": heads.qk_dim}
    if q_rank:
      self.wq_a = projection(embed, {"q_lora_up_proj": q_rank}, ctx, rngs, "mla_q")
      self.q_norm = RMSNorm(q_rank, ctx)
      self.wq_b = projection({"q_lora": q_rank}, query_dims, ctx, rngs, "query_proj")
    else:
      self.query = projection(embed, query_dims, ctx, rngs, "query_proj")

    kv_dims = {"kv_heads": heads.count, "kv_head_dim": self.unrotated + heads.v_dim}
    self.wkv_a = projection(embed, {"kv_lora_up_proj": kv_rank + self.rotated}, ctx, rngs, "mla_kv")
    self.kv_norm = RMSNorm(kv_rank, ctx)
    self.wkv_b = projection({"kv_lora": kv_rank}, kv_dims, ctx, rngs, "key_proj")

    to_queries = self.wq_b if q_rank else self.query
    annotate([to_queries, self.wkv_a], rope_pairing=heads.rope.pairing._replace(at_end=True))
    annotate([to_queries], score_scale=heads.score_scale)

  def _parts(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The queries' plain and rotated parts, [batch, length, heads, ...]; the compressed keys and values,
    [batch, length, kv_rank]; and the keys' rotated part, [batch, length, 1, rotated].
    """
    layout = self.ctx.layout
    if self.q_rank:
      q_latent = checkpoint_name(layout.constrain(self.wq_a(x), _LATENT), "mla_q")
      q = self.wq_b(self.q_norm(q_latent))
    else:
      q = self.query(x)
    q_plain, q_rotated = jnp.split(self.whole_heads(q), [self.unrotated], axis=-1)

    kv_latent = checkpoint_name(layout.constrain(self.wkv_a(x), _LATENT), "mla_kv")
    compressed, k_rotated = jnp.split(kv_latent, [self.kv_rank], axis=-1)

    q_rotated = self.rotate(q_rotated, positions)
    compressed = self.kv_norm(compressed)
    k_rotated = self.rotate(k_rotated[:, :, None], positions)
    return q_plain, q_rotated, compressed, k_rotated

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    q_plain, q_rotated, compressed, k_rotated = self._parts(x, positions)
    k_plain, v = jnp.split(self.whole_heads(self.wkv_b(compressed)), [self.unrotated], axis=-1)
    k = jnp.concatenate([k_plain, jnp.broadcast_to(k_rotated, q_rotated.shape)], -1)
    q = self.heads.scaled(jnp.concatenate([q_plain, q_rotated], -1))
    return q, k, v

  def clip_exponents(self) -> dict[str, np.ndarray]:
    """All heads share the keys' rotated part, so the queries' takes the whole factor."""
    of_queries = np.array([0.5] * self.unrotated + [1] * self.rotated, np.float32)
    of_keys_and_values = np.array([0.5] * self.unrotated + [0] * self.heads.v_dim, np.float32)
    return {"wq_b" if self.q_rank else "query": of_queries, "wkv_b": of_keys_and_values}

  def empty_cache(self, rows: int, slots: int) -> KVArrays:
    return (empty_array(self.ctx.layout, (rows, 1, slots, self.kv_rank + self.rotated), self.ctx.dtype),)

  def attend_cached(self, x: jax.Array, positions: jax.Array, cache: KVCache, options: AttentionOptions) -> jax.Array:
    """Attends among the compressed vectors: their expansion moves to the queries and to the result."""
    einsum = self.ctx.matmuls.einsum
    info = info_of(self.wkv_b.kernel)
    q_plain, q_rotated, compressed, k_rotated = self._parts(x, positions)
    to_keys, to_values = jnp.split(self.wkv_b.matrix.merged(), [self.unrotated], axis=-1)

    q_latent = einsum("bqhd,rhd->bqhr", q_plain, to_keys, info)
    q = self.heads.scaled(jnp.concatenate([q_latent, q_rotated], -1))
    (kept,) = cache.extend(jnp.concatenate([compressed[:, :, None], k_rotated], -1))
    context = cache.attend(q, kept, kept, options, self.sink_scores)[..., : self.kv_rank]
    return einsum("bqhr,rhd->bqhd", context, to_values, info)
