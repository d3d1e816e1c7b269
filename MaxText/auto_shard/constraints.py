"""Writes a solution into its jaxpr, as a sharding constraint on every value, so that XLA has nothing left to choose."""

import functools
from typing import Any

import jax
from jax.extend.core import Literal, Var
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from MaxText.auto_shard.search.resharding import REPLICATED, Placement, divides, settled, transfers
from MaxText.auto_shard.search.solution import SUMS, Solution
from MaxText.auto_shard.trace.graph import Body, Kind, Tensor, Use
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

  def _route(self, tensor: Tensor, source: Placement, target: Placement) -> list[Placement]:
    """One collective at a time. Asked for several at once, the partitioner may gather the whole tensor."""
    steps = transfers(source, target, self._solution.nesting.of(tensor), self._solution.machine.ways)
    stops = [step.after for step in steps if step.after == settled(step.after) and self._divides(tensor, step.after)]
    return list(dict.fromkeys([*stops, settled(target)]))

  def _divides(self, tensor: Tensor, placement: Placement) -> bool:
    return divides(tensor.shape, placement, self._solution.machine.ways)

  def _first_placement(self, tensor: Tensor) -> Placement | None:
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

  def _way_to(self, use: Use) -> list[Placement]:
    """The placements that a tensor goes through for one reader."""
    tensor = use.operation.operands[use.position]
    target = settled(self._solution.at(self._regions.read_at(use)))
    if tensor.is_constant:
      return [target] if set(target) != {REPLICATED} else []

    assert tensor.producer
    first = self._first_placement(tensor)
    if first is None or tensor.producer.kind is Kind.UNKNOWN:
      return [target]
    fork = self._regions.forks.get(tensor)
    between = self._solution.at(fork) if fork and target != first else first
    way = self._route(tensor, first, between) + self._route(tensor, between, target)
    return [placement for placement in dict.fromkeys(way) if placement != first]

  def rewrite(self, body: Body) -> Any:
    jaxpr = opened(body.jaxpr)
    equations: list[Any] = []
    renamed: dict[Any, Any] = {}  # each variable's constrained form
    resharded: dict[tuple[Any, Placement], Any] = {}

    def constrained(var: Any, tensor: Tensor, placement: Placement, near: Any) -> Any:
      if (var, placement) not in resharded:
        spec = partition_spec(*self._solution.axes_by_dim(tensor, placement))
        template = self._template(len(tensor.shape), spec)
        resharded[var, placement] = Var(var.aval)
        source_info = near.source_info if near else template.source_info
        equations.append(template.replace(invars=[var], outvars=[resharded[var, placement]], source_info=source_info))
      return resharded[var, placement]

    def define(variables: Any, near: Any) -> None:
      for var in variables:
        tensor = body.made.get(var)
        placement = self._first_placement(tensor) if tensor and _can_constrain(var) else None
        if tensor and placement is not None:
          renamed[var] = constrained(var, tensor, placement, near)

    def read(var: Any, use: Use | None, near: Any) -> Any:
      if not _can_constrain(var):
        return var
      var = renamed.get(var, var)
      for placement in self._way_to(use) if use else ():
        assert use
        var = constrained(var, use.operation.operands[use.position], placement, near)
      return var

    define(jaxpr.invars, None)
    for number, equation in enumerate(jaxpr.eqns):
      operands = [read(var, body.reads.get((number, index)), equation) for index, var in enumerate(equation.invars)]
      params = {**equation.params, **self._inner(body, number)}
      equations.append(equation.replace(invars=operands, params=params))
      define(equation.outvars, equation)
    results = [read(var, body.returns.get(index), None) for index, var in enumerate(jaxpr.outvars)]

    rewritten = jaxpr.replace(eqns=equations, outvars=results, debug_info=jaxpr.debug_info)
    return rewritten if jaxpr is body.jaxpr else body.jaxpr.replace(jaxpr=rewritten)

  def _inner(self, body: Body, number: int) -> dict[str, Any]:
    """The equation's parameters that hold functions, rewritten."""
    found = body.inner.get(number, {}).items()
    return {key: self.rewrite(one) if isinstance(one, Body) else tuple(map(self.rewrite, one)) for key, one in found}


def constrained_jaxpr(solution: Solution, mesh: Mesh | AbstractMesh) -> Any:
  """The function's closed jaxpr, with constraints within its loops, branches, calls and recomputations too."""
  body = solution.function.program.body
  return _Writer(solution, mesh).rewrite(body) if solution.machine.axes else body.jaxpr
