"""RMSNorm and LayerNorm."""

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


class LayerNorm(nnx.Module):
  """Unlike RMSNorm, it takes the mean away first, and adds a bias."""

  def __init__(self, width: int, ctx: LayerContext, initial_scale: float = 1) -> None:
    self.ctx = ctx
    self.scale = ctx.constant({"norm": width}, initial_scale, role="norm")
    self.bias = ctx.constant({"norm": width}, 0, role="bias")

  def __call__(self, x: jax.Array) -> jax.Array:
    """x: [..., width]"""
    x = x.astype(jnp.float32)
    x -= x.mean(-1, keepdims=True)
    x *= jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + self.ctx.norm_epsilon)
    # Through float32, so that their gradients are not summed over the tokens in bfloat16.
    scale, bias = (jnp.broadcast_to(weight[...].astype(jnp.float32), x.shape) for weight in (self.scale, self.bias))
    return (x * scale + bias).astype(self.ctx.dtype)
