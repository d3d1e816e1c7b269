"""Evaluates a jaxpr so that its checks become results.

An equation without a check is bound as it stands. One that holds checks is rebuilt to return their codes too.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import zero_from_primal
from jax.extend import source_info_util
from jax.extend.core import Literal, Primitive, jaxprs_in_params
from jax.sharding import PartitionSpec, Sharding

from MaxText.checks.failures import PASSED, Check
from MaxText.checks.primitive import EFFECT, check_p, emit

Codes = OrderedDict[Check, Any]  # a scalar for each check, in program order. As a pytree, a dict would be sorted
Collected = tuple[Sequence[Any], Codes]
Params = dict[str, Any]


def collect(fn: Callable[..., Any], *args: Any) -> tuple[Any, Codes]:
  """`fn(*args)`, and the codes of the checks that it made."""
  trees = []

  def flat(*args: Any) -> list:
    leaves, tree = jax.tree.flatten(fn(*args))
    trees.append(tree)
    return leaves

  results, codes = _run(jax.make_jaxpr(flat)(*args), *jax.tree.leaves(args))
  return jax.tree.unflatten(trees[0], results), codes


def collect_equation(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  """Evaluates one equation that is a check or holds some: its results, and their codes."""
  if primitive.name not in _RULES:
    raise NotImplementedError(
      f"A check is inside `{primitive.name}`, which cannot return its outcome. Check that operation's inputs or "
      "results instead."
    )
  return _RULES[primitive.name](primitive, params, *operands)


def holds_checks(params: Params) -> bool:
  """Whether any function among an equation's parameters makes a check."""
  return any(EFFECT in jaxpr.effects for jaxpr in jaxprs_in_params(params))


def _run(jaxpr: Any, *args: Any) -> Collected:
  """Evaluates a jaxpr, open or closed. Its equations keep their scopes and source lines."""
  consts = getattr(jaxpr, "consts", ())
  values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
  codes = Codes()
  scope = source_info_util.current_name_stack()

  def read(var: Any) -> Any:
    return var.val if isinstance(var, Literal) else values[var]

  for equation in jaxpr.eqns:
    source = equation.source_info
    operands = map(read, equation.invars)
    with source_info_util.user_context(source.traceback, name_stack=scope + source.name_stack), equation.ctx.manager:
      if EFFECT in equation.effects:
        results, found = collect_equation(equation.primitive, equation.params, *operands)
        _merge(codes, found)
      else:
        results = _bind(equation.primitive, equation.params, *operands)
    values.update(zip(equation.outvars, results))
  return list(map(read, jaxpr.outvars)), codes


def _bind(primitive: Primitive, params: Params, *operands: Any) -> Sequence[Any]:
  results = primitive.bind(*operands, **primitive.get_bind_params(params))
  return list(results) if primitive.multiple_results else [results]


def _merge(codes: Codes, later: Codes) -> Codes:
  """Updates `codes`, so that each check keeps its first failure."""
  for check, code in later.items():
    codes[check] = jnp.where(codes[check] == PASSED, code, codes[check]) if check in codes else code
  return codes


def _per_device(code: Any) -> jax.Array:
  """Types a code as varying over all manual axes, so that branches and carries match within shard_map."""
  code = jnp.asarray(code)
  varying = jax.typeof(code).manual_axis_type.varying
  axes = tuple(axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis not in varying)
  return lax.pcast(code, axes, to="varying") if axes else code


def _passed(params: Params) -> Codes:
  """The codes of an equation's checks before any has run."""
  # vmap can split a loop's carry over an explicit axis only if its type names the mesh.
  passed = jax.sharding.reshard(PASSED, PartitionSpec()) if jax.sharding.get_abstract_mesh().explicit_axes else PASSED
  return Codes.fromkeys(_checks_in(params), _per_device(passed))


def _checks_in(params: Params) -> Iterator[Check]:
  for jaxpr in jaxprs_in_params(params):
    for equation in jaxpr.eqns:
      if equation.primitive is check_p:
        yield equation.params["check"]
      elif EFFECT in equation.effects:
        yield from _checks_in(equation.params)


