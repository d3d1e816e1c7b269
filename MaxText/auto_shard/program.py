"""Walks a jaxpr, with its calls, loops and branches, and merges the dimensions of its tensors into classes."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import PartitionSpec

from MaxText.auto_shard.graph import Classes, Operation, Pins, Tensor, pins_of
from MaxText.auto_shard.primitives import EXPERT, Labels, Links
from MaxText.auto_shard.registry import links_of, shape_of

_PINNING = ("sharding_constraint", "reshard", "mesh_cast", "shard_map")
_BODY_PARAMS = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")  # where the primitives that call a function keep it


class Program:
  """A traced function, whose first `param_count` arguments are weights."""

  def __init__(self, jaxpr: Any, param_count: int) -> None:
    self._classes = Classes()
    self.divisors = self._classes.divisors
    self.tensors: list[Tensor] = []
    self.operations: list[Operation] = []
    self.pinned: list[tuple[Tensor, Pins, Operation]] = []  # by the function's own constraints
    self.looped: dict[int, Operation] = {}  # classes that a scan steps through
    self.unknown: list[Operation] = []  # those without a rule

    self.params = [self._tensor(var, from_params=True, has_gradient=True) for var in jaxpr.invars[:param_count]]
    self.inputs = [self._tensor(var, from_inputs=True) for var in jaxpr.invars[param_count:]]
    self.outputs = self._walk(jaxpr, self.params + self.inputs, times=1)
    self._settle()

  def pins_on_weights(self) -> Iterator[tuple[Tensor, Pins]]:
    """The constraints and shard_map specs that the function puts directly on its weights."""
    for tensor, pins, operation in self.pinned:
      source = tensor if "in_specs" in operation.equation.params else operation.operands[0]
      if source in self.params:
        yield source, pins

  def _settle(self) -> None:
    """Replaces each dimension's number with its class's, now that all merges are made."""
    find = self._classes.find
    for tensor in self.tensors:
      tensor.dims = list(map(find, tensor.dims))
    for operation in self.operations:
      operation.split = list(map(find, operation.split))
      operation.summed = list(map(find, operation.summed))
      operation.experts = list(map(find, operation.experts))
      operation.whole = [(tensor, find(dim)) for tensor, dim in operation.whole]
    self.looped = {find(dim): operation for dim, operation in self.looped.items()}

  def _tensor(
    self, variable: Any, from_params: bool = False, from_inputs: bool = False, has_gradient: bool = False
  ) -> Tensor:
    """A new tensor, each of whose dimensions is in a class of its own."""
    shape = tuple(shape_of(variable))
    dtype = getattr(variable.aval, "dtype", jnp.dtype(bool))  # a token has none
    tensor = Tensor(
      shape=shape,
      itemsize=dtype.itemsize,
      dims=[self._classes.add(size) for size in shape],
      from_params=from_params,
      from_inputs=from_inputs,
      has_gradient=has_gradient and jnp.issubdtype(dtype, jnp.inexact),
    )
    self.tensors.append(tensor)
    return tensor

  def _derived(self, variables: Sequence[Any], sources: Sequence[Tensor], gradient: bool = True) -> list[Tensor]:
    """New tensors that are computed from the sources."""
    from_params = any(source.from_params for source in sources)
    from_inputs = any(source.from_inputs for source in sources)
    has_gradient = gradient and any(source.has_gradient for source in sources)
    return [self._tensor(var, from_params, from_inputs, has_gradient) for var in variables]

  def _tie(self, one: Tensor, other: Tensor) -> None:
    """Merges the trailing dimensions that two tensors have in common."""
    if not (one.is_constant or other.is_constant):
      for pair in zip(reversed(one.dims), reversed(other.dims)):
        self._classes.merge(*pair)

  def _walk(self, jaxpr: Any, arguments: Sequence[Tensor], times: int) -> list[Tensor]:
    """Adds a jaxpr that runs so many times, and returns its results."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(jaxpr.invars, arguments))

    def read(var: Any) -> Tensor:
      return self._tensor(var) if isinstance(var, Literal) or var not in values else values[var]

    for equation in _live_equations(jaxpr):
      operation = Operation(equation, times, list(map(read, equation.invars)))
      values.update(zip(equation.outvars, self._visit(operation)))
    return list(map(read, jaxpr.outvars))

  def _visit(self, operation: Operation) -> list[Tensor]:
    """Adds an operation, or those within it, and returns its results."""
    equation = operation.equation
    if all(tensor.is_constant for tensor in operation.operands):
      return self._derived(equation.outvars, ())

    links = links_of(equation)
    if links is None:
      results = self._follow(operation)
      if results is not None:
        return results
      self.unknown.append(operation)
      links = Links([], [])

    has_gradient = equation.primitive.name != "stop_gradient"
    operation.results = self._derived(equation.outvars, operation.operands, has_gradient)
    self._link(operation, links)
    self.operations.append(operation)
    return operation.results

  def _follow(self, operation: Operation) -> list[Tensor] | None:
    """The results of a loop, a branch, a constraint or a call. None if the operation is none of those."""
    name = operation.equation.primitive.name
    control_flow = {"scan": self._scan, "while": self._while, "cond": self._cond}
    if name in control_flow:
      return control_flow[name](operation)
    if name in _PINNING:
      return self._pin(operation)

    params = operation.equation.params
    body = next((params[key] for key in _BODY_PARAMS if key in params), None)
    if body is not None and name != "pallas_call" and _takes(body, operation.operands):
      return self._walk(body, operation.operands, operation.times)
    return None

  def _link(self, operation: Operation, links: Links) -> None:
    """Merges the dimensions that have one label, and notes in the operation what becomes of each."""
    of_operands = _labelled(operation.operands, links.operands)
    of_results = _labelled(operation.results, links.results)

    classes: dict[Hashable, int] = {}
    for tensor, dim, label in of_operands + of_results:
      if label == EXPERT:
        operation.experts.append(dim)
      if label in (None, EXPERT):
        operation.whole.append((tensor, dim))
      else:
        self._classes.merge(classes.setdefault(label, dim), dim)

    kept = {label for _, _, label in of_results}
    operation.split = list(classes.values())
    operation.summed = [dim for label, dim in classes.items() if label not in kept]
    operation.flops = links.flops

    if links.is_matmul and operation.operands[0].from_inputs != operation.operands[1].from_inputs:
      # A dimension that a weight shares with both an activation and the result picks among matrices.
      shared = set(links.operands[0]) & set(links.operands[1]) & kept
      operation.experts += [dim for label, dim in classes.items() if label in shared]

  def _loop(self, operation: Operation, body: Any, given: list[Tensor], carried: range, times: int) -> list[Tensor]:
    """Walks a loop's body once. What it carries may come to depend on any operand, and keeps its classes throughout."""
    arguments = list(given)
    for index in carried:
      (arguments[index],) = self._derived([body.jaxpr.invars[index]], operation.operands)
      self._tie(arguments[index], given[index])

    results = self._walk(body, arguments, times)
    for position, index in enumerate(carried):
      self._tie(arguments[index], results[position])
      results[position] = arguments[index]
    return results

  def _scan(self, operation: Operation) -> list[Tensor]:
    equation = operation.equation
    body = equation.params["jaxpr"]

    def step_through(whole: Tensor, part: Tensor) -> None:
      self._tie(whole, part)
      self.looped[whole.dims[0]] = operation

    # Which operands are scanned is read from their ranks, since the parameters that said so are gone in newer JAX.
    arguments = list(operation.operands)
    unscanned = len(arguments)  # the constants, and after them the carries
    for index, (tensor, inner) in enumerate(zip(operation.operands, body.jaxpr.invars)):
      if len(tensor.shape) > len(shape_of(inner)):
        (arguments[index],) = self._derived([inner], [tensor])
        step_through(tensor, arguments[index])
        unscanned -= 1

    result_pairs = zip(equation.outvars, body.jaxpr.outvars)
    carries = len([outer for outer, inner in result_pairs if len(shape_of(outer)) <= len(shape_of(inner))])
    times = operation.times * equation.params["length"]
    results = self._loop(operation, body, arguments, range(unscanned - carries, unscanned), times)

    for index in range(carries, len(results)):
      part = results[index]
      (results[index],) = self._derived([equation.outvars[index]], [part])
      step_through(results[index], part)
    return results

  def _while(self, operation: Operation) -> list[Tensor]:
    params = operation.equation.params
    for_condition = operation.operands[: params["cond_nconsts"]]
    for_body = operation.operands[params["cond_nconsts"] :]
    carried = range(params["body_nconsts"], len(for_body))

    results = self._loop(operation, params["body_jaxpr"], for_body, carried, operation.times)
    self._walk(params["cond_jaxpr"], for_condition + results, operation.times)
    return results

  def _cond(self, operation: Operation) -> list[Tensor]:
    results = self._derived(operation.equation.outvars, operation.operands)
    for branch in operation.equation.params["branches"]:
      for result, option in zip(results, self._walk(branch, operation.operands[1:], operation.times)):
        self._tie(result, option)
    return results

  def _pin(self, operation: Operation) -> list[Tensor]:
    """Notes the specs of a constraint, or of a shard_map, whose body is not walked."""
    params = operation.equation.params
    results = self._derived(operation.equation.outvars, operation.operands)
    operation.results = results

    if "in_specs" in params:
      specs = zip(operation.operands + results, (*params["in_specs"], *params["out_specs"]))
    else:
      self._tie(operation.operands[0], results[0])
      sharding = params.get("sharding") or params["dst_sharding"]
      specs = zip(results, [getattr(sharding, "spec", PartitionSpec())])

    unconstrained = params.get("unconstrained_dims", ())
    for tensor, spec in specs:
      pins = pins_of(spec, len(tensor.shape))
      pins = tuple(None if index in unconstrained else pin for index, pin in enumerate(pins))
      self.pinned.append((tensor, pins, operation))
      if tensor in results:
        tensor.pins = pins
    return results


def _labelled(tensors: Sequence[Tensor], terms: Sequence[Labels]) -> list[tuple[Tensor, int, Hashable]]:
  """Each dimension that could be split, with its tensor and its label."""
  found = []
  for index, tensor in enumerate(tensors):
    if tensor.is_constant:
      continue
    labels = terms[index] if index < len(terms) else [None] * len(tensor.shape)
    found += [(tensor, dim, label) for dim, size, label in zip(tensor.dims, tensor.shape, labels) if size > 1]
  return found


def _takes(body: Any, operands: Sequence[Tensor]) -> bool:
  """Whether a primitive passes its operands to this function as they are."""
  variables = getattr(getattr(body, "jaxpr", body), "invars", ())
  return list(map(shape_of, variables)) == [tensor.shape for tensor in operands]


def _live_equations(jaxpr: Any) -> list[JaxprEqn]:
  """Those whose results are used. The others are never run, and must not sway the plan."""
  needed = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
  live = []
  for equation in reversed(jaxpr.eqns):
    if not needed.isdisjoint(equation.outvars):
      needed.update(var for var in equation.invars if not isinstance(var, Literal))
      live.append(equation)
  return live[::-1]
