"""Writes a solution into its jaxpr, as a sharding constraint on every value, so that XLA has nothing left to choose."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal, Var
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from MaxText.auto_shard.search.resharding import REPLICATED, Placement, divides, settled, transfers
from MaxText.auto_shard.search.solution import SUMS, Solution
from MaxText.auto_shard.trace.graph import Body, Kind, Tensor, Use, upstream
from MaxText.auto_shard.trace.program import opened
from MaxText.sharding.layout import partition_spec


def _can_constrain(var: Any) -> bool:
  """Not scalars, keys, tokens, references or arrays on the host."""
  aval = var.aval
  if isinstance(var, Literal) or not isinstance(aval, jax.core.ShapedArray) or not aval.shape:
    return False
  is_key = jax.dtypes.issubdtype(aval.dtype, jax.dtypes.extended)
  return not is_key and aval.dtype != jax.dtypes.float0 and aval.memory_space == jax.memory.Space.Device


class _Writer:
  def __init__(self, solution: Solution, mesh: Mesh | AbstractMesh) -> None:
    self._solution = solution
    self._regions = solution.function.regions
    self._mesh = mesh
    self._template = functools.cache(self._trace_constraint)

  def _trace_constraint(self, rank: int, spec: PartitionSpec) -> Any:
    """An equation to copy, so that its parameters are whatever this JAX expects."""
    array = jax.ShapeDtypeStruct((self._mesh.size,) * rank, "float32")
    traced = jax.make_jaxpr(lambda x: jax.lax.with_sharding_constraint(x, NamedSharding(self._mesh, spec)))(array)
    return traced.eqns[-1]

  def constraint(self, tensor: Tensor, placement: Placement) -> Any:
    return self._template(len(tensor.shape), partition_spec(*self._solution.axes_by_dim(tensor, placement)))

  def _route(self, tensor: Tensor, source: Placement, target: Placement) -> list[Placement]:
    """One collective at a time. Asked for several at once, the partitioner may gather the whole tensor."""
    steps = transfers(source, target, self._solution.nesting.of(tensor), self._solution.machine.ways)
    stops = [step.after for step in steps if step.after == settled(step.after) and self._divides(tensor, step.after)]
    return list(dict.fromkeys([*stops, settled(target)]))

  def _divides(self, tensor: Tensor, placement: Placement) -> bool:
    return divides(tensor.shape, placement, self._solution.machine.ways)

  def first_placement(self, tensor: Tensor) -> Placement | None:
    """The one that it is given as it is made, once any partial results are summed."""
    made = self._solution.as_made(tensor)
    if made == settled(made):
      # Where every device has the whole, XLA may find a way not to make what no reader wants.
      wanted = (settled(self._solution.at(self._regions.read_at(use))) for use in tensor.uses)
      is_open = set(made) == {REPLICATED} and made not in wanted
      return None if is_open and not (tensor.producer and tensor.producer.fragile) else made
    if not tensor.uses:
      return None

    port = self._regions.forks.get(tensor) or self._regions.read_at(tensor.uses[0])
    steps = transfers(made, self._solution.at(port), self._solution.nesting.of(tensor), self._solution.machine.ways)
    summed = [step.after for step in steps if step.kind in SUMS][-1]
    return summed if self._divides(tensor, summed) else settled(self._solution.at(port))

  def way_to(self, use: Use) -> list[Placement]:
    """The placements that a tensor goes through for one reader."""
    tensor = use.operation.operands[use.position]
    target = settled(self._solution.at(self._regions.read_at(use)))
    if tensor.is_constant:
      return [target] if set(target) != {REPLICATED} else []

    assert tensor.producer
    first = self.first_placement(tensor)
    if first is None or tensor.producer.kind is Kind.UNKNOWN:
      return [target]
    fork = self._regions.forks.get(tensor)
    between = self._solution.at(fork) if fork and target != first else first
    way = self._route(tensor, first, between) + self._route(tensor, between, target)
    return [placement for placement in dict.fromkeys(way) if placement != first]

  def rewrite(self, body: Body) -> Any:
    jaxpr = opened(body.jaxpr)
    writer = _BodyWriter(self, body)
    writer.define(jaxpr.invars, None)
    for number, equation in enumerate(jaxpr.eqns):
      reads = (body.reads.get((number, index)) for index in range(len(equation.invars)))
      operands = [writer.read(var, use, equation) for var, use in zip(equation.invars, reads)]
      if equation.primitive.name == "scan":
        operands = writer.after_earlier_sums(number, operands, equation)
      writer.equations.append(equation.replace(invars=operands, params=equation.params | self._inner(body, number)))
      writer.define(equation.outvars, equation)
    results = [writer.read(var, body.returns.get(index), None) for index, var in enumerate(jaxpr.outvars)]

    rewritten = jaxpr.replace(eqns=writer.equations, outvars=results, debug_info=jaxpr.debug_info)
    return rewritten if jaxpr is body.jaxpr else body.jaxpr.replace(jaxpr=rewritten)

  def _inner(self, body: Body, number: int) -> dict[str, Any]:
    """The equation's parameters that hold functions, rewritten."""
    found = body.inner.get(number, {}).items()
    return {key: self.rewrite(one) if isinstance(one, Body) else tuple(map(self.rewrite, one)) for key, one in found}


