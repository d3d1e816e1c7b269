"""Self-attention layers: grouped-query, and DeepSeek's multi-head latent attention."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.kernels.attention import Options, Tokens, attend
from MaxText.layers.env import Dims, Env
from MaxText.layers.linear import Linear, RMSNorm
from MaxText.layers.rope import Rope
from MaxText.sharding.layout import KEYS, QUERIES, RESIDUAL


@dataclass(frozen=True)
class Heads:
  count: int
  kv_count: int
  qk_dim: int
  v_dim: int
  rope: Rope
  window: int = 0
  soft_cap: float = 0.0

  def flops_per_token(self, length: int) -> float:
    """Of the forward pass's two score matmuls. A causal mask leaves half of the square."""
    window = min(self.window or length, length)
    return 2 * self.count * (self.qk_dim + self.v_dim) * (window - window**2 / (2 * length))


def _projection(inputs: Dims, outputs: Dims, env: Env, rngs: nnx.Rngs, gain: float = 1) -> Linear:
  return Linear(inputs, outputs, env, rngs, jax.random.normal, gain)


class SelfAttention(nnx.Module):
  """Attends, and projects back to the residual stream. A subclass makes the queries, keys and values."""

  def __init__(self, emb_dim: int, heads: Heads, env: Env, rngs: nnx.Rngs) -> None:
    self.heads, self.env = heads, env
    self.out = _projection({"heads": heads.count, "kv": heads.v_dim}, {"embed": emb_dim}, env, rngs)

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    raise NotImplementedError

  def __call__(self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
    layout, backends = self.env.layout, self.env.backends
    q, k, v = self.project(x, positions)
    q = checkpoint_name(layout.constrain(q, QUERIES), "query_proj")
    k = checkpoint_name(layout.constrain(k, KEYS), "key_proj")
    v = checkpoint_name(layout.constrain(v, KEYS), "value_proj")
    tokens = Tokens.in_order(segment_ids)
    options = Options(self.heads.window, self.heads.soft_cap, self.env.precision, backends.interpret)
    context = attend(q, k, v, tokens, tokens, options, backends.attention, layout)
    return checkpoint_name(layout.constrain(self.out(context), RESIDUAL), "out_proj")


class GroupedQueryAttention(SelfAttention):
  def __init__(self, emb_dim: int, heads: Heads, env: Env, rngs: nnx.Rngs) -> None:
    super().__init__(emb_dim, heads, env, rngs)
    embed, kv = {"embed": emb_dim}, {"kv_heads": heads.kv_count, "kv_head_dim": heads.qk_dim}
    # As in MaxText's checkpoints, the scores' 1/sqrt(dim) is part of the query kernel.
    self.query = _projection(embed, {"q_heads": heads.count, "kv": heads.qk_dim}, env, rngs, gain=heads.qk_dim**-0.5)
    self.key = _projection(embed, kv, env, rngs)
    self.value = _projection(embed, kv, env, rngs)

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    return self.heads.rope(self.query(x), positions), self.heads.rope(self.key(x), positions), self.value(x)


class LatentAttention(SelfAttention):
  """Keys and values come from one low-rank vector. The end of each head is rotated, and keys share that part."""

  def __init__(
    self, emb_dim: int, heads: Heads, q_rank: int, kv_rank: int, score_scale: float, env: Env, rngs: nnx.Rngs
  ) -> None:
    super().__init__(emb_dim, heads, env, rngs)
    rotated = 2 * len(heads.rope.frequencies)
    self.q_rank, self.kv_rank, self.score_scale, self.unrotated = q_rank, kv_rank, score_scale, heads.qk_dim - rotated
    embed, queries = {"embed": emb_dim}, {"q_heads": heads.count, "kv": heads.qk_dim}
    if q_rank:
      self.wq_a = _projection(embed, {"q_lora_up_proj": q_rank}, env, rngs)
      self.q_norm = RMSNorm(q_rank, env)
      self.wq_b = _projection({"q_lora": q_rank}, queries, env, rngs)
    else:
      self.query = _projection(embed, queries, env, rngs)
    self.wkv_a = _projection(embed, {"kv_lora_up_proj": kv_rank + rotated}, env, rngs)
    self.kv_norm = RMSNorm(kv_rank, env)
    keys_and_values = {"kv_heads": heads.count, "kv_head_dim": self.unrotated + heads.v_dim}
    self.wkv_b = _projection({"kv_lora": kv_rank}, keys_and_values, env, rngs)

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    rope, constrain = self.heads.rope, self.env.layout.constrain

    def latent(projection: Linear, name: str) -> jax.Array:
      return checkpoint_name(constrain(projection(x), (*RESIDUAL[:2], None)), name)

    q = self.wq_b(self.q_norm(latent(self.wq_a, "mla_q"))) if self.q_rank else self.query(x)
    q_plain, q_rotated = jnp.split(constrain(q, QUERIES), [self.unrotated], axis=-1)
    q = jnp.concatenate([q_plain, rope(q_rotated, positions)], -1)
    compressed, k_rotated = jnp.split(latent(self.wkv_a, "mla_kv"), [self.kv_rank], axis=-1)
    k_plain, v = jnp.split(constrain(self.wkv_b(self.kv_norm(compressed)), KEYS), [self.unrotated], axis=-1)
    k = jnp.concatenate([k_plain, jnp.broadcast_to(rope(k_rotated[:, :, None], positions), q_rotated.shape)], -1)
    # A Python scalar would be rounded to bfloat16 first, and bias every score.
    return (q.astype(jnp.float32) * self.score_scale).astype(q.dtype), k, v
