"""Attention within a stretch of consecutive tokens, in each of the forms.

The chunked form halves the stretch again and again, down to chunks. A call with a mask covers the pairs of tokens
within a chunk (c). For each size of halves, one call covers all second halves' view of their first halves (1, 2):

    c . . .
    1 c . .
    2 2 c .
    2 2 1 c
"""

from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.cudnn import call, earlier, plain
from MaxText.model.kernels.attention.cudnn.call import Gradients, Keys, Queries, Result
from MaxText.model.kernels.attention.cudnn.earlier import resized
from MaxText.model.kernels.attention.forms import Form, round_up
from MaxText.model.kernels.attention.masks import MASKED, Tokens, visible
from MaxText.system.errors import UsageError

_FIRST = 0  # of a pair of halves
_SECOND = 1


def _starts(segments: jax.Array) -> jax.Array:
  """[batch, length]: where a document or the padding begins."""
  return jnp.pad(segments[:, 1:] != segments[:, :-1], ((0, 0), (1, 0)), constant_values=True)


def suits(segments: jax.Array, form: Form) -> jax.Array:
  """Whether the form gives the right result for these ids."""
  if form.name == "masked":
    return jnp.array(True)

  ranks = jnp.where(segments == 0, jnp.iinfo(jnp.int32).max, segments)
  counts_up = (ranks[:, 1:] >= ranks[:, :-1]).all()
  most = {"causal": 1, "packed": form.documents, "chunked": segments.shape[1]}[form.name]
  documents = (_starts(segments) & (segments != 0)).sum(1)
  return counts_up & (documents <= most).all()


def _packed_mask(queries: Queries, keys: Keys, window: int, form: Form) -> call.Mask:
  """cuDNN reads the lengths and the offsets as flat lists over the whole batch, with the unused entries last."""
  if queries.q.size >= 2**31:  # a training batch is too small for that where this form is chosen
    raise UsageError(
      f"cuDNN's packed layout counts in 32 bits, and cannot take {len(queries.q)} rows on a device. "
      "Lower eval_per_device_batch_size."
    )

  segments = queries.tokens.segments
  batch = len(segments)
  sequences = form.sequences
  (edges,) = jnp.nonzero(_starts(segments).ravel(), size=batch * (sequences + 1), fill_value=segments.size)
  edges = edges.astype(jnp.int32)
  lengths = jnp.diff(edges)[: batch * sequences].reshape(batch, sequences)
  offsets = tuple(edges.reshape(batch, -1) * x.shape[2] * x.shape[3] for x in (queries.q, keys.k))
  return call.Mask(is_causal=True, window=window, lengths=(lengths, lengths), offsets=offsets)


def of_each_token(log_total: jax.Array, segments: jax.Array, form: Form) -> jax.Array:
  """A `Result`'s log_total as [batch, length, heads]. The packed form has a row of it for each document."""
  if form.name != "packed":
    return log_total

  starts = _starts(segments)
  sequence = jnp.cumsum(starts).reshape(starts.shape) - 1
  places = jnp.arange(segments.shape[1])[None]
  first_place = jax.lax.cummax(jnp.where(starts, places, 0), axis=1)
  return log_total[sequence, places - first_place]


def _mask(queries: Queries, keys: Keys, window: int, form: Form) -> call.Mask:
  if form.name == "causal":
    return call.Mask(is_causal=True, window=window)
  if form.name == "packed":
    return _packed_mask(queries, keys, window, form)

  # The bias says it all, and `is_causal` spares half of the work. Keys that were gathered are longer, even padded.
  bias = call.bias_of(visible(queries.tokens, keys.tokens, window), keys.k.dtype)
  return call.Mask(is_causal=queries.q.shape[1] == keys.k.shape[1], bias=bias)


