"""RMSNorm."""

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.layers.context import Dims, LayerContext


class RMSNorm(nnx.Module):
  def __init__(self, width: int | Dims, ctx: LayerContext) -> None:
    """`width` may be several last dimensions, which are then normalized as one."""
    self.ctx = ctx
    dims = {"norm": width} if isinstance(width, int) else width
    self.scale = ctx.constant(dims, 1 - ctx.norm_offset, role="norm", offset=ctx.norm_offset)

  @property
  def factors(self) -> jax.Array:
    """[width]. Any offset is added in float32, since bfloat16 would round a small scale away."""
    offset = self.ctx.norm_offset
    return self.scale[...].astype(jnp.float32) + offset if offset else self.scale[...]

  def __call__(self, x: jax.Array) -> jax.Array:
    """x: [..., width]"""
    x = x.astype(jnp.float32)
    mean_square = jnp.square(x).mean(tuple(range(-self.scale.ndim, 0)), keepdims=True)
    x *= jax.lax.rsqrt(mean_square + self.ctx.norm_epsilon)
    return (x * jnp.broadcast_to(self.factors, x.shape)).astype(self.ctx.dtype)
