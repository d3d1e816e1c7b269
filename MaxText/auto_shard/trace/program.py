"""Walks a jaxpr, with its calls, loops and branches, into one list of labelled operations."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import PartitionSpec

from MaxText.auto_shard.trace.graph import Body, Classes, Kind, Operation, Pins, Tensor, Term, Use, bytes_of, pins_of
from MaxText.auto_shard.trace.primitives import GROUPS, Links
from MaxText.auto_shard.trace.registry import links_of, shape_of

_CONSTRAINTS = ("sharding_constraint", "reshard", "mesh_cast")
_BODY_PARAMS = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")  # where the primitives that call a function keep it


class _Site(NamedTuple):
  """An equation in its place."""

  body: Body
  number: int
  equation: Any
  times: int
  is_backward: bool


def opened(jaxpr: Any) -> Any:
  """Without its constants' values, where JAX tells the two apart."""
  return getattr(jaxpr, "jaxpr", jaxpr)


class Program:
  """A traced function. `arguments` and `outputs` are the results of operations of those kinds."""

  def __init__(self, jaxpr: Any) -> None:
    self._classes = Classes()
    self.tensors: list[Tensor] = []
    self.operations: list[Operation] = []
    self.body = Body(jaxpr)

    top = _Site(self.body, 0, None, times=1, is_backward=False)
    self.arguments = [self._mark(Kind.ARGUMENT, top, [], var).results[0] for var in opened(jaxpr).invars]
    self.outputs = []
    results = self._walk(self.body, self.arguments, top)
    for index, (var, result) in enumerate(zip(opened(jaxpr).outvars, results)):
      output = self._mark(Kind.OUTPUT, top, [result], var)
      self.body.returns[index] = Use(output, 0)
      self.outputs += output.results

    find = self._classes.find
    for tensor in self.tensors:
      tensor.dims = list(map(find, tensor.dims))
    for operation in self.operations:
      operation.classes = list(map(find, operation.classes))

    self.matmuls = [operation for operation in self.operations if operation.flops]  # and convolutions and kernels
    self.unknown = [operation for operation in self.operations if operation.kind is Kind.UNKNOWN]
    self.has_backward = any(operation.is_backward for operation in self.operations)
    self.fragile: dict[int, Operation] = {}  # classes that no weight may split, as XLA would pass that on
    for operation in self.matmuls:
      arrays = operation.operands + operation.results
      self.fragile.update({arrays[array].dims[dim]: operation for array, dim in operation.fragile})
    self.looped: dict[int, Operation] = {}  # classes that a scan steps through
    for operation in self.operations:
      if operation.kind is Kind.SLICE:
        self.looped.setdefault(operation.operands[0].dims[0], operation)

  # Making operations

  def _tensor(self, variable: Any) -> Tensor:
    shape = tuple(shape_of(variable))
    dtype = getattr(variable.aval, "dtype", jnp.dtype(bool))  # a token has none
    tensor = Tensor(shape, dtype, bytes_of(shape, dtype), self._classes.add(len(shape)))
    self.tensors.append(tensor)
    return tensor

  def _operation(
    self, kind: Kind, site: _Site, operands: Sequence[Tensor], variables: Sequence[Any], links: Links
  ) -> Operation:
    operation = Operation(kind, site.equation, site.times, site.is_backward, len(self.operations), flops=links.flops)
    self.operations.append(operation)
    numbers: dict[Hashable, int] = {}

    def term_of(tensor: Tensor, terms: Sequence[Any], index: int) -> Term:
      names = terms[index] if index < len(terms) else [None] * len(tensor.shape)
      term: list[int | None] = []
      for name, size in zip(names, tensor.shape):
        if name is None or size < 2:
          term.append(None)
          continue
        if name not in numbers:
          numbers[name] = len(numbers)
          operation.divisors.append(links.divisors.get(name, size))
          operation.classes += self._classes.add(1)
        label = numbers[name]
        operation.divisors[label] = math.gcd(operation.divisors[label], size)
        term.append(label)
      self._join(operation, tensor, term)
      return tuple(term)

    for index, operand in enumerate(operands):
      self._attach(operation, operand, term_of(operand, links.operands, index))
    for index, variable in enumerate(variables):
      result = self._tensor(variable)
      result.producer = operation
      result.term = term_of(result, links.results, index)
      operation.results.append(result)
    operation.groups = numbers.get(GROUPS)
    operation.fragile = links.fragile
    return operation

  def _join(self, operation: Operation, tensor: Tensor, term: Sequence[int | None]) -> None:
    if not tensor.is_constant:
      for dim, label in zip(tensor.dims, term):
        if label is not None:
          self._classes.merge(operation.classes[label], dim)

  def _attach(self, operation: Operation, operand: Tensor, term: Term) -> Use:
    use = Use(operation, len(operation.operands))
    operation.operands.append(operand)
    operation.operand_terms.append(term)
    operand.uses.append(use)
    return use

  def _mark(self, kind: Kind, site: _Site, operands: Sequence[Tensor], variable: Any) -> Operation:
    """An operation that passes a value on. A leading dimension that only one side has is whole."""
    ranks = [*(len(operand.shape) for operand in operands), len(shape_of(variable))]
    terms = [[None] * (rank - min(ranks)) + list(range(min(ranks))) for rank in ranks]
    return self._operation(kind, site, operands, [variable], Links(terms[:-1], terms[-1:]))

  def _add_source(self, operation: Operation, tensor: Tensor) -> Use:
    """Gives a carry another operand: what a loop's body or a branch returns."""
    term = operation.results[0].term
    self._join(operation, tensor, term)
    return self._attach(operation, tensor, term)

  # Walking

  def _walk(self, body: Body, arguments: Sequence[Tensor], around: _Site) -> list[Tensor]:
    """Adds the operations of a body, and returns its results."""
    jaxpr = opened(body.jaxpr)
    values = dict(zip(jaxpr.invars, arguments))
    body.made.update({var: tensor for var, tensor in values.items() if not tensor.is_constant})

    def read(var: Any) -> Tensor:
      return self._tensor(var) if isinstance(var, Literal) or var not in values else values[var]

    for number, equation in _live_equations(jaxpr):
      is_backward = around.is_backward or _is_transposed(equation)
      site = _Site(body, number, equation, around.times, is_backward)
      values.update(zip(equation.outvars, self._visit(site, list(map(read, equation.invars)))))
    return list(map(read, jaxpr.outvars))

  def _visit(self, site: _Site, operands: list[Tensor]) -> list[Tensor]:
    """Adds an equation, or those within it, and returns its results."""
    equation = site.equation
    if all(tensor.is_constant for tensor in operands):
      return list(map(self._tensor, equation.outvars))

    links = links_of(equation)
    if links is None:
      results = self._follow(site, operands)
      if results is not None:
        return results
      return self._operation(Kind.UNKNOWN, site, operands, equation.outvars, Links([], [])).results

    operation = self._operation(Kind.COMPUTE, site, operands, equation.outvars, links)
    site.body.reads.update({(site.number, index): Use(operation, index) for index in range(len(operands))})
    site.body.made.update(zip(equation.outvars, operation.results))
    return operation.results

  def _follow(self, site: _Site, operands: list[Tensor]) -> list[Tensor] | None:
    """The results of a loop, a branch, a constraint or a call. None if the equation is none of those."""
    name = site.equation.primitive.name
    special = {"scan": self._scan, "while": self._while, "cond": self._cond, "shard_map": self._shard_map}
    if name in special:
      return special[name](site, operands)
    if name in _CONSTRAINTS:
      return self._constraint(site, operands)

    params = site.equation.params
    key = next((key for key in _BODY_PARAMS if key in params), None)
    if key is None or name == "pallas_call" or not _takes(params[key], operands):
      return None
    body = self._inner(site, key)
    if params.get("differentiated"):  # a recomputation, which shares no gather with the forward pass
      variables = opened(body.jaxpr).invars
      operands = [self._enter(Kind.ENTER, site, index, operands, var) for index, var in enumerate(variables)]
    return self._walk(body, operands, site)

  def _inner(self, site: _Site, key: str) -> Body:
    body = Body(site.equation.params[key])
    site.body.inner.setdefault(site.number, {})[key] = body
    return body

  def _enter(self, kind: Kind, site: _Site, index: int, operands: Sequence[Tensor], var: Any) -> Tensor:
    """What the equation's operand is within a body, as its variable `var`."""
    if operands[index].is_constant and kind is not Kind.CARRY:
      return self._tensor(var)
    operation = self._mark(kind, site, [operands[index]], var)
    site.body.reads[site.number, index] = Use(operation, 0)
    return operation.results[0]

  def _loop(self, site: _Site, body: Body, arguments: list[Tensor], carried: slice, trips: int) -> list[Tensor]:
    """Walks a loop's body once, and returns the loop's results: first the carries, then any stacks."""
    start = len(self.operations)
    results = self._walk(body, arguments, site._replace(times=site.times * trips))
    carries = arguments[carried]
    for index, carry in enumerate(carries):
      assert carry.producer
      body.returns[index] = self._add_source(carry.producer, results[index])

    stacks = []
    for index in range(len(carries), len(results)):
      stack = self._mark(Kind.STACK, site, [results[index]], site.equation.outvars[index])
      body.returns[index] = Use(stack, 0)
      stacks += stack.results

    for tensor in arguments + stacks:
      if tensor.producer:
        tensor.producer.loop = range(start, len(self.operations))
    exits = [self._mark(Kind.EXIT, site, [carry], var).results[0] for carry, var in zip(carries, site.equation.outvars)]
    site.body.made.update(zip(site.equation.outvars, exits + stacks))
    return exits + stacks

  def _scan(self, site: _Site, operands: list[Tensor]) -> list[Tensor]:
    body = self._inner(site, "jaxpr")
    jaxpr = opened(body.jaxpr)

    # Which operands are scanned is read from their ranks, since the parameters that said so are gone in newer JAX.
    unscanned = sum(len(tensor.shape) == len(shape_of(var)) for tensor, var in zip(operands, jaxpr.invars))
    pairs = zip(site.equation.outvars, jaxpr.outvars)
    carries = sum(len(shape_of(outer)) == len(shape_of(inner)) for outer, inner in pairs)
    constants = unscanned - carries

    kinds = [Kind.ENTER] * constants + [Kind.CARRY] * carries + [Kind.SLICE] * (len(operands) - unscanned)
    arguments = [self._enter(kinds[index], site, index, operands, var) for index, var in enumerate(jaxpr.invars)]
    return self._loop(site, body, arguments, slice(constants, unscanned), site.equation.params["length"])

  def _while(self, site: _Site, operands: list[Tensor]) -> list[Tensor]:
    params = site.equation.params
    body = self._inner(site, "body_jaxpr")
    first = params["cond_nconsts"]
    constants = params["body_nconsts"]

    arguments = []
    for index, var in enumerate(opened(body.jaxpr).invars):
      kind = Kind.ENTER if index < constants else Kind.CARRY
      arguments.append(self._enter(kind, site, first + index, operands, var))
    results = self._loop(site, body, arguments, slice(constants, None), trips=1)
    self._walk(self._inner(site, "cond_jaxpr"), operands[:first] + arguments[constants:], site)
    return results

  def _cond(self, site: _Site, operands: list[Tensor]) -> list[Tensor]:
    branches = list(map(Body, site.equation.params["branches"]))
    site.body.inner[site.number] = {"branches": branches}
    options = [self._walk(branch, operands[1:], site) for branch in branches]

    results = []
    for index, var in enumerate(site.equation.outvars):
      choice = self._mark(Kind.CARRY, site, [], var)
      for branch, option in zip(branches, options):
        branch.returns[index] = self._add_source(choice, option[index])
      results += choice.results
    site.body.made.update(zip(site.equation.outvars, results))
    return results

  def _pinned(self, site: _Site, operands: Sequence[Tensor], var: Any, pins: Pins) -> Tensor:
    operation = self._mark(Kind.PIN, site, operands, var)
    operation.pins = pins
    return operation.results[0]

  def _constraint(self, site: _Site, operands: list[Tensor]) -> list[Tensor]:
    params = site.equation.params
    (var,) = site.equation.outvars
    sharding = params.get("sharding") or params["dst_sharding"]
    pins = pins_of(getattr(sharding, "spec", PartitionSpec()), len(shape_of(var)))
    pins = tuple(None if index in params.get("unconstrained_dims", ()) else pin for index, pin in enumerate(pins))

    result = self._pinned(site, operands, var, pins)
    assert result.producer
    site.body.reads[site.number, 0] = Use(result.producer, 0)
    return [result]

  def _shard_map(self, site: _Site, operands: list[Tensor]) -> list[Tensor]:
    """Its specs are pins, and its body is not walked. Axes that it leaves to the compiler stay open."""
    params = site.equation.params
    mesh = params["mesh"]
    manual = params.get("manual_axes", params.get("newly_manual_axes", mesh.axis_names))
    is_partly_manual = any(size > 1 and axis not in manual for axis, size in mesh.shape.items())

    def pins(spec: PartitionSpec, var: Any) -> Pins:
      return tuple(pin or None if is_partly_manual else pin for pin in pins_of(spec, len(shape_of(var))))

    given = zip(operands, site.equation.invars, params["in_specs"])
    shards = [self._pinned(site, [tensor], var, pins(spec, var)) for tensor, var, spec in given]
    inside = self._operation(Kind.MANUAL, site, shards, site.equation.outvars, Links([], []))
    made = zip(inside.results, site.equation.outvars, params["out_specs"])
    return [self._pinned(site, [tensor], var, pins(spec, var)) for tensor, var, spec in made]


def _is_transposed(equation: JaxprEqn) -> bool:
  """Whether JAX made the equation for a backward pass."""
  stack = equation.source_info.name_stack.stack
  return any(entry.name == "transpose" and type(entry).__name__ == "Transform" for entry in stack)


def _takes(body: Any, operands: Sequence[Tensor]) -> bool:
  """Whether a primitive passes its operands to this function as they are."""
  variables = getattr(opened(body), "invars", ())
  return list(map(shape_of, variables)) == [tensor.shape for tensor in operands]


def _live_equations(jaxpr: Any) -> list[tuple[int, JaxprEqn]]:
  """Those whose results are used, with their indices. The others must not sway the plan."""
  needed = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
  live = []
  for number, equation in reversed(list(enumerate(jaxpr.eqns))):
    if not needed.isdisjoint(equation.outvars):
      needed.update(var for var in equation.invars if not isinstance(var, Literal))
      live.append((number, equation))
  return live[::-1]
