"""Causal attention within documents. `protocol` says what a kernel is, and `table` lists the built-in ones."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention import context, largest_scores, table
from MaxText.model.kernels.attention.entry import NO_SINKS
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens
from MaxText.model.kernels.attention.protocol import AttentionKernel
from MaxText.sharding.layout import QUERIES, Layout, partition_spec
from MaxText.sharding.rules import Axes
from MaxText.system.errors import UsageError

__all__ = ["AttentionOptions", "Tokens", "attend", "max_scores"]


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  kernel_name: str,
  layout: Layout,
  sinks: jax.Array | None = None,
) -> jax.Array:
  """Runs the named kernel on each device's sequences and heads.

  q: [batch, length, heads, qk_dim], already scaled. k: [batch, length, kv_heads, qk_dim].
  v: [batch, length, kv_heads, v_dim]. sinks: float32 [heads]. Returns [batch, length, heads, v_dim].
  """
  batch_axes, length_axes, head_axes, _ = layout.dividing_axes(QUERIES, q.shape)
  kernel = table.for_split(kernel_name, q.shape[1], layout.size(length_axes))
  if sinks is not None and not kernel.takes_sinks:
    raise UsageError(f"attention={kernel_name} cannot run here: {NO_SINKS}. Use attention=autoselected.")

  queries, keys, options = _as_stored(queries, keys, options, length_axes, layout)
  k = _for_each_shard(k, layout.size(head_axes))
  v = _for_each_shard(v, layout.size(head_axes))

  on_a_device = functools.partial(_attend_on_a_device, kernel, options)
  by_head = partition_spec(batch_axes, length_axes, head_axes)
  by_token = partition_spec(batch_axes, length_axes)
  in_specs = (by_head, by_head, by_head, by_token, by_token, partition_spec(head_axes))
  return layout.per_device(on_a_device, in_specs, by_head)(q, k, v, queries, keys, sinks)


def max_scores(q: jax.Array, k: jax.Array, tokens: Tokens, options: AttentionOptions, layout: Layout) -> jax.Array:
  """Float32 [heads]: the largest score of any real token for a key that it sees, before a soft cap.

  The arguments are those of `attend`. The result has no gradient.
  """
  q, k = jax.lax.stop_gradient((q, k))
  batch_axes, length_axes, head_axes, _ = layout.dividing_axes(QUERIES, q.shape)
  queries, keys, options = _as_stored(tokens, tokens, options, length_axes, layout)
  k = _for_each_shard(k, layout.size(head_axes))

  on_a_device = functools.partial(largest_scores.on_a_device, options)
  by_head = partition_spec(batch_axes, length_axes, head_axes)
  by_token = partition_spec(batch_axes, length_axes)
  by_shard = partition_spec(batch_axes + length_axes, head_axes)
  sharded = layout.per_device(on_a_device, (by_head, by_head, by_token, by_token), by_shard)
  return sharded(q, k, queries, keys).max(0)


def _as_stored(
  queries: Tokens, keys: Tokens, options: AttentionOptions, length_axes: Axes, layout: Layout
) -> tuple[Tokens, Tokens, AttentionOptions]:
  """With what context parallelism changes: the axes that split the sequence, and the order of its tokens."""
  if not length_axes:
    return queries, keys, options

  order = context.balanced_order(layout, queries.positions.shape[1])
  options = dataclasses.replace(options, context=length_axes, order=None if order is None else tuple(order.tolist()))
  if order is None:
    return queries, keys, options
  queries = queries._replace(positions=jnp.broadcast_to(order, queries.positions.shape))
  return queries, queries, options


def _for_each_shard(kv: jax.Array, head_shards: int) -> jax.Array:
  """With fewer KV heads than shards, each shard gets a copy of the one that its queries read."""
  copies = head_shards // math.gcd(head_shards, kv.shape[2])
  return jnp.repeat(kv, copies, axis=2) if copies > 1 else kv


def _attend_on_a_device(
  kernel: AttentionKernel,
  options: AttentionOptions,
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  sinks: jax.Array | None,
) -> jax.Array:
  if options.context and not kernel.fetches_keys:
    k, v, keys = context.whole_sequence((k, v, keys), options)
  return kernel.with_sinks(sinks)(q, k, v, queries, keys, options)
