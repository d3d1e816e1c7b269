"""A traced function as tensors, and operations that merge their dimensions into classes.

A class is a set of dimensions that are split together or not at all.
"""

import math
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal
from jax.sharding import PartitionSpec

from MaxText.auto_shard import primitives
from MaxText.sharding.rules import Axes

_LIBRARY = re.compile(r"-packages.(jax|flax|optax|equinox|haiku)\W|contextlib\.py|^<")  # not where a user would look
Pins = tuple[Axes | None, ...]  # for each dimension its axes, or None if it is open


def pins_of(spec: PartitionSpec, rank: int) -> Pins:
  entries = (*spec, *[None] * (rank - len(spec)))
  return tuple(
    None if entry is PartitionSpec.UNCONSTRAINED else (entry,) if isinstance(entry, str) else tuple(entry or ())
    for entry in entries
  )


@dataclass(eq=False)
class Tensor:
  shape: tuple[int, ...]
  itemsize: int
  dims: list[int]  # each dimension's class
  from_params: bool
  from_inputs: bool
  has_gradient: bool
  pins: Pins | None = None

  @property
  def is_constant(self) -> bool:
    """Any device can make any part of it for nothing, so it ties no dimensions together."""
    return not (self.from_params or self.from_inputs)


@dataclass(eq=False)
class Operation:
  equation: JaxprEqn
  times: int
  operands: list[Tensor]
  results: list[Tensor]
  split: list[int] = field(default_factory=list)  # the class of each label that divides the work
  summed: list[int] = field(default_factory=list)
  whole: list[tuple[Tensor, int]] = field(default_factory=list)  # dimensions that it needs or makes whole
  flops: float = 0
  experts: list[int] = field(default_factory=list)  # classes that pick one of many weight matrices

  def __str__(self) -> str:
    traceback = self.equation.source_info.traceback
    frames: Sequence[Any] = traceback.frames if traceback else ()
    line = next((f" at {at.file_name}:{at.line_num}" for at in frames if not _LIBRARY.search(at.file_name)), "")
    return primitives.name_of(self.equation) + line


