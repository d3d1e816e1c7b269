"""The RMSNorm of each head of the queries or keys, and RoPE after it, in one pass over them on a GPU."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap

DIM = 128  # of a head. RoPE pairs its first half with its second.
TOKENS = 64  # that a block of the kernels takes


def _kernel(name: str, epsilon: float) -> Any:
  from MaxText.model.kernels.head_norm import mosaic  # Pallas is slow to load

  return sequential_vmap(functools.partial(getattr(mosaic, name), epsilon=epsilon))


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _in_blocks(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array, epsilon: float) -> jax.Array:
  return _kernel("forward", epsilon)(x, scale, cos, sin)


def _forward(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array, epsilon: float) -> Any:
  return _in_blocks(x, scale, cos, sin, epsilon), (x, scale, cos, sin)


def _backward(epsilon: float, saved: Any, d_out: jax.Array) -> Any:
  dx, d_scale = _kernel("backward", epsilon)(*saved, d_out)
  return dx, d_scale, None, None


_in_blocks.defvjp(_forward, _backward)


def norm_and_rotate(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array, epsilon: float) -> jax.Array:
  """On one device. x: bfloat16 [batch, length, heads, DIM]. scale: [DIM]. cos, sin: float32 [batch, length, DIM / 2].

  Returns the shape of x. The angles get no gradient. Tokens that are not a multiple of 64 cost a padded copy.
  """
  tokens = x.shape[0] * x.shape[1]

  def by_token(array: jax.Array) -> jax.Array:
    return jnp.pad(array.reshape(tokens, -1), ((0, -tokens % TOKENS), (0, 0)))

  out = _in_blocks(by_token(x), scale.astype(jnp.float32), by_token(cos), by_token(sin), epsilon)
  return out[:tokens].reshape(x.shape)