class _BodyWriter:
  """The new equations of one body. `near` is the equation whose source line a new one takes."""

  def __init__(self, writer: _Writer, body: Body) -> None:
    self.equations: list[Any] = []
    self._writer = writer
    self._body = body
    self._renamed: dict[Any, Any] = {}  # each variable's constrained form
    self._resharded: dict[tuple[Any, Placement], Any] = {}
    self._sums: list[Any] = []  # variables that are smaller than what they are made of, since the last backward loop

  def _add(self, template: Any, operands: list[Any], near: Any) -> list[Any]:
    results = [Var(operand.aval) for operand in operands]
    source_info = near.source_info if near else template.source_info
    self.equations.append(template.replace(invars=operands, outvars=results, source_info=source_info))
    return results

  def _constrained(self, var: Any, tensor: Tensor, placement: Placement, near: Any) -> Any:
    if (var, placement) not in self._resharded:
      (self._resharded[var, placement],) = self._add(self._writer.constraint(tensor, placement), [var], near)
    return self._resharded[var, placement]

  def define(self, variables: Sequence[Any], near: Any) -> None:
    for var in variables:
      tensor = self._body.made.get(var)
      if tensor is None or tensor.producer is None:
        continue
      placement = self._writer.first_placement(tensor) if _can_constrain(var) else None
      if placement is not None:
        self._renamed[var] = self._constrained(var, tensor, placement, near)
      if tensor.producer.summed and tensor.bytes < sum(operand.bytes for operand in tensor.producer.operands) / 2:
        self._sums.append(var)

  def read(self, var: Any, use: Use | None, near: Any) -> Any:
    if not _can_constrain(var):
      return var
    var = self._renamed.get(var, var)
    if use:
      for placement in self._writer.way_to(use):
        var = self._constrained(var, use.operation.operands[use.position], placement, near)
    return var

  def after_earlier_sums(self, number: int, operands: list[Any], near: Any) -> list[Any]:
    """Makes a backward loop wait for the sums that the function has before it, such as the loss and the head's gradient.

    XLA may put those off until after the loop, and would hold the logits all the while.
    """
    entries = {index: self._body.reads[number, index].operation for index in range(len(operands)) if (number, index) in self._body.reads}
    carries = [index for index, entry in entries.items() if entry.kind is Kind.CARRY and entry.is_backward]
    carries = [index for index in carries if _can_constrain(operands[index]) and not entries[index].operands[0].is_constant]
    if not carries:
      return operands
    needed = upstream(entry.operands[0] for entry in entries.values())
    sums = [self._renamed.get(var, var) for var in self._sums if self._body.made[var] not in needed]
    self._sums.clear()
    if not sums:
      return operands

    first = carries[0]
    barrier = jax.make_jaxpr(jax.lax.optimization_barrier)(0.0).eqns[-1]
    waited, *_ = self._add(barrier, [operands[first], *sums], near)
    return [*operands[:first], waited, *operands[first + 1 :]]


def constrained_jaxpr(solution: Solution, mesh: Mesh | AbstractMesh) -> Any:
  """The function's closed jaxpr, with constraints within its loops, branches, calls and recomputations too."""
  body = solution.function.program.body
  return _Writer(solution, mesh).rewrite(body) if solution.machine.axes else body.jaxpr
