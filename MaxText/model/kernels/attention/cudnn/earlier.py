"""Attention of a stretch of queries to the keys that come before the stretch.

Only one document can reach back past the start of a stretch: its first. So the queries that see anything are the
first few, and the keys that they see are consecutive. Moved to the front, those make a rectangle that cuDNN can be
given by two lengths, however many documents the row has.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.cudnn import call
from MaxText.model.kernels.attention.cudnn.call import Gradients, Keys, Queries, Result
from MaxText.model.kernels.attention.forms import Form, round_up
from MaxText.model.kernels.attention.masks import MASKED, Tokens, visible


class _Rectangle(NamedTuple):
  sees: jax.Array  # [batch, queries]: whether a query sees any of the keys
  seen: jax.Array  # [batch, keys]
  first_key: jax.Array  # [batch]: of those that are seen


def _rectangle(queries: Tokens, keys: Tokens, window: int) -> _Rectangle:
  """The queries of the stretch's first document, and that document's earlier keys."""
  document = queries.segments[:, :1]
  distance = queries.positions[:, :1] - keys.positions
  seen = (keys.segments == document) & (distance > 0)
  sees = queries.segments == document

  if window:
    seen &= distance < window
    nearest = jnp.where(seen, keys.positions, 0).max(1, keepdims=True)
    sees &= queries.positions - nearest < window
  return _Rectangle(sees & seen.any(1, keepdims=True), seen, seen.argmax(1))


def _shifted(arrays: Any, first: jax.Array, length: int) -> Any:
  """[batch, length, ...]: each row from its own `first` on. What lies outside a row repeats its nearest end."""
  places = first[:, None] + jnp.arange(length)[None]
  take = jax.vmap(lambda row, places: jnp.take(row, places, axis=0, mode="clip"))
  return jax.tree.map(lambda x: take(x, jnp.maximum(places, 0)), arrays)


def _within_window(length: int, window: int) -> int:
  """How many of so many queries or keys can take part in the rectangle, in whole tiles."""
  return min(length, round_up(window or length))


def _front(arrays: Any, window: int) -> Any:
  """Of arrays along the queries: the part that can reach back."""
  return jax.tree.map(lambda x: x[:, : _within_window(x.shape[1], window)], arrays)


def resized(arrays: Any, length: int) -> Any:
  """[batch, any, ...] to [batch, length, ...], cut short or with zeros appended."""

  def resize(x: jax.Array) -> jax.Array:
    widths = [(0, 0)] * x.ndim
    widths[1] = (0, max(length - x.shape[1], 0))
    return jnp.pad(x[:, :length], widths)

  return jax.tree.map(resize, arrays)


def _where(defined: jax.Array, x: jax.Array, otherwise: float = 0) -> jax.Array:
  """x [batch, any, ...] where it is `defined` [batch, length]: in float32, and of that length."""
  x = resized(x, defined.shape[1]).astype(jnp.float32)
  return jnp.where(defined.reshape(*defined.shape, *[1] * (x.ndim - 2)), x, otherwise)


def _operands(queries: Queries, keys: Keys, rectangle: _Rectangle, window: int) -> tuple[Any, ...]:
  """q, k, v and the mask of the call, with the rectangle moved to the front."""
  queries = _front(queries, window)
  keys = _shifted(keys, rectangle.first_key, _within_window(keys.k.shape[1], window))

  # Not every cuDNN takes an empty sequence. What it makes of the one token in its place is dropped.
  lengths = tuple(jnp.maximum(flags.sum(1, dtype=jnp.int32), 1) for flags in (rectangle.sees, rectangle.seen))
  bias = call.bias_of(visible(queries.tokens, keys.tokens, window), keys.k.dtype) if window else None
  return queries.q, keys.k, keys.v, call.Mask(bias=bias, lengths=lengths)


def forward(queries: Queries, keys: Keys, window: int, form: Form) -> Result:
  """Attends to those of the keys that come before the queries. The keys are in the row's order, and may have gaps.

  A query that sees none has a `log_total` of MASKED, and an undefined `out`.
  """
  rectangle = _rectangle(queries.tokens, keys.tokens, window)
  q, k, v, mask = _operands(queries, keys, rectangle, window)
  out, log_total = call.forward(q, k, v, mask, form)
  return Result(resized(out, queries.q.shape[1]), _where(rectangle.sees, log_total, MASKED))


def backward(queries: Queries, keys: Keys, window: int, form: Form, result: Result, d_out: jax.Array) -> Gradients:
  """The terms of the gradients that `forward`'s keys contribute to `result`, which is that of all keys."""
  rectangle = _rectangle(queries.tokens, keys.tokens, window)
  q, k, v, mask = _operands(queries, keys, rectangle, window)
  dq, dk, dv = call.backward(q, k, v, mask, form, _front(result, window), _front(d_out, window))
  dk, dv = _shifted((dk, dv), -rectangle.first_key, keys.k.shape[1])
  return Gradients(_where(rectangle.sees, dq), _where(rectangle.seen, dk), _where(rectangle.seen, dv))


def merged(one: Result, other: Result) -> Result:
  """The result for two sets of keys together, in float32. `other` may be undefined in places, as `forward`'s is."""
  log_total = jnp.logaddexp(one.log_total, other.log_total)
  first = one.out * jnp.exp(one.log_total - log_total)[..., None]
  second = other.out * jnp.exp(other.log_total - log_total)[..., None]

  # A choice by the ids, or of zeros, would be the same in every layer: JAX would store it at full size before the loop.
  return Result(jnp.where(other.log_total[..., None] == MASKED, first, first + second), log_total)
