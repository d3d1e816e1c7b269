"""Compares a form of cuDNN's attention with the reference, on a small input and on one device."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.kernels.attention import blockwise, context, cudnn
from MaxText.model.kernels.attention.forms import ALIGNMENT, Form
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens
from MaxText.model.kernels.attention.protocol import Attend, HeadSizes
from MaxText.system.errors import first_line

TOLERANCE = 0.02  # rounding to bfloat16 makes errors of about 0.004
_LENGTH = 1024
_WINDOW = 150  # at most: longer than a tile, and so short that one key too many shows
_CHUNK = 2 * ALIGNMENT  # so that a mask spans several tiles, and hides some of them whole
_SHARDS = 2


class Errors(NamedTuple):
  """The largest error of any token, relative to the sum of that token's norm and the mean one."""

  out: float
  dq: float
  dk: float
  dv: float


class _Inputs(NamedTuple):
  q: jax.Array
  k: jax.Array
  v: jax.Array
  d_out: jax.Array
  tokens: Tokens
  sinks: jax.Array | None


def _segments(form: Form) -> np.ndarray:
  """[2, length]: a row of one long document and padding, and one with as many as the form takes, up to 9."""
  ends = [640, 300, 301, 128, 900, 7, 512, 1000]
  count = {"causal": 1, "packed": form.documents}.get(form.name, len(ends) + 1)
  places = np.arange(_LENGTH)
  many = np.searchsorted(sorted(ends[: count - 1]), places, side="right") + 1
  return np.stack([places < _LENGTH - 50, many]).astype(np.int32)


def _both_passes(kernel: Attend, options: AttentionOptions, inputs: _Inputs) -> tuple[jax.Array, ...]:
  """The result, and the gradients of q, k and v."""
  q, k, v, d_out, tokens, sinks = inputs
  out, pull = jax.vjp(lambda q, k, v: kernel(q, k, v, tokens, tokens, options, sinks), q, k, v)
  return out, *pull(d_out)


def _as_if_split(options: AttentionOptions, inputs: _Inputs, balanced: bool) -> list[jax.Array]:
  """`_both_passes` on a split row. A mapped axis plays the devices, so that no process waits for a failed one."""
  order = context.early_and_late(_LENGTH, _SHARDS) if balanced else np.arange(_LENGTH)
  options = dataclasses.replace(options, context=("context",), order=tuple(order.tolist()) if balanced else None)

  def on_a_device(shard: _Inputs) -> tuple[jax.Array, ...]:
    return _both_passes(cudnn.attend, options, shard._replace(sinks=inputs.sinks))

  by_token = inputs._replace(sinks=None)
  shards = jax.tree.map(lambda x: x[:, order.reshape(_SHARDS, -1)], by_token)  # [batch, shards, length, ...]
  results = jax.vmap(on_a_device, 1, 1, axis_name="context")(shards)
  return [x.reshape(len(x), _LENGTH, *x.shape[3:])[:, np.argsort(order)] for x in results]


def _inputs(form: Form, heads: HeadSizes) -> _Inputs:
  segments = _segments(form)
  generator = np.random.default_rng(0)

  def normal(count: int, dim: int, scale: Any = 1) -> Any:
    return (generator.standard_normal((*segments.shape, count, dim), np.float32) * scale).astype(jnp.bfloat16)

  return _Inputs(
    q=normal(heads.count, heads.qk_dim, heads.qk_dim**-0.5),
    k=normal(heads.kv_count, heads.qk_dim),
    v=normal(heads.kv_count, heads.v_dim),
    d_out=normal(heads.count, heads.v_dim, (segments != 0)[:, :, None, None]),  # padding has no loss
    tokens=Tokens.in_order(jnp.asarray(segments)),
    sinks=jnp.linspace(4, 1, heads.count) if heads.has_sinks else None,  # each with a good part of the weight
  )


def _relative_errors(got: jax.Array, wanted: jax.Array) -> jax.Array:
  """[batch, length]"""
  error = jnp.sqrt(jnp.square(got - wanted).sum((2, 3)))
  size = jnp.sqrt(jnp.square(wanted).sum((2, 3)))
  return error / (size + size.mean())


def errors(form: Form, heads: HeadSizes, is_split: bool = False, balanced: bool = False) -> Errors:
  """Of the result and the gradients. Raises whatever building or running the calls raises."""
  options = AttentionOptions(
    min(heads.window, _WINDOW), precision="highest", cudnn=dataclasses.replace(form, chunk=_CHUNK)
  )

  def compare(inputs: _Inputs) -> list[jax.Array]:
    got = _as_if_split(options, inputs, balanced) if is_split else _both_passes(cudnn.attend, options, inputs)
    in_float32 = [x.astype(jnp.float32) for x in (inputs.q, inputs.k, inputs.v, inputs.d_out)]
    wanted = _both_passes(blockwise.attend, options, _Inputs._make([*in_float32, inputs.tokens, inputs.sinks]))

    out, *gradients = map(_relative_errors, got, wanted)
    # The causal form lets padding see the document, which is harmless so long as its results are finite.
    return [jnp.where((inputs.tokens.segments == 0) & jnp.isfinite(out), 0, out), *gradients]

  by_token = jax.jit(compare)(_inputs(form, heads))
  return Errors._make(float(np.asarray(error).max()) for error in by_token)


def fault(form: Form, heads: HeadSizes, is_split: bool = False, balanced: bool = False) -> str | None:
  """What is wrong with the form on this machine's GPU, if anything."""
  try:
    found = errors(form, heads, is_split, balanced)
  except Exception as error:  # cuDNN, XLA and a JAX whose private module has changed each raise their own types
    return f"it failed to build: {first_line(error).rstrip('.')}"

  names = ("results", "gradients of the queries", "gradients of the keys", "gradients of the values")
  for name, size in zip(names, found):
    if not np.isfinite(size):
      return f"its {name} are not finite"
    if size > TOLERANCE:
      return f"its {name} differ from the reference's by {size:.1%}"
  return None