def _sizes(length: int, form: Form) -> list[int]:
  """The chunk's length, and its doubles up to the length of the whole stretch with padding."""
  halvings = ((length - 1) // form.chunk).bit_length()
  chunk = round_up(-(-length // 2**halvings))
  return [chunk * 2**doublings for doublings in range(halvings + 1)]


def _in_rows_of(arrays: Any, length: int) -> Any:
  """[batch, any, ...] to [rows, length, ...]"""
  return jax.tree.map(lambda x: x.reshape(-1, length, *x.shape[2:]), arrays)


def _half(arrays: Any, size: int, which: int) -> Any:
  """[batch, length, ...] to [pairs, size, ...]: the first or the second of each pair of halves."""
  return jax.tree.map(lambda x: x.reshape(-1, 2, size, *x.shape[2:])[:, which], arrays)


def _from_half(x: jax.Array, length: int, which: int, elsewhere: float = 0) -> jax.Array:
  """Undoes `_half`."""
  widths = [(0, 0)] * (x.ndim + 1)
  widths[1] = (which, 1 - which)
  pairs = jnp.pad(x[:, None], widths, constant_values=elsewhere)  # [pairs, 2, size, ...]
  return _in_rows_of(pairs.reshape(-1, *x.shape[1:]), length)


def _padded(queries: Queries, keys: Keys, length: int) -> tuple[Queries, Keys]:
  """With a further document at the end, which no real token sees."""
  tokens = Tokens.in_order(queries.tokens.padded(length - queries.q.shape[1]).segments)
  return Queries(resized(queries.q, length), tokens), Keys(resized(keys.k, length), resized(keys.v, length), tokens)


def _window_across(size: int, window: int) -> int:
  """A window that spans both halves hides nothing between them, and so needs no mask."""
  return window if window < 2 * size else 0


def _forward_in_one_call(queries: Queries, keys: Keys, window: int, form: Form) -> Result:
  if form.has_plain_chunks:
    return plain.forward(queries, keys, window)
  return call.forward(queries.q, keys.k, keys.v, _mask(queries, keys, window, form), form)


def _backward_in_one_call(
  queries: Queries, keys: Keys, window: int, form: Form, result: Result, d_out: jax.Array
) -> Gradients:
  if form.has_plain_chunks:
    return plain.backward(queries, keys, window, result, d_out)
  return call.backward(queries.q, keys.k, keys.v, _mask(queries, keys, window, form), form, result, d_out)


def forward(queries: Queries, keys: Keys, window: int, form: Form) -> Result:
  """Attends within each row of the arrays, which is one stretch."""
  if form.name != "chunked":
    return _forward_in_one_call(queries, keys, window, form)

  given_length = queries.q.shape[1]
  sizes = _sizes(given_length, form)
  chunk = sizes[0]
  length = sizes[-1]
  queries, keys = _padded(queries, keys, length)

  in_chunks = _forward_in_one_call(_in_rows_of(queries, chunk), _in_rows_of(keys, chunk), window, form)
  result = _in_rows_of(in_chunks, length)

  for size in sizes[:-1]:
    later_queries = _half(queries, size, _SECOND)
    earlier_keys = _half(keys, size, _FIRST)
    part = earlier.forward(later_queries, earlier_keys, _window_across(size, window), form)
    out = _from_half(part.out, length, _SECOND)
    log_total = _from_half(part.log_total, length, _SECOND, MASKED)
    result = earlier.merged(result, Result(out, log_total))
  return resized(result, given_length)


def backward(queries: Queries, keys: Keys, window: int, form: Form, result: Result, d_out: jax.Array) -> Gradients:
  """The terms of the gradients from within each stretch, by the calls of `forward`."""
  if form.name != "chunked":
    return _backward_in_one_call(queries, keys, window, form, result, d_out)

  given_length = queries.q.shape[1]
  sizes = _sizes(given_length, form)
  chunk = sizes[0]
  length = sizes[-1]
  queries, keys = _padded(queries, keys, length)
  saved = resized((result, d_out), length)

  in_chunks = _backward_in_one_call(
    _in_rows_of(queries, chunk), _in_rows_of(keys, chunk), window, form, *_in_rows_of(saved, chunk)
  )
  dq, dk, dv = _in_rows_of(in_chunks, length)

  for size in sizes[:-1]:
    later_queries = _half(queries, size, _SECOND)
    earlier_keys = _half(keys, size, _FIRST)
    later_saved = _half(saved, size, _SECOND)
    part = earlier.backward(later_queries, earlier_keys, _window_across(size, window), form, *later_saved)
    dq += _from_half(part.q, length, _SECOND)
    dk += _from_half(part.k, length, _FIRST)
    dv += _from_half(part.v, length, _FIRST)
  return resized(Gradients(dq, dk, dv), given_length)
