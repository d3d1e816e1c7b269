"""Attention when each device holds a stretch of the row. For use inside `Layout.per_device`."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens
from MaxText.sharding.layout import QUERIES, Layout, gather
from MaxText.sharding.rules import dividing_axes


def balanced_order(layout: Layout, length: int) -> np.ndarray | None:
  """The row's places in the order in which they are stored; None if that is their own.

  Each device gets an early piece and a late one, so that a causal mask leaves all the same work.
  """
  shards = layout.size(dividing_axes(layout.requested_axes(QUERIES)[1], length, layout.sizes))
  if not layout.balances_context or shards == 1 or length % (2 * shards):
    return None
  return early_and_late(length, shards)


def early_and_late(length: int, shards: int) -> np.ndarray:
  pieces = np.arange(length).reshape(2 * shards, -1)
  return np.stack([pieces[:shards], pieces[: shards - 1 : -1]], 1).ravel()


def in_own_order(x: jax.Array, shards: int) -> jax.Array:
  """Undoes `balanced_order` along dimension 1."""
  pieces = x.reshape(len(x), shards, 2, -1, *x.shape[2:])
  return jax.numpy.concatenate([pieces[:, :, 0], pieces[:, ::-1, 1]], 1).reshape(x.shape)


def whole_row(arrays: Any, options: AttentionOptions) -> Any:
  """Gathers every device's part of arrays [batch, length, ...], in the row's own order."""

  def whole(part: jax.Array) -> jax.Array:
    x = gather(part, options.context, 1)
    return x if options.order is None else in_own_order(x, x.shape[1] // part.shape[1])

  return jax.tree.map(whole, arrays)


def onward(arrays: Any, options: AttentionOptions) -> Any:
  """Passes arrays to the next device of the ring."""
  # JAX numbers the devices of several axes in the mesh's order, whatever the order of the ring's.
  in_mesh = [axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in options.context]
  axes = tuple(in_mesh) or options.context
  numbers = np.arange(jax.lax.axis_size(axes)).reshape([jax.lax.axis_size(axis) for axis in axes])
  ring = numbers.transpose([axes.index(axis) for axis in options.context]).ravel().tolist()
  return jax.lax.ppermute(arrays, axes, list(zip(ring, [*ring[1:], ring[0]])))


def with_gathered_keys(
  kernel: Callable[..., jax.Array],
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
) -> jax.Array:
  k, v, keys = whole_row((k, v, keys), options)
  return kernel(q, k, v, queries, keys, options)
