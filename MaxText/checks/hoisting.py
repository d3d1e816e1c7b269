"""Moves checks out of a cond or a while_loop before a transformation that would mistreat them there.

With a batched predicate, vmap runs every branch and every step for all rows, and then selects each row's results. A
check's code must be among those results, or it would fail for rows that never reached it. And a loop that holds a check
is never dropped, so `grad` would try to transpose it even where no gradient flows through it.
"""

import functools
import threading
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Primitive
from jax.extend.core.primitives import cond_p, while_p
from jax.interpreters import ad, batching

from MaxText.checks import private
from MaxText.checks.collect import collect_equation, holds_checks
from MaxText.checks.primitive import EFFECT, emit

_installing = threading.Lock()


def install() -> None:
  """Wraps three of JAX's rules and one of its functions, once. Equations without checks go straight to them.

  They stay wrapped, since JAX keeps what it has traced, and may transform it again without a call that we would see.
  """
  with _installing:
    _wrap_jax()


@functools.cache
def _wrap_jax() -> None:
  private.keep_in_partial_evaluation(EFFECT)
  for primitive in (cond_p, while_p):
    rule = batching.fancy_primitive_batchers[primitive]
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive, rule)
  ad.primitive_jvps[while_p] = functools.partial(_differentiate, while_p, ad.primitive_jvps[while_p])


def _hoisted(primitive: Primitive, params: dict[str, Any], *operands: Any) -> Sequence[Any]:
  """The equation's results, with its checks made after it."""
  results, codes = collect_equation(primitive, params, *operands)
  for check, code in codes.items():
    emit(check, code)
  return results


def _batch(primitive: Primitive, rule: Any, axis: Any, operands: Sequence[Any], dims: Any, **params: Any) -> Any:
  all_take_one_branch = primitive is cond_p and dims[0] is None
  if all_take_one_branch or not holds_checks(params):
    return rule(axis, operands, dims, **params)
  return private.batch(functools.partial(_hoisted, primitive, params), axis, operands, dims)


def _differentiate(primitive: Primitive, rule: Any, primals: Sequence[Any], tangents: Any, **params: Any) -> Any:
  if not holds_checks(params):
    return rule(primals, tangents, **params)
  return private.jvp(functools.partial(_hoisted, primitive, params), primals, tangents)
