"""Keeps vmap from failing a check in code that a row never reached.

With a batched predicate, JAX runs every branch of a cond and every step of a while_loop for all rows, and then selects
each row's results. A check must be among those results, so it is collected before the batching and emitted after.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, primitives
from jax.interpreters import batching

from MaxText.checks.collect import collect_equation, holds_checks
from MaxText.checks.primitive import emit


def mask_unreached_checks() -> None:
  """Wraps JAX's two batching rules. Equations without checks go straight to them."""
  for primitive in (primitives.cond_p, primitives.while_p):
    rule = batching.fancy_primitive_batchers[primitive]
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive, rule)


def _batch(primitive: Primitive, rule: Any, axis: Any, operands: Sequence[Any], dims: Any, **params: Any) -> Any:
  if not holds_checks(params) or (primitive is primitives.cond_p and dims[0] is None):
    return rule(axis, operands, dims, **params)

  # Results stay unbatched where JAX's rule would leave them so.
  out_dims: list[int | None] = []
  jax.eval_shape(lambda: out_dims.extend(rule(axis, operands, dims, **params)[1]))

  def one_row(*operands: Any) -> list:
    results, codes = collect_equation(primitive, params, *operands)
    for check, code in codes.items():
      emit(check, code)
    return list(results)

  names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
  return jax.vmap(one_row, tuple(dims), out_dims, axis_size=axis.size, **names)(*operands), out_dims
