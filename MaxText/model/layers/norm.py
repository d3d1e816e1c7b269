"""RMSNorm."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.layers.context import LayerContext


class RMSNorm(nnx.Module):
  def __init__(self, width: int, ctx: LayerContext) -> None:
    self.ctx = ctx
    self.scale = ctx.constant({"norm": width}, 1, role="norm")

  def __call__(self, x: jax.Array) -> jax.Array:
    """x: [..., width]"""
    x = x.astype(jnp.float32)
    mean_square = jnp.square(x).mean(-1, keepdims=True)
    x *= jax.lax.rsqrt(mean_square + self.ctx.norm_epsilon)
    return (x * jnp.broadcast_to(self.scale[...], x.shape)).astype(self.ctx.dtype)
