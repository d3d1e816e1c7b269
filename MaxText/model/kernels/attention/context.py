"""Context parallelism: attention when each device holds a part of the sequence."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.kernels.attention.masks import AttentionOptions
from MaxText.sharding.layout import QUERIES, Layout, gather
from MaxText.sharding.rules import dividing_axes


def balanced_order(layout: Layout, length: int) -> np.ndarray | None:
  """A sequence's places in the order in which they are stored; None if that is their own.

  Each device gets an early piece and a late one, so that a causal mask leaves all the same work.
  """
  shards = layout.size(dividing_axes(layout.requested_axes(QUERIES)[1], length, layout.sizes))
  if not layout.balances_context or shards == 1 or length % (2 * shards):
    return None
  return early_and_late(length, shards)


def early_and_late(length: int, shards: int) -> np.ndarray:
  """[length]: the first piece and the last, then the second and the last but one, and so on."""
  pieces = np.arange(length).reshape(2 * shards, -1)
  early = pieces[:shards]
  late = pieces[shards:][::-1]
  return np.stack([early, late], 1).ravel()


def in_own_order(x: jax.Array, shards: int) -> jax.Array:
  """Undoes `balanced_order` along the length of x [batch, length, ...]."""
  pieces = x.reshape(len(x), shards, 2, -1, *x.shape[2:])
  early = pieces[:, :, 0]
  late = pieces[:, ::-1, 1]
  return jnp.concatenate([early, late], 1).reshape(x.shape)


def in_balanced_order(x: jax.Array, shards: int) -> jax.Array:
  """Undoes `in_own_order`."""
  pieces = x.reshape(len(x), 2, shards, -1, *x.shape[2:])
  return jnp.stack([pieces[:, 0], pieces[:, 1, ::-1]], 2).reshape(x.shape)


def whole_sequence(arrays: Any, options: AttentionOptions) -> Any:
  """Inside `Layout.per_device`: gathers all parts of arrays [batch, length, ...], in the sequence's own order."""

  def whole(part: jax.Array) -> jax.Array:
    x = gather(part, options.context, 1)
    return x if options.order is None else in_own_order(x, x.shape[1] // part.shape[1])

  return jax.tree.map(whole, arrays)


def onward(arrays: Any, options: AttentionOptions) -> Any:
  """Inside `Layout.per_device`: passes arrays to the next device of the ring."""
  # JAX numbers the devices of several axes in the mesh's order, whatever the order of the ring's.
  in_mesh = [axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in options.context]
  axes = tuple(in_mesh) or options.context
  numbers = np.arange(jax.lax.axis_size(axes)).reshape([jax.lax.axis_size(axis) for axis in axes])

  senders = numbers.transpose([axes.index(axis) for axis in options.context]).ravel().tolist()
  receivers = [*senders[1:], senders[0]]
  return jax.lax.ppermute(arrays, axes, list(zip(senders, receivers)))
