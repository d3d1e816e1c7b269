"""Causal attention within documents. `protocol` says what a kernel is, and `table` lists the built-in ones."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention import context, table
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens
from MaxText.model.kernels.attention.protocol import AttentionKernel
from MaxText.sharding.layout import QUERIES, Layout, partition_spec

__all__ = ["AttentionOptions", "Tokens", "attend"]


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  kernel_name: str,
  layout: Layout,
) -> jax.Array:
  """Runs the named kernel on each device's sequences and heads.

  q: [batch, length, heads, qk_dim], already scaled. k: [batch, length, kv_heads, qk_dim].
  v: [batch, length, kv_heads, v_dim]. Returns [batch, length, heads, v_dim].
  """
  length = q.shape[1]
  batch_axes, length_axes, head_axes, _ = layout.dividing_axes(QUERIES, q.shape)
  kernel = table.for_split(kernel_name, length, layout.size(length_axes))

  if length_axes:
    order = context.balanced_order(layout, length)
    options = dataclasses.replace(options, context=length_axes, order=None if order is None else tuple(order.tolist()))
    if order is not None:
      queries = queries._replace(positions=jnp.broadcast_to(order, queries.positions.shape))
      keys = queries

  # With fewer KV heads than shards, each shard gets a copy of the one that its queries read.
  head_shards = layout.size(head_axes)
  copies = head_shards // math.gcd(head_shards, k.shape[2])
  if copies > 1:
    k = jnp.repeat(k, copies, axis=2)
    v = jnp.repeat(v, copies, axis=2)

  on_a_device = functools.partial(_attend_on_a_device, kernel, options)
  by_head = partition_spec(batch_axes, length_axes, head_axes)
  by_token = partition_spec(batch_axes, length_axes)
  sharded = layout.per_device(on_a_device, (by_head, by_head, by_head, by_token, by_token), by_head)
  return sharded(q, k, v, queries, keys)


def _attend_on_a_device(
  kernel: AttentionKernel,
  options: AttentionOptions,
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
) -> jax.Array:
  if options.context and not kernel.fetches_keys:
    k, v, keys = context.whole_sequence((k, v, keys), options)
  return kernel.attend(q, k, v, queries, keys, options)
