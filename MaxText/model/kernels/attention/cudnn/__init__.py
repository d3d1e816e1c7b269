"""cuDNN's fused attention, in the form that `AttentionOptions.cudnn` names.

Queries and keys must be the same tokens: a row in order, or a device's part of it. No form has a branch or a loop of
unknown length.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels.attention import context, sink
from MaxText.model.kernels.attention.cudnn import split, stretch
from MaxText.model.kernels.attention.cudnn.call import Gradients, Keys, Queries, Result
from MaxText.model.kernels.attention.forms import Form, round_up
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens, pad_length


def _in_stretches(arrays: Any, options: AttentionOptions) -> Any:
  """[batch, length, ...] with a row for each stretch."""
  return jax.tree.map(lambda x: x.reshape(len(x) * split.stretches(options), -1, *x.shape[2:]), arrays)


def _in_rows(arrays: Any, options: AttentionOptions) -> Any:
  """Undoes `_in_stretches`."""
  return jax.tree.map(lambda x: x.reshape(len(x) // split.stretches(options), -1, *x.shape[2:]), arrays)


def _with_sinks(result: Result, sinks: jax.Array, tokens: Tokens, form: Form) -> Result:
  """cuDNN's calls know no sinks, so the keys' share of the weight is applied afterwards. sinks: [1, 1, heads]."""
  share = jax.nn.sigmoid(stretch.of_each_token(result.log_total, tokens.segments, form) - sinks)
  return Result(result.out * share[..., None], jnp.logaddexp(result.log_total, sinks))


def _forward(
  queries: Queries, keys: Keys, gathered: Keys | None, sinks: jax.Array | None, options: AttentionOptions
) -> tuple[jax.Array, Any]:
  """Attends within each of the device's stretches, then to earlier ones: in `gathered`, or else round the ring."""
  own_queries, own_keys = _in_stretches((queries, keys), options)
  result = _in_rows(stretch.forward(own_queries, own_keys, options.window, options.cudnn), options)

  if gathered:
    result = split.add_keys(result, queries, gathered, options)
  elif options.context:
    result = split.add_ring(result, queries, keys, options)
  if sinks is not None:
    result = _with_sinks(result, sinks, queries.tokens, options.cudnn)

  # With both kept, the backward pass has no need to run the forward calls again.
  out = checkpoint_name(result.out.astype(queries.q.dtype), "context")
  result = Result(out, checkpoint_name(result.log_total, "context"))
  return result.out, (queries, keys, gathered, sinks, result)


def _backward(options: AttentionOptions, saved: Any, d_out: jax.Array) -> Any:
  """The gradients of the queries, the device's own keys, the gathered ones and the sinks, in `_forward`'s steps."""
  queries, keys, gathered, sinks, result = saved
  own_queries, own_keys, *own_saved = _in_stretches((queries, keys, result, d_out), options)
  total = _in_rows(stretch.backward(own_queries, own_keys, options.window, options.cudnn, *own_saved), options)

  d_gathered = None
  if gathered:
    dq, dk, dv = split.gradients(queries, gathered, options, result, d_out)
    total = Gradients(total.q + dq, total.k, total.v)
    d_gathered = Keys(dk.astype(d_out.dtype), dv.astype(d_out.dtype), None)  # type: ignore[arg-type]
  elif options.context:
    total = jax.tree.map(jnp.add, total, split.ring_gradients(queries, keys, options, result, d_out))

  d_sinks = None
  if sinks is not None:
    log_total = stretch.of_each_token(result.log_total, queries.tokens.segments, options.cudnn)
    d_sinks = sink.gradient(sinks, result.out, log_total, d_out)

  total = jax.tree.map(lambda x: x.astype(d_out.dtype), total)
  return Queries(total.q, None), Keys(total.k, total.v, None), d_gathered, d_sinks  # type: ignore[arg-type]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _attend(
  queries: Queries, keys: Keys, gathered: Keys | None, sinks: jax.Array | None, options: AttentionOptions
) -> jax.Array:
  return _forward(queries, keys, gathered, sinks, options)[0]