def _check(primitive: Primitive, params: Params, code: Any) -> Collected:
  return [], Codes({params["check"]: _per_device(code)})


def _call(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  return _run(params.get("call_jaxpr") or params["jaxpr"], *operands)


# One function for each jaxpr, so that a jit function called many times is still traced and lowered once.
_jit_bodies: weakref.WeakKeyDictionary[Any, Callable[..., Collected]] = weakref.WeakKeyDictionary()


def _specified(shardings: Sequence[Any]) -> list[Sharding | None]:
  """An equation's shardings, as `jax.jit` takes them."""
  return [sharding if isinstance(sharding, Sharding) else None for sharding in shardings]


def _jit(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  jaxpr = weakref.ref(params["jaxpr"])
  body = _jit_bodies.setdefault(params["jaxpr"], lambda *args: _run(jaxpr(), *args))
  body.__name__ = params["name"]
  body.__qualname__ = params["name"]

  in_shardings = _specified(params["in_shardings"])
  out_shardings = _specified(params["out_shardings"])
  return jax.jit(body, in_shardings=in_shardings, out_shardings=(out_shardings, None))(*operands)


def _scan(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  body = params["jaxpr"]
  if "num_carry" in params:
    fixed = params["num_consts"]
    carried = params["num_carry"]
  else:  # newer JAX
    fixed, carried, _ = map(len, params["ft_in"].unpack())
  consts = operands[:fixed]
  first = operands[fixed : fixed + carried]
  xs = operands[fixed + carried :]

  def step(carry: Any, x: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    state, codes = carry
    results, found = _run(body, *consts, *state, *x)
    return (results[:carried], _merge(codes, found)), results[carried:]

  options = {name: params[name] for name in ("length", "reverse", "unroll")}
  (last, codes), ys = lax.scan(step, (list(first), _passed(params)), xs, **options)
  return [*last, *ys], codes


def _while(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  condition = params["cond_jaxpr"]
  body = params["body_jaxpr"]
  if condition.out_avals[0].shape:
    raise NotImplementedError(
      f"The check at {next(_checks_in(params)).place} is in the derivative rule of a function that a batched "
      "while_loop calls, so it would also see rows that have finished. Differentiate inside vmap, not outside."
    )

  state_start = params["cond_nconsts"] + params["body_nconsts"]
  condition_consts = operands[: params["cond_nconsts"]]
  body_consts = operands[params["cond_nconsts"] : state_start]

  # A condition cannot return codes, so it runs before the loop and at the end of each step.
  def decide(state: Sequence[Any], codes: Codes) -> tuple[Any, Sequence[Any], Codes]:
    (again,), found = _run(condition, *condition_consts, *state)
    return again, state, _merge(codes, found)

  def step(carry: tuple[Any, Sequence[Any], Codes]) -> tuple[Any, Sequence[Any], Codes]:
    _, state, codes = carry
    state, found = _run(body, *body_consts, *state)
    return decide(state, _merge(codes, found))

  first = decide(list(operands[state_start:]), _passed({"in program order": (condition, body)}))
  _, state, codes = lax.while_loop(lambda carry: carry[0], step, first)
  return state, codes


def _cond(primitive: Primitive, params: Params, index: Any, *operands: Any) -> Collected:
  def branch(jaxpr: Any) -> Collected:
    results, found = _run(jaxpr, *operands)
    return results, Codes(_passed(params) | found)

  branches = [functools.partial(branch, jaxpr) for jaxpr in params["branches"]]
  platforms = params.get("branches_platforms")
  if platforms:  # only the branch of the platform may be lowered
    by_platform = {name: fn for names, fn in zip(platforms, branches) for name in names or ["default"]}
    return lax.platform_dependent(**by_platform)
  return lax.switch(index, branches)


def _trace(fn: Callable[..., Collected], jaxpr: Any) -> tuple[Any, list, Any]:
  """`fn` on the inputs of `jaxpr`: an open jaxpr, the values of its leading inputs, and the tree of its results."""
  traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*(var.aval for var in jaxpr.invars))
  opened = traced.jaxpr.replace(constvars=[], invars=[*traced.jaxpr.constvars, *traced.jaxpr.invars])
  return opened, traced.consts, jax.tree.structure(shapes)


def _remat(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  # Bound directly, since `jax.checkpoint` cannot say that this is the recomputation of a backward pass.
  jaxpr, consts, tree = _trace(functools.partial(_run, params["jaxpr"]), params["jaxpr"])
  prevent_cse = params["prevent_cse"]
  if isinstance(prevent_cse, tuple):
    prevent_cse = (False,) * len(consts) + prevent_cse
  return tree.unflatten(_bind(primitive, params | {"jaxpr": jaxpr, "prevent_cse": prevent_cse}, *consts, *operands))


def _shard_map(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  """Each shard returns its own codes, and the lowest of each check counts."""
  mesh = params["mesh"]
  manual = params["newly_manual_axes"]
  traced: list[Any] = []

  def body(*args: Any) -> Collected:
    results, codes = _run(params["jaxpr"], *args)
    return results, jax.tree.map(lambda code: code[None], codes)

  # `jax.shard_map` refuses some of the specs that its own gradient has. So it only provides the context for tracing.
  @jax.shard_map(mesh=mesh, in_specs=(), out_specs=(), axis_names=manual, check_vma=params["check_vma"])
  def trace_body() -> tuple:
    traced.extend(_trace(body, params["jaxpr"]))
    return ()

  jax.eval_shape(trace_body)
  jaxpr, consts, tree = traced

  stacked = PartitionSpec(tuple(axis for axis in mesh.axis_names if axis in manual))
  const_specs = [PartitionSpec()] * len(consts)
  code_specs = [stacked] * (tree.num_leaves - len(params["out_specs"]))
  changes = {
    "jaxpr": jaxpr,
    "in_specs": (*const_specs, *params["in_specs"]),
    "out_specs": (*params["out_specs"], *code_specs),
  }
  results, codes = tree.unflatten(_bind(primitive, params | changes, *consts, *operands))
  return results, jax.tree.map(lambda per_shard: _per_device(per_shard.min()), codes)


# The collected form of a function with a custom derivative may be differentiated later, and must then follow that rule.


def _custom_jvp(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  call = jax.custom_jvp(functools.partial(_run, params["call_jaxpr"]))

  @call.defjvp
  def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Collected, Collected]:
    (results, tangents), found = collect(functools.partial(jax.jvp, original), primals, tangents)
    codes = _emit_others(found, call(*primals)[1])
    return (results, codes), (tangents, jax.tree.map(zero_from_primal, codes))

  original = functools.partial(_bind, primitive, params)
  return call(*operands)


def _custom_vjp(primitive: Primitive, params: Params, *operands: Any) -> Collected:
  call = jax.custom_vjp(functools.partial(_run, params["call_jaxpr"]))

  def forward(*primals: Any) -> tuple[Collected, Any]:
    (results, pullback), found = collect(functools.partial(jax.vjp, original), *primals)
    return (results, _emit_others(found, call(*primals)[1])), pullback

  original = functools.partial(_bind, primitive, params)
  call.defvjp(forward, lambda pullback, cotangents: pullback(cotangents[0]))
  return call(*operands)


def _emit_others(found: Codes, codes: Codes) -> Codes:
  """Leaves in the program the checks of a derivative rule beyond the function's own `codes`, which have a result."""
  for check, code in found.items():
    if check not in codes:
      emit(check, code)
  return codes


_RULES: dict[str, Callable[..., Collected]] = {
  check_p.name: _check,
  "closed_call": _call,
  "cond": _cond,
  "custom_jvp_call": _custom_jvp,
  "custom_vjp_call": _custom_vjp,
  "eval_jaxpr": _call,
  "jit": _jit,
  "remat2": _remat,
  "scan": _scan,
  "shard_map": _shard_map,
  "while": _while,
}
