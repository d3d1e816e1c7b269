"""Llama 4's attention, which controls the size of its scores without further weights."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.layers.attention import GroupedQueryAttention, Heads
from MaxText.model.layers.context import LayerContext


@dataclass(frozen=True)
class Temperature:
  """Sharpens the scores of later queries, whose softmax would flatten over ever more keys."""

  tokens_per_step: int
  strength: float

  def __call__(self, positions: jax.Array) -> jax.Array:
    """The factor of each query's scores, float32 [batch, length]."""
    steps = jnp.maximum(positions + 1, 0) // self.tokens_per_step  # the padding before a prompt counts from below 0
    return 1 + self.strength * jnp.log1p(steps.astype(jnp.float32))


class TemperedAttention(GroupedQueryAttention):
  """With `normalizes`, each query and key head has a root mean square of 1 after RoPE."""

  def __init__(
    self,
    emb_dim: int,
    heads: Heads,
    ctx: LayerContext,
    rngs: nnx.Rngs,
    *,
    normalizes: bool,
    temperature: Temperature | None,
    use_bias: bool,
  ) -> None:
    super().__init__(emb_dim, heads, ctx, rngs, qkv_bias=use_bias, out_bias=use_bias)
    self.normalizes = normalizes
    self.temperature = temperature

  def project(self, x: jax.Array, positions: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    q = self.rotate(self.whole_heads(self.query(x)), positions).astype(jnp.float32)
    k = self.rotate(self.whole_heads(self.key(x)), positions)
    if self.normalizes:
      q = self._normalized(q)
      k = self._normalized(k.astype(jnp.float32)).astype(k.dtype)
    if self.temperature:
      q *= self.temperature(positions)[:, :, None, None]
    return self.heads.scaled(q).astype(k.dtype), k, self.value(x)

  def _normalized(self, x: jax.Array) -> jax.Array:
    """x: float32 [batch, length, heads, dim]"""
    return self.whole_heads(x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.ctx.norm_epsilon))