_attend.defvjp(_forward, _backward)


def _attend_masked(queries: Queries, keys: Keys, sinks: jax.Array | None, options: AttentionOptions) -> jax.Array:
  """The mask covers the whole row's keys, so all of a device's queries count as one stretch."""
  length = queries.q.shape[1]
  if options.context:
    keys = context.whole_sequence(keys, options)

  extra = round_up(length) - length  # cuDNN takes no mask of an odd size
  extra_keys = round_up(keys.k.shape[1] + extra) - keys.k.shape[1]
  queries = Queries(pad_length(queries.q, extra), queries.tokens.padded(extra))
  keys = Keys(pad_length(keys.k, extra_keys), pad_length(keys.v, extra_keys), keys.tokens.padded(extra_keys))
  return _attend(queries, keys, None, sinks, dataclasses.replace(options, context=(), order=None))[:, :length]


@jax.custom_jvp
def _added_to_first(v: jax.Array, poison: jax.Array) -> jax.Array:
  """Adds a scalar to each row's first token, in place. Without the barrier, XLA copies all of v."""
  v, first = jax.lax.optimization_barrier((v, v[:, :1] + poison))
  return jax.lax.dynamic_update_slice_in_dim(v, first, 0, 1)


_added_to_first.defjvp(lambda primals, tangents: (_added_to_first(*primals), tangents[0]))


def _attend_in_stretches(queries: Queries, keys: Keys, sinks: jax.Array | None, options: AttentionOptions) -> jax.Array:
  """Every form but the masked one."""
  ids = keys.tokens.segments
  gathered = None
  if options.context and options.cudnn.is_ring:
    ids = context.whole_sequence(ids, options)
  elif options.context:
    gathered = context.whole_sequence(keys, options)
    ids = gathered.tokens.segments

  # The form is chosen to suit the data. Should other rows reach it, the values make its results NaN, and not wrong.
  poison = jnp.where(stretch.suits(ids, options.cudnn), 0, jnp.nan).astype(keys.v.dtype)
  all_see_the_first = options.cudnn.name == "causal" and not (options.window or options.context)
  v = _added_to_first(keys.v, poison) if all_see_the_first else keys.v + poison
  return _attend(queries, keys._replace(v=v), gathered, sinks, options)


def _widened(x: jax.Array, dim: int) -> jax.Array:
  """[batch, length, heads, any] to [batch, length, heads, dim], with zeros."""
  return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, dim - x.shape[3])))


def attend(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  queries: Tokens,
  keys: Tokens,
  options: AttentionOptions,
  sinks: jax.Array | None = None,
) -> jax.Array:
  """The shapes are those of `AttentionKernel`."""
  form = options.cudnn
  if options.soft_cap or (form.name == "packed" and options.context):
    raise ValueError("cuDNN takes no soft cap, and no split row in its packed form. Use another backend or form.")

  shards = jax.lax.axis_size(options.context) if options.context else 1
  if options.window >= q.shape[1] * shards:
    options = dataclasses.replace(options, window=0)

  qk_dim = round_up(q.shape[3], 8)
  v_dim = round_up(v.shape[3], 8)
  if form.pads_values or form.name == "packed":  # whose offsets serve queries and results alike
    qk_dim = max(qk_dim, v_dim)
    v_dim = qk_dim
  own_queries = Queries(_widened(q, qk_dim), queries)
  own_keys = Keys(_widened(k, qk_dim), _widened(v, v_dim), keys)
  sinks = None if sinks is None else sinks[None, None]

  in_its_form = _attend_masked if form.name == "masked" else _attend_in_stretches
  return in_its_form(own_queries, own_keys, sinks, options)[..., : v.shape[3]]
