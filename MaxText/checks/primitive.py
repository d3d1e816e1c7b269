"""The primitive that marks a check in a jaxpr, and what it does where no `checked` collects it.

It is the same inside `checked` and outside, so JAX's trace caches are right in both.
"""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Effect, Primitive
from jax.interpreters import batching, mlir

from MaxText.checks import private
from MaxText.checks.failures import PASSED, Check, report


class CheckEffect(Effect):
  """Keeps a check alive, and marks each equation that holds one."""


EFFECT = CheckEffect()
private.allow(EFFECT)

check_p = Primitive("runtime_check")  # takes a scalar code, and has no results
check_p.multiple_results = True
check_p.def_effectful_abstract_eval(lambda code, *, check: ([], {EFFECT}))


def emit(check: Check, codes: Any) -> None:
  """Reports the lowest of the codes: at once if eager, and otherwise when the program runs."""
  check_p.bind(jnp.min(codes, initial=PASSED) if np.ndim(codes) else codes, check=check)


@check_p.def_impl
def _report(code: Any, *, check: Check) -> list:
  report([(check, int(np.asarray(code)))])
  return []


def _batch(operands: Any, dims: Any, *, check: Check) -> tuple[list, list]:
  emit(check, operands[0])
  return [], []


def _report_shards(mesh: jax.sharding.Mesh, codes: jax.Array, *, check: Check) -> list:
  with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
    return _report(jnp.min(codes), check=check)


def _report_from_device(check: Check, code: Any) -> None:
  try:
    _report(code, check=check)
  except RuntimeWarning as warning:  # a filter made it an error, which would strand the other devices
    warnings.showwarning(warning, RuntimeWarning, check.file, check.line)


def _lower(ctx: Any, code: Any, *, check: Check) -> Any:
  """Under a bare `jit`, a check becomes a call to the host that is made only on failure."""
  context = ctx.module_context.axis_context
  in_shard_map = hasattr(context, "mesh")
  devices = context.mesh.size if in_shard_map else context.num_devices
  if check.raises and devices > 1:
    raise ValueError(
      f"The check at {check.place} cannot raise inside a program for {devices} devices: the others would hang. "
      "Compile the outermost function with `MaxText.checks.checked(fn)` in place of `jax.jit(fn)`."
    )

  def on_failure(code: jax.Array) -> list:
    call_host = functools.partial(jax.debug.callback, functools.partial(_report_from_device, check))
    jax.lax.cond(code != PASSED, call_host, lambda _: None, code)
    return []

  # JAX's callbacks fail where some axes are manual and the rest explicit, so the rest become manual too.
  rest = set(context.mesh.axis_names) - context.manual_axes if in_shard_map else set()
  if rest:
    on_failure = jax.shard_map(on_failure, in_specs=jax.P(), out_specs=[], axis_names=rest, check_vma=False)
  return mlir.lower_fun(on_failure)(ctx, code)


batching.primitive_batchers[check_p] = _batch
private.define_eager_shard_map(check_p, _report_shards)
mlir.register_lowering(check_p, _lower, cacheable=False)  # on a TPU, each callback needs a channel of its own
