"""The functions that users call."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state
from jax.typing import ArrayLike

from MaxText.checks import hoisting, private
from MaxText.checks.collect import collect
from MaxText.checks.failures import PASSED, Check, Failures
from MaxText.checks.poison import poison
from MaxText.checks.primitive import emit

Tree = TypeVar("Tree")
Mode = Literal["raise", "warn", "nan", "off"]
DEFAULT_MODE_VARIABLE = "MAXTEXT_ON_ERROR"

# The trace of the innermost function that `checked` is tracing.
_collected_trace: ContextVar[Any] = ContextVar("collected_trace", default=None)


def error_if(x: Tree, pred: ArrayLike, message: str, on_error: Mode | None = None) -> Tree:
  """Returns the pytree `x`, and fails if any element of `pred` is true.

  `on_error` says how: "raise" a `CheckError`, "warn", fill `x` with "nan", or "off". It defaults to the environment
  variable MAXTEXT_ON_ERROR, and then to "raise". A program for several devices can only raise through `checked`.
  """
  return _check(x, pred, 0, [message], on_error)


def warn_if(x: Tree, pred: ArrayLike, message: str) -> Tree:
  """Returns the pytree `x`, with a `RuntimeWarning` if any element of `pred` is true."""
  return _check(x, pred, 0, [message], "warn")


def branched_error_if(
  x: Tree, pred: ArrayLike, index: ArrayLike, messages: Sequence[str], on_error: Mode | None = None
) -> Tree:
  """`error_if` with the message `messages[index]`.

  An array `index` broadcasts with `pred`, and the lowest index at which `pred` is true counts.
  """
  return _check(x, pred, index, messages, on_error)


def checked(fn: Callable[..., Any] | None = None, /, *, deferred: bool = False, **jit_options: Any) -> Any:
  """`jax.jit(fn, **jit_options)`, whose checks are reported on the host, in every process, after the program ends.

  With `deferred`, a call does not wait: it returns `(result, failures)`. That form has `lower` and all else that a
  `jax.jit` function has.
  """
  if fn is None:
    return functools.partial(checked, deferred=deferred, **jit_options)

  if "out_shardings" in jit_options:
    jit_options["out_shardings"] = (jit_options["out_shardings"], None)
  run = jax.jit(_with_failures(fn), **jit_options)
  if deferred:
    return run

  @_named_like(fn)
  def run_and_report(*args: Any, **kwargs: Any) -> Any:
    result, failures = run(*args, **kwargs)
    if isinstance(failures.codes, jax.core.Tracer):  # a transformation around this call now has the checks
      for position, check in enumerate(failures.checks):
        _emit(check, failures.codes[position])
    else:
      failures.raise_if_failed()
    return result

  return run_and_report


def _emit(check: Check, code: Any) -> None:
  """Makes a check, and first prepares JAX if a transformation may meet it.

  None meets an eager check, or one directly in a `checked` function, which becomes a result at once.
  """
  if not private.is_eager() and get_opaque_trace_state() != _collected_trace.get():
    hoisting.install()
  emit(check, code)


def _named_like(fn: Callable[..., Any]) -> Callable[[Any], Any]:
  """Copies the name and signature, which jit reads. Attributes stay behind: they may be another jit's `lower`."""
  return functools.wraps(fn, updated=())


def _holds_tracers(tree: Any) -> bool:
  return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def _with_failures(fn: Callable[..., Any]) -> Callable[..., tuple[Any, Failures]]:
  """`fn`, returning the outcome of its checks beside its result."""

  @_named_like(fn)
  def run(*args: Any, **kwargs: Any) -> tuple[Any, Failures]:
    # Static arguments hold no tracers. The others are passed anew, so that `fn` may mutate an NNX module among them.
    given: dict[Any, Any] = dict(enumerate(args)) | kwargs
    traced = [key for key in given if _holds_tracers(given[key])]

    def call(*values: Any) -> Any:
      now = given | dict(zip(traced, values))
      new_args = [now[position] for position in range(len(args))]
      new_kwargs = {name: now[name] for name in kwargs}

      token = _collected_trace.set(get_opaque_trace_state())
      try:
        return fn(*new_args, **new_kwargs)
      finally:
        _collected_trace.reset(token)

    result, codes = collect(call, *(given[key] for key in traced))
    return result, Failures(jnp.array(list(codes.values()), jnp.int32), tuple(codes))

  return run


def _check(x: Tree, pred: Any, index: Any, messages: Sequence[str], on_error: Mode | None) -> Tree:
  """What the three kinds of check share. Each calls it directly, so the user's line is two frames up."""
  mode = _mode(on_error)
  if isinstance(messages, str) or not len(messages) or not all(isinstance(message, str) for message in messages):
    raise TypeError(f"A check takes a string as its message, or a non-empty sequence of them, not {messages!r:.200}.")
  pred = _as_array("pred", pred, jnp.bool_, "boolean, such as `x != 0`")
  index = _as_array("index", index, jnp.integer, "an integer")
  if mode == "off":
    return x

  if isinstance(index, np.ndarray):  # before JAX narrows it to 32 bits
    index = index.astype(np.int64).clip(-1, len(messages))

  # Eagerly `x`, `pred`, `index` and the current mesh may all be on different devices.
  eager = private.is_eager()
  with jax.set_mesh(None) if eager else contextlib.nullcontext():
    if eager and isinstance(index, jax.Array) and index.is_fully_replicated:
      index = np.asarray(index)
    code = _code(pred, index, len(messages))
    if not isinstance(code, jax.core.Tracer):
      code = np.asarray(code)
    if mode == "nan":
      return poison(x, code != PASSED)

  caller = sys._getframe(2)
  check = Check(tuple(messages), raises=mode == "raise", file=caller.f_code.co_filename, line=caller.f_lineno)
  _emit(check, code)
  return x


def _mode(on_error: str | None) -> str:
  mode = on_error
  if mode is None:
    mode = os.environ.get(DEFAULT_MODE_VARIABLE) or "raise"
  if mode not in get_args(Mode):
    name = DEFAULT_MODE_VARIABLE if on_error is None else "on_error"
    raise ValueError(f"{name}={mode!r} is not one of {', '.join(get_args(Mode))}.")
  return mode


def _as_array(name: str, value: Any, kind: Any, wanted: str) -> Any:
  array = value if isinstance(value, jax.Array) else np.asarray(value)
  if not jnp.issubdtype(array.dtype, kind):
    raise TypeError(f"A check's `{name}` must be {wanted}, but its type is {array.dtype}.")
  return array


@functools.partial(jax.jit, static_argnums=2, inline=True)
def _code(pred: jax.Array, index: jax.Array, count: int) -> jax.Array:
  """The lowest index at which `pred` holds. `count` stands for every index out of range."""
  index = index.astype(int)
  index = jnp.where((index >= 0) & (index < count), index, count).astype(jnp.int32)
  if not index.ndim:
    return jnp.where(pred.any(), index, PASSED)

  pred, index = jnp.broadcast_arrays(pred, index)
  return jnp.where(pred, index, PASSED).min(initial=PASSED)
