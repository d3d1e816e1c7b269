"""Copies a jaxpr with a constraint on every value, within its loops, branches, calls and recomputations too."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal, Var
from jax.sharding import AbstractMesh

from MaxText.auto_shard.apply.equations import Equations
from MaxText.auto_shard.apply.routes import Routes, Spec
from MaxText.auto_shard.apply.shards import PRIMITIVES, Sharded
from MaxText.auto_shard.search.solution import Solution
from MaxText.auto_shard.trace.graph import Body, Kind, Tensor, Use, upstream
from MaxText.auto_shard.trace.program import opened


def _can_constrain(var: Any) -> bool:
  """Not scalars, keys, tokens, references or arrays on the host."""
  aval = var.aval
  if isinstance(var, Literal) or not isinstance(aval, jax.core.ShapedArray) or not aval.shape:
    return False
  is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
  return not is_key and aval.dtype != jax.dtypes.float0 and aval.memory_space == jax.memory.Space.Device


def _is_shrinking_sum(tensor: Tensor) -> bool:
  producer = tensor.producer
  return bool(producer and producer.summed and 2 * tensor.bytes < sum(each.bytes for each in producer.operands))


class _Rewriter:
  """Of one body. `near` is the equation whose source line a new one takes."""

  def __init__(self, body: Body, solution: Solution, templates: Equations) -> None:
    self._body = body
    self._solution = solution
    self._routes = Routes(solution)
    self._templates = templates
    self._equations: list[Any] = []
    self._renamed: dict[Any, Any] = {}  # each variable's constrained form
    self._resharded: dict[tuple[Any, Spec, bool], Any] = {}
    self._sums: list[Any] = []  # the variables of shrinking sums since the last backward loop

  def run(self) -> Any:
    body = self._body
    jaxpr = opened(body.jaxpr)
    for var in jaxpr.invars:  # or XLA would give one the layout of its first reader
      if var in body.made and _can_constrain(var):
        self._renamed[var] = self._first(var, body.made[var], None)
    for number, equation in enumerate(jaxpr.eqns):
      uses = [body.reads.get((number, index)) for index in range(len(equation.invars))]
      operands = [self._read(var, use, equation) for var, use in zip(equation.invars, uses)]
      if equation.primitive.name == "scan":
        operands = self._after_earlier_sums(operands, uses, equation)

      new = self._on_shards(equation, uses) or equation.replace(params=equation.params | self._inner(number))
      self._equations.append(new.replace(invars=operands, outvars=equation.outvars, source_info=equation.source_info))
      self._define(equation.outvars, equation)
    results = [self._read(var, body.returns.get(index), None) for index, var in enumerate(jaxpr.outvars)]

    rewritten = jaxpr.replace(eqns=self._equations, outvars=results, debug_info=jaxpr.debug_info)
    return rewritten if jaxpr is body.jaxpr else body.jaxpr.replace(jaxpr=rewritten)

  def _inner(self, number: int) -> dict[str, Any]:
    """The equation's parameters that hold functions, rewritten."""

    def rewrite(body: Body) -> Any:
      return _Rewriter(body, self._solution, self._templates).run()

    found = self._body.inner.get(number, {}).items()
    return {key: rewrite(one) if isinstance(one, Body) else tuple(map(rewrite, one)) for key, one in found}

  def _add(self, template: Any, operands: list[Any], near: Any) -> Any:
    """Adds an equation that passes its operands on, and returns the first."""
    results = [Var(operand.aval) for operand in operands]
    source_info = near.source_info if near else template.source_info
    self._equations.append(template.replace(invars=operands, outvars=results, source_info=source_info))
    return results[0]

  def _constrained(self, var: Any, spec: Spec, near: Any, is_stop: bool = False) -> Any:
    if (var, spec, is_stop) not in self._resharded:
      template = self._templates.stop(var.aval, spec) if is_stop else self._templates.constraint(spec)
      self._resharded[var, spec, is_stop] = self._add(template, [var], near)
    return self._resharded[var, spec, is_stop]

  def _define(self, variables: Sequence[Any], near: Any) -> None:
    for var in variables:
      tensor = self._body.made.get(var)
      if tensor is None:
        continue
      if _is_shrinking_sum(tensor):
        self._sums.append(var)
      if not _can_constrain(var):
        continue
      assert tensor.producer
      if tensor.producer.kind is Kind.EXIT:  # the loop's result lies as its carry does
        carried = self._first(var, tensor.producer.operands[0], near)
        self._renamed[var] = self._read(carried, Use(tensor.producer, 0), near)
      else:
        self._renamed[var] = self._first(var, tensor, near)

  def _first(self, var: Any, tensor: Tensor, near: Any) -> Any:
    spec = self._routes.first(tensor)
    return var if spec is None else self._constrained(var, spec, near)

  def _read(self, var: Any, use: Use | None, near: Any) -> Any:
    if not _can_constrain(var):
      return var
    var = self._renamed.get(var, var)
    specs = self._routes.to(use) if use else []
    for count, spec in enumerate(specs, 1):
      var = self._constrained(var, spec, near, is_stop=count < len(specs))
    return var

  def _on_shards(self, equation: Any, uses: Sequence[Use | None]) -> Any:
    """The equation in a form that XLA need not partition, if it is one that XLA partitions badly."""
    result = self._body.made.get(equation.outvars[0]) if equation.primitive.name in PRIMITIVES else None
    if result is None or not all(_can_constrain(var) or not var.aval.shape for var in equation.invars):
      return None
    made = self._routes.as_made(result)
    split = Sharded(
      primitive=equation.primitive,
      params=tuple((key, None if key == "out_sharding" else value) for key, value in equation.params.items()),
      avals=tuple(var.aval for var in equation.invars),
      operands=tuple(self._routes.as_read(use) for use in uses if use),
      summed=self._routes.summed_over(result),
      made=made,
      target=self._routes.first(result) or made,
    )
    return self._templates.on_shards(split)

  def _after_earlier_sums(self, operands: list[Any], uses: Sequence[Use | None], near: Any) -> list[Any]:
    """Makes a backward loop wait for the sums that come before it in the function: the loss, and the head's gradient.

    XLA may put those off until after the loop, and would hold the logits all the while.
    """
    entries = [use.operation for use in uses if use]
    carried = [
      index
      for index, use in enumerate(uses)
      if use and use.operation.kind is Kind.CARRY and not use.operation.operands[0].is_constant
    ]
    if not (carried and entries[0].is_backward and self._sums):
      return operands

    first = min(producer.position for var in self._sums if (producer := self._body.made[var].producer))
    needed = upstream((entry.operands[0] for entry in entries), lambda operation: operation.position > first)
    sums = [self._renamed.get(var, var) for var in self._sums if self._body.made[var] not in needed]
    self._sums.clear()
    waiting = list(operands)
    if sums:
      waiting[carried[0]] = self._add(self._templates.barrier, [operands[carried[0]], *sums], near)
    return waiting


def constrained_jaxpr(solution: Solution, mesh: AbstractMesh) -> Any:
  """The function's closed jaxpr. All axes of the mesh are Auto."""
  body = solution.function.program.body
  return _Rewriter(body, solution, Equations(mesh)).run() if solution.machine.axes else body.jaxpr
