"""Causal attention within documents.

Every backend takes q [batch, queries, heads, dim], already scaled; k [batch, keys, kv_heads, dim];
v [batch, keys, kv_heads, v_dim]; the Tokens of queries and of keys; and Options.
"""

import functools
import importlib
import math

import jax
import jax.numpy as jnp

from MaxText.kernels.attention.masks import Options, Tokens
from MaxText.sharding.layout import QUERIES, Layout, partition_spec

__all__ = ["Options", "Tokens", "attend"]


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: Options,
  backend: str,
  layout: Layout,
) -> jax.Array:
  """Runs the named backend on each device's rows and heads."""
  # Imported on use, since Pallas is slow to load.
  kernel = importlib.import_module(f"{__name__}.{backend}").attend
  batch, _, heads, _ = layout.axes(QUERIES, q.shape)
  # With fewer KV heads than shards, each shard gets a copy of the one that its queries read.
  copies = layout.size(heads) // math.gcd(layout.size(heads), k.shape[2])
  if copies > 1:
    k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
  arrays, rows = partition_spec(batch, (), heads), partition_spec(batch)
  sharded = layout.per_device(functools.partial(kernel, options=options), (arrays, arrays, arrays, rows, rows), arrays)
  return sharded(q, k, v, queries, keys)
