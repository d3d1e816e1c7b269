"""Tries the kernel on the device at hand, gradients included."""

import functools

import jax
import jax.numpy as jnp

from MaxText.model.kernels import head_norm, trials

_SHAPE = (2, 100, 5, head_norm.DIM)  # a block that is not full, and more heads than are fetched at once
_EPSILON = 0.1  # large enough to show if it is left out


def plain(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array, epsilon: float) -> jax.Array:
  """As `norm_and_rotate`, by XLA."""
  wide = x.astype(jnp.float32)
  normed = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + epsilon) * scale[None, None, None]
  first, second = jnp.split(normed, 2, -1)
  cos = cos[:, :, None]
  sin = sin[:, :, None]
  return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def errors(shape: tuple[int, ...] = _SHAPE) -> dict[str, jax.Array]:
  """The worst head's error in the result and in each gradient."""

  @trials.jit_as_the_step
  def compare(seed: jax.Array) -> dict[str, jax.Array]:
    x = trials.normal(seed, shape, "bfloat16")
    d_out = trials.normal(seed + 1, shape, "bfloat16")
    scale = trials.normal(seed + 2, shape[3:], "float32")
    angles = 3 * trials.normal(seed + 3, (*shape[:2], shape[3] // 2), "float32")

    results = []
    for function in (head_norm.norm_and_rotate, plain):
      bound = functools.partial(function, cos=jnp.cos(angles), sin=jnp.sin(angles), epsilon=_EPSILON)
      out, pull = jax.vjp(bound, x, scale)
      results.append((out, *pull(d_out)))
    names = ("the result", "the input's gradient", "the scale's gradient")
    return dict(zip(names, map(trials.worst_row, *results)))

  return compare(jnp.int32(0))


def obstacle() -> str | None:
  return trials.obstacle(errors, "XLA's norm and rotation")
