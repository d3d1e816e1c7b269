"""Checks a user's attention kernel against the protocol by tracing it, which compiles and allocates nothing."""

import traceback
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention import context
from MaxText.model.kernels.attention.masks import AttentionOptions, Tokens
from MaxText.model.kernels.attention.protocol import AttentionKernel, AttentionProblem, HeadSizes
from MaxText.system.errors import first_line

METHODS = {"attend": ("q", "k", "v", "queries", "keys", "options"), "obstacle": ("problem",)}
_AXIS = "context"


def _options(problem: AttentionProblem, heads: HeadSizes) -> AttentionOptions:
  order = None
  if problem.is_balanced:
    order = tuple(context.early_and_late(problem.length, problem.shards).tolist())
  return AttentionOptions(
    window=heads.window,
    soft_cap=problem.soft_cap,
    context=(_AXIS,) if problem.shards > 1 else (),
    order=order,
  )


def _describe(result: object) -> str:
  if isinstance(result, jax.ShapeDtypeStruct):
    return f"{result.dtype}{list(result.shape)}"
  return "None" if result is None else f"a {type(result).__name__}"


def _explain(error: Exception) -> str:
  """The error, and the innermost line outside JAX and this package that led to it."""
  libraries = (str(Path(jax.__file__).parent), str(Path(__file__).parents[3]))
  frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
  place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
  return f"{type(error).__name__}{place}: {first_line(error).rstrip('.')}"


def _fault_with(kernel: AttentionKernel, problem: AttentionProblem, heads: HeadSizes, trains: bool) -> str | None:
  options = _options(problem, heads)
  own_length = problem.length // problem.shards
  key_length = own_length if kernel.fetches_keys else problem.length

  q = jax.ShapeDtypeStruct((problem.rows, own_length, heads.count, heads.qk_dim), problem.dtype)
  k = jax.ShapeDtypeStruct((problem.rows, key_length, heads.kv_count, heads.qk_dim), problem.dtype)
  v = jax.ShapeDtypeStruct((problem.rows, key_length, heads.kv_count, heads.v_dim), problem.dtype)
  expected = jax.ShapeDtypeStruct((problem.rows, own_length, heads.count, heads.v_dim), problem.dtype)
  query_ids: Any = jax.ShapeDtypeStruct(q.shape[:2], jnp.int32)
  key_ids: Any = jax.ShapeDtypeStruct(k.shape[:2], jnp.int32)
  sinks = jax.ShapeDtypeStruct((heads.count,), jnp.float32) if heads.has_sinks and kernel.takes_sinks else None
  arguments = (q, k, v, sinks, Tokens(query_ids, query_ids), Tokens(key_ids, key_ids))
  axes = [(axis, problem.shards) for axis in options.context]

  def forward(q: jax.Array, k: jax.Array, v: jax.Array, sinks: Any, queries: Tokens, keys: Tokens) -> jax.Array:
    return kernel.with_sinks(sinks)(q, k, v, queries, keys, options)

  try:
    _, result = jax.make_jaxpr(forward, axis_env=axes, return_shape=True)(*arguments)
  except Exception as error:  # the user's code may raise anything
    return f"given q of {_describe(q)} and k of {_describe(k)}, its attend raised {_explain(error)}"
  if _describe(result) != _describe(expected):
    return (
      f"its attend returned {_describe(result)}, and must return {_describe(expected)}: "
      "[batch, queries, heads, v_dim], of q's dtype"
    )
  if not trains:
    return None

  gradients = jax.grad(lambda *arguments: forward(*arguments).sum(), argnums=(0, 1, 2, 3))
  try:
    jax.make_jaxpr(gradients, axis_env=axes)(*arguments)
  except Exception as error:
    return f"its attend cannot be differentiated, so give it a jax.custom_vjp. JAX raised {_explain(error)}"
  return None


def fault(kernel: AttentionKernel, problem: AttentionProblem, trains: bool) -> str | None:
  """How the kernel breaks the protocol on this problem, if it does. A run that trains needs its gradients too."""
  try:
    reason = kernel.obstacle(problem)
  except Exception as error:
    return f"its obstacle raised {_explain(error)}"
  if not isinstance(reason, str | None):
    return f"its obstacle returned {reason!r:.60}, and must return a reason as a string, or None"
  if reason:
    return None  # `attend` need not work where the kernel says that it cannot serve

  for heads in problem.heads:
    found = _fault_with(kernel, problem, heads, trains)
    if found:
      return found
  return None
