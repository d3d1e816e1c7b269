"""Causal attention within documents.

Every backend takes q [batch, queries, heads, dim], already scaled; k [batch, keys, kv_heads, dim];
v [batch, keys, kv_heads, v_dim]; the Tokens of queries and of keys; and Options.
"""

import dataclasses
import functools
import importlib
import math

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention import context
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens
from MaxText.sharding.layout import QUERIES, Layout, partition_spec

__all__ = ["Options", "Tokens", "attend", "usable_backend"]


def usable_backend(backend: str, length: int, shards: int) -> str:
  """Blockwise attention stands in for one that cannot take a row that is split in so many."""
  if shards == 1:
    return "blockwise" if backend == "ring" else backend
  return "blockwise" if backend == "banded" or (backend == "splash" and length % (128 * shards)) else backend


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  backend: str,
  layout: Layout,
) -> jax.Array:
  """Runs the named backend on each device's rows and heads."""
  batch, length, heads, _ = layout.dividing_axes(QUERIES, q.shape)
  if length:
    order = context.balanced_order(layout, q.shape[1])
    options = dataclasses.replace(options, context=length, order=None if order is None else tuple(order.tolist()))
    if order is not None:
      queries = keys = queries._replace(positions=jnp.broadcast_to(order, queries.positions.shape))
  backend = usable_backend(backend, q.shape[1], layout.size(length))
  # Imported on use, since Pallas is slow to load.
  kernel = importlib.import_module(f"{__name__}.{backend}").attend
  if length and backend not in ("ring", "cudnn"):  # those two fetch the other devices' keys themselves
    kernel = functools.partial(context.with_gathered_keys, kernel)
  # With fewer KV heads than shards, each shard gets a copy of the one that its queries read.
  copies = layout.size(heads) // math.gcd(layout.size(heads), k.shape[2])
  if copies > 1:
    k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
  arrays, rows = partition_spec(batch, length, heads), partition_spec(batch, length)
  sharded = layout.per_device(functools.partial(kernel, options=options), (arrays, arrays, arrays, rows, rows), arrays)
  return sharded(q, k, v, queries, keys)
