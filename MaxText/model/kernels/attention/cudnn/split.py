"""Attention on a row that is split over devices: what a device's queries take from before their own stretch.

A device holds one stretch of the row, or two where the work is balanced. For use inside `Layout.per_device`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.context import onward
from MaxText.model.kernels.attention.cudnn import earlier
from MaxText.model.kernels.attention.cudnn.call import Gradients, Keys, Queries, Result
from MaxText.model.kernels.attention.masks import AttentionOptions


def stretches(options: AttentionOptions) -> int:
  """How many a device holds of each row."""
  return 1 if options.order is None else 2


def _each_stretch(arrays: Any, options: AttentionOptions) -> list[Any]:
  """Arrays [batch, length, ...], cut into a copy of the tree for each stretch."""
  count = stretches(options)
  return [jax.tree.map(lambda x, at=at: jnp.split(x, count, axis=1)[at], arrays) for at in range(count)]


def _keys_of_each_stretch(keys: Keys, options: AttentionOptions) -> list[Keys]:
  """An early stretch sees only early ones, which are the first half of a row's keys and of a device's alike."""
  return [keys] if options.order is None else [_each_stretch(keys, options)[0], keys]


def add_keys(result: Result, queries: Queries, keys: Keys, options: AttentionOptions) -> Result:
  """Extends the result to those of these keys that come before each stretch."""
  parts = []
  for own, seen in zip(_each_stretch(queries, options), _keys_of_each_stretch(keys, options)):
    parts.append(earlier.forward(own, seen, options.window, options.cudnn))

  from_earlier = jax.tree.map(lambda *pieces: jnp.concatenate(pieces, axis=1), *parts)
  return earlier.merged(result, from_earlier)


def gradients(queries: Queries, keys: Keys, options: AttentionOptions, result: Result, d_out: jax.Array) -> Gradients:
  """The terms that `add_keys` contributes."""
  by_stretch = _each_stretch((queries, result, d_out), options)
  parts = []
  for (own, own_result, own_d_out), seen in zip(by_stretch, _keys_of_each_stretch(keys, options)):
    parts.append(earlier.backward(own, seen, options.window, options.cudnn, own_result, own_d_out))

  def summed(terms: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, earlier.resized(terms, keys.k.shape[1]))

  dk = summed([part.k for part in parts])
  dv = summed([part.v for part in parts])
  dq = jnp.concatenate([part.q for part in parts], axis=1)
  return Gradients(dq, dk, dv)


def add_ring(result: Result, queries: Queries, keys: Keys, options: AttentionOptions) -> Result:
  """`add_keys` for every device's keys, as they pass round the ring."""

  def turn(state: tuple[Result, Keys], _: None) -> tuple[tuple[Result, Keys], None]:
    result, visitors = state
    return (add_keys(result, queries, visitors, options), onward(visitors, options)), None

  start = (Result(result.out.astype(jnp.float32), result.log_total), keys)
  (result, last), _ = jax.lax.scan(turn, start, length=jax.lax.axis_size(options.context) - 1)
  return add_keys(result, queries, last, options)


def ring_gradients(
  queries: Queries, keys: Keys, options: AttentionOptions, result: Result, d_out: jax.Array
) -> Gradients:
  """The terms that `add_ring` contributes.

  The gradients of the keys and values follow them round the ring, one turn behind, so that both travel while a turn
  is computed. A device takes its own keys last, as their gradients come home.
  """
  of_keys = functools.partial(gradients, queries, options=options, result=result, d_out=d_out)

  def narrowed(terms: Gradients) -> Gradients:
    """Rounds those that travel. A reduce-scatter of gathered keys' gradients rounds as often."""
    return Gradients(terms.q, terms.k.astype(d_out.dtype), terms.v.astype(d_out.dtype))

  def with_keys(total: Gradients, visitors: Keys) -> Gradients:
    arrived = Gradients(total.q, *onward((total.k, total.v), options))
    return jax.tree.map(jnp.add, arrived, of_keys(visitors))

  def turn(state: tuple[Gradients, Keys], _: None) -> tuple[tuple[Gradients, Keys], None]:
    total, visitors = state
    return (narrowed(with_keys(total, visitors)), onward(visitors, options)), None

  visitors = onward(keys, options)
  total = narrowed(of_keys(visitors))
  devices = jax.lax.axis_size(options.context)
  if devices > 2:  # the first visitors, the last ones and the device's own keys are outside the loop
    (total, last), _ = jax.lax.scan(turn, (total, onward(visitors, options)), length=devices - 3)
    total = narrowed(with_keys(total, last))
  return with_keys(total, keys)
