"""Gathers of weights and matmuls with them, whose gradients are summed in a form that TPUs can reduce-scatter.

The TPU compiler scatters only along an untiled dimension, or one with long shards. Otherwise it falls back on an
all-reduce, which moves twice the bytes.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.sharding.layout import HIDDEN, RESIDUAL, Layout, gather, partition_spec
from MaxText.sharding.rules import Axes, dividing_axes, within, without

_SUBLANES, _LANES = 16, 128  # a tile of bfloat16


def scatter_sum(x: jax.Array, axes: Axes, dim: int) -> jax.Array:
  """Inside `per_device`: this device's shard of the sum over `axes`."""
  if not axes:
    return x
  count = jax.lax.psum(1, axes)
  parts = jnp.moveaxis(x.reshape(*x.shape[:dim], count, -1, *x.shape[dim + 1 :]), dim, 0)
  size, width = parts[0].size, parts.shape[-1]
  if width % _LANES or size % (width * _SUBLANES):  # else the tiles stay as they are
    width = width if size % _LANES else _LANES
  packed = parts.reshape(count, -1, width)
  return jax.lax.psum_scatter(packed, axes, tiled=True).reshape(parts.shape[1:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def gather_weight(shard: jax.Array, axes: Axes, dim: int) -> jax.Array:
  """Inside `per_device`."""
  return gather(shard, axes, dim)


gather_weight.defvjp(
  lambda *arguments: (gather(*arguments), None), lambda axes, dim, _, d: (scatter_sum(d, axes, dim),)
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3, 4))
def project(x: jax.Array, kernel: jax.Array, dims: Sequence[Axes], layout: Layout, precision: str | None) -> jax.Array:
  """Contracts all of x [batch, length, ...] but its tokens with a kernel that is stored over `dims`."""
  return jnp.tensordot(x, kernel, x.ndim - 2, precision=precision)


def _backward(dims: Sequence[Axes], layout: Layout, precision: str | None, saved: Any, dy: jax.Array) -> Any:
  x, kernel = saved
  split, (batch, length) = x.ndim - 2, layout.dividing_axes(HIDDEN[:2], x.shape[:2])
  stored, parallel = ([part(axes, batch + length) for axes in dims] for part in (within, without))
  if not any(parallel):  # the axes that split the residual stream can share the work all the same
    parallel[0] = dividing_axes(
      without(layout.requested_axes(RESIDUAL)[2], batch + length), len(kernel) // layout.size(stored[0]), layout.sizes
    )

  def on_device(x: jax.Array, dy: jax.Array) -> jax.Array:
    partial = jnp.tensordot(x, dy, ((0, 1), (0, 1)), precision=precision)
    for dim, axes in enumerate(stored):
      partial = scatter_sum(partial, axes, dim)
    return jax.lax.psum(partial, without(batch + length, sum(stored, ())))

  in_specs = tuple(partition_spec(batch, length, *side) for side in (parallel[:split], parallel[split:]))
  d_kernel = layout.per_device(on_device, in_specs, partition_spec(*(a + b for a, b in zip(parallel, stored))))(x, dy)
  (dx,) = jax.linear_transpose(lambda x: jnp.tensordot(x, kernel, split, precision=precision), x)(dy)
  return dx, d_kernel


project.defvjp(lambda *arguments: (project(*arguments), arguments[:2]), _backward)
