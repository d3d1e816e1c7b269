"""Every private JAX API that the checks use. tests/checks/test_private.py notices when one moves."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import core, effects, shard_map
from jax._src.interpreters import ad, batching, partial_eval
from jax._src.util import unzip2
from jax.extend.core import Effect, Primitive

Pair = tuple[Sequence[Any], Sequence[Any]]


def is_eager() -> bool:
  """Whether no transformation is tracing, not even `grad`."""
  return core.trace_state_clean()


def allow(effect: Effect) -> None:
  """Registers a type of effect as one that may stand anywhere, and is kept when nothing uses its results."""
  for types in (
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
    effects.partial_eval_kept_effects,
  ):
    types.add_type(type(effect))


def keep_in_partial_evaluation(effect: Effect) -> None:
  """Replaces a function of JAX's with one that also keeps the equations that have this effect.

  The gradient of a scan partially evaluates its body. The rules of cond, remat and shard_map do not consult
  `partial_eval_kept_effects`, and would drop a check. Each of them makes its equation with that function.
  """
  new_recipe = partial_eval.new_eqn_recipe

  @functools.wraps(new_recipe)
  def new_kept_recipe(trace: Any, *args: Any, **kwargs: Any) -> Any:
    recipe = new_recipe(trace, *args, **kwargs)
    if effect in recipe.effects:
      trace.effect_handles.append(partial_eval.EffectHandle(list(recipe.in_tracers), recipe))
    return recipe

  partial_eval.new_eqn_recipe = new_kept_recipe


def define_eager_shard_map(primitive: Primitive, rule: Callable[..., Any]) -> None:
  """`rule(mesh, *operands, **params)` gets the shards stacked. Without one, the primitive would be compiled."""
  shard_map.eager_rules[primitive] = rule


def batch(fn: Callable[..., Sequence[Any]], axis: Any, operands: Sequence[Any], dims: Sequence[Any]) -> Pair:
  """`fn` as a batching rule: its results and their batch dimensions. `jax.vmap` would batch every result."""
  with core.take_current_trace() as parent:
    trace = batching.BatchTrace(parent, core.TraceTag(), axis)
    tracers = [x if dim is None else batching.BatchTracer(trace, x, dim) for x, dim in zip(operands, dims)]
    with core.set_current_trace(trace):
      return unzip2(map(trace.to_batch_info, fn(*tracers)))


def jvp(fn: Callable[..., Sequence[Any]], primals: Sequence[Any], tangents: Sequence[Any]) -> Pair:
  """`fn` as a JVP rule: its results and their tangents. `jax.jvp` would turn symbolic zeros into arrays."""
  with core.take_current_trace() as parent:
    trace = ad.JVPTrace(parent, core.TraceTag())
    tracers = [x if isinstance(dx, ad.Zero) else ad.JVPTracer(trace, x, dx) for x, dx in zip(primals, tangents)]
    with core.set_current_trace(trace):
      return unzip2(map(trace.to_primal_tangent_pair, fn(*tracers)))