class Program:
  def __init__(self, jaxpr: Any, param_count: int) -> None:
    self._parents: list[int] = []
    self.divisors: list[int] = []  # of a class: what divides all of its dimensions
    self.tensors: list[Tensor] = []
    self.operations: list[Operation] = []
    self.pinned: list[tuple[Tensor, Pins, Operation]] = []
    self.looped: dict[int, Operation] = {}  # classes that a scan steps through
    self.unknown: list[Operation] = []
    arguments = [
      self._tensor(var.aval, i < param_count, i >= param_count, i < param_count) for i, var in enumerate(jaxpr.invars)
    ]
    self.params, self.inputs = arguments[:param_count], arguments[param_count:]
    self.outputs = self._walk(jaxpr, arguments, 1)
    self._settle()

  def pins_on_weights(self) -> Iterator[tuple[Tensor, Pins]]:
    """The constraints and shard_map specs that the function puts directly on its weights."""
    for tensor, pins, operation in self.pinned:
      source = tensor if "in_specs" in operation.equation.params else operation.operands[0]
      if source in self.params:
        yield source, pins

  def _find(self, dim: int) -> int:
    while self._parents[dim] != dim:
      self._parents[dim] = self._parents[self._parents[dim]]
      dim = self._parents[dim]
    return dim

  def _merge(self, one: int, other: int) -> None:
    root, child = sorted((self._find(one), self._find(other)))
    self._parents[child] = root
    self.divisors[root] = math.gcd(self.divisors[root], self.divisors[child])

  def _settle(self) -> None:
    for tensor in self.tensors:
      tensor.dims = list(map(self._find, tensor.dims))
    for operation in self.operations:
      for classes in (operation.split, operation.summed, operation.experts):
        classes[:] = map(self._find, classes)
      operation.whole = [(tensor, self._find(dim)) for tensor, dim in operation.whole]
    self.looped = {self._find(dim): operation for dim, operation in self.looped.items()}

  def _tensor(
    self, aval: Any, from_params: bool = False, from_inputs: bool = False, has_gradient: bool = False
  ) -> Tensor:
    shape, dtype = tuple(getattr(aval, "shape", ())), getattr(aval, "dtype", jnp.dtype(bool))  # tokens have neither
    dims = list(range(len(self._parents), len(self._parents) + len(shape)))
    self._parents += dims
    self.divisors += [size or 1 for size in shape]
    has_gradient = has_gradient and jnp.issubdtype(dtype, jnp.inexact)
    self.tensors.append(Tensor(shape, dtype.itemsize, dims, from_params, from_inputs, has_gradient))
    return self.tensors[-1]

  def _derived(self, variables: Sequence[Any], sources: Sequence[Tensor], gradient: bool = True) -> list[Tensor]:
    from_params, from_inputs = any(t.from_params for t in sources), any(t.from_inputs for t in sources)
    has_gradient = gradient and any(t.has_gradient for t in sources)
    return [self._tensor(var.aval, from_params, from_inputs, has_gradient) for var in variables]

  def _tie(self, one: Tensor, other: Tensor) -> None:
    """Merges the trailing dimensions that two tensors have in common."""
    if not (one.is_constant or other.is_constant):
      for pair in zip(reversed(one.dims), reversed(other.dims)):
        self._merge(*pair)

  def _walk(self, jaxpr: Any, arguments: Sequence[Tensor], times: int) -> list[Tensor]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip(jaxpr.invars, arguments))

    def read(var: Any) -> Tensor:
      return self._tensor(var.aval) if isinstance(var, Literal) or var not in values else values[var]

    for equation in _live_equations(jaxpr):
      operation = Operation(equation, times, list(map(read, equation.invars)), [])
      values.update(zip(equation.outvars, self._visit(operation)))
    return list(map(read, jaxpr.outvars))

  def _visit(self, operation: Operation) -> list[Tensor]:
    equation, operands = operation.equation, operation.operands
    name, params = equation.primitive.name, equation.params
    if all(tensor.is_constant for tensor in operands):
      return self._derived(equation.outvars, ())
    links = primitives.links_of(equation)
    if links is None:
      if control := {"scan": self._scan, "while": self._while, "cond": self._cond}.get(name):
        return control(operation)
      if name in ("sharding_constraint", "reshard", "mesh_cast", "shard_map"):
        return self._pin(operation)
      body = next((params[key] for key in ("jaxpr", "call_jaxpr", "fun_jaxpr", "call") if key in params), None)
      if body is not None and name != "pallas_call" and _takes(body, operands):
        return self._walk(body, operands, operation.times)
      self.unknown.append(operation)
    operation.results = self._derived(equation.outvars, operands, gradient=name != "stop_gradient")
    self._link(operation, links or primitives.Links([], []))
    return operation.results

  def _link(self, operation: Operation, links: primitives.Links) -> None:
    classes: dict[Hashable, int] = {}
    kept: set[Hashable] = set()
    for tensors, terms in ((operation.operands, links.operands), (operation.results, links.results)):
      for index, tensor in enumerate(tensors):
        labels = terms[index] if index < len(terms) else [None] * len(tensor.shape)
        for dim, size, label in zip(tensor.dims, tensor.shape, labels):
          if size < 2 or tensor.is_constant:
            continue
          if label is None or label == primitives.EXPERT:
            operation.whole.append((tensor, dim))
            operation.experts += [dim] if label else []
            continue
          self._merge(classes.setdefault(label, dim), dim)
          if tensors is operation.results:
            kept.add(label)
    operation.split, operation.flops = list(classes.values()), links.flops
    operation.summed = [dim for label, dim in classes.items() if label not in kept]
    if links.is_matmul and {tensor.from_inputs for tensor in operation.operands[:2]} == {True, False}:
      # A dimension that a weight shares with both an activation and the result picks among matrices.
      shared = set(links.operands[0]) & set(links.operands[1]) & kept
      operation.experts += [dim for label, dim in classes.items() if label in shared]
    self.operations.append(operation)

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
    equation, body = operation.equation, operation.equation.params["jaxpr"]

    def is_stacked(outer: Any, inner: Any) -> bool:
      return len(getattr(outer, "shape", ())) > len(getattr(inner.aval, "shape", ()))

    def stepping(whole: Tensor, part: Tensor) -> None:
      self._tie(whole, part)
      self.looped[whole.dims[0]] = operation

    # Which operands are scanned is read from their ranks, since the parameters that said so are gone in newer JAX.
    arguments, unscanned = list(operation.operands), len(operation.operands)
    for index, (tensor, var) in enumerate(zip(operation.operands, body.jaxpr.invars)):
      if is_stacked(tensor, var):
        (arguments[index],), unscanned = self._derived([var], [tensor]), unscanned - 1
        stepping(tensor, arguments[index])
    carries = sum(not is_stacked(outer.aval, inner) for outer, inner in zip(equation.outvars, body.jaxpr.outvars))
    times = operation.times * equation.params["length"]
    results = self._loop(operation, body, arguments, range(unscanned - carries, unscanned), times)
    for index in range(carries, len(results)):
      part = results[index]
      (results[index],) = self._derived([equation.outvars[index]], [part])
      stepping(results[index], part)
    return results

  def _while(self, operation: Operation) -> list[Tensor]:
    params, operands = operation.equation.params, operation.operands
    for_test, for_body = operands[: params["cond_nconsts"]], operands[params["cond_nconsts"] :]
    carried = range(params["body_nconsts"], len(for_body))
    results = self._loop(operation, params["body_jaxpr"], for_body, carried, operation.times)
    self._walk(params["cond_jaxpr"], for_test + results, operation.times)
    return results

  def _cond(self, operation: Operation) -> list[Tensor]:
    results = self._derived(operation.equation.outvars, operation.operands)
    for branch in operation.equation.params["branches"]:
      for result, option in zip(results, self._walk(branch, operation.operands[1:], operation.times)):
        self._tie(result, option)
    return results

  def _pin(self, operation: Operation) -> list[Tensor]:
    params, operands = operation.equation.params, operation.operands
    operation.results = results = self._derived(operation.equation.outvars, operands)
    if "in_specs" in params:
      specs = zip(operands + results, (*params["in_specs"], *params["out_specs"]))
    else:
      self._tie(operands[0], results[0])
      specs = zip(results, [getattr(params.get("sharding") or params["dst_sharding"], "spec", PartitionSpec())])
    for tensor, spec in specs:
      pins = pins_of(spec, len(tensor.shape))
      pins = tuple(None if dim in params.get("unconstrained_dims", ()) else pin for dim, pin in enumerate(pins))
      self.pinned.append((tensor, pins, operation))
      if tensor in results:
        tensor.pins = pins
    return results


def _takes(body: Any, operands: Sequence[Tensor]) -> bool:
  variables = getattr(getattr(body, "jaxpr", body), "invars", ())
  return [getattr(var.aval, "shape", ()) for var in variables] == [tensor.shape for tensor in operands]


def _live_equations(jaxpr: Any) -> list[JaxprEqn]:
  """Work whose result nothing uses is never run, and must not sway the plan."""
  needed, live = {var for var in jaxpr.outvars if not isinstance(var, Literal)}, []
  for equation in reversed(jaxpr.eqns):
    if not needed.isdisjoint(equation.outvars):
      needed.update(var for var in equation.invars if not isinstance(var, Literal))
      live.append(equation)
  return live[::-1]
