"""Holds a plan to the compiler's figures, and to the values of the unsharded function."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from jax.sharding import Mesh

from MaxText.auto_shard.calls import Call, abstract, is_array
from MaxText.auto_shard.planned import Planned, plan_call, platform_of
from MaxText.auto_shard.search.solution import by_axis, traffic_of
from MaxText.auto_shard.trace.function import Function, is_float
from MaxText.auto_shard.trace.graph import Tensor
from MaxText.sharding.hlo.collectives import Collective, find_collectives
from MaxText.sharding.hlo.peak import peak_bytes
from MaxText.sharding.links import REDUCE_SCATTER
from MaxText.sharding.rules import dividing_axes
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate, human_bytes

# Up to these, the function is run on random arguments if none are given.
_MOST_BYTES = 2**31
_MOST_FLOPS = 3e11
_LEAST_TOLERANCE = 1e-3  # of an output's largest value, or of its largest change if it is state


@dataclass(frozen=True)
class Verification:
  """Figures are for one device and one call. Print it."""

  compiled_for: str
  traffic: dict[str, float]  # by axis
  estimated_traffic: dict[str, float]
  peak_bytes: int
  estimated_peak_bytes: int
  values_agree: bool | None  # None if they were not compared
  max_error: float | None  # relative
  differing: list[str]  # the paths of outputs
  note: str  # on what the values were compared, or why not

  def __str__(self) -> str:
    rows = [(f"traffic over {axis}", real, self.estimated_traffic.get(axis, 0)) for axis, real in self.traffic.items()]
    rows.append(("peak memory", self.peak_bytes, self.estimated_peak_bytes))
    lines = [f"{'For ' + self.compiled_for:<32}{'compiled':>12}{'estimated':>12}"]
    lines += [f"  {name:<30}{human_bytes(real):>12}{human_bytes(estimate):>12}" for name, real, estimate in rows]

    if self.values_agree is None:
      verdict = "The values were not compared"
    elif self.values_agree:
      verdict = f"The values agree with the unsharded function's, to {self.max_error:.1e}"
    else:
      verdict = (
        f"The values DIFFER from the unsharded function's, by {self.max_error:.1e}, in {abbreviate(self.differing)}"
      )
    return "\n".join([*lines, f"{verdict} ({self.note})."])


def _traffic(collective: Collective) -> float:
  whole = collective.bytes * (collective.group_size if collective.kind == REDUCE_SCATTER else 1)
  return traffic_of(collective.kind, whole) * collective.count


def _random_arguments(planned: Planned) -> Iterator[Any]:
  """Integers can index any table, and moments are positive."""
  function = planned.function
  generator = np.random.default_rng(0)
  lookups = [operation for operation in function.program.operations if operation.primitive == "gather"]
  rows = min((lookup.divisors[label] for lookup in lookups for label in lookup.summed), default=2)

  for tensor in function.program.arguments:
    shape = tensor.shape
    if jnp.issubdtype(tensor.dtype, jax.dtypes.prng_key):
      yield jax.random.split(jax.random.key(0, dtype=tensor.dtype), shape)
    elif not is_float(tensor):
      high = min(rows, 127) if tensor in function.batches and tensor.dtype != bool else 2
      yield generator.integers(0 if shape else 1, high, shape).astype(tensor.dtype)
    elif tensor in function.leaders or len(shape) < 2:
      yield generator.uniform(0.1, 0.9, shape).astype(tensor.dtype)
    else:
      scale = 1 if tensor in function.activations else 1 / math.sqrt(max(shape))
      yield (scale * generator.standard_normal(shape)).astype(tensor.dtype)


def _as_numbers(array: Any) -> np.ndarray:
  if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
    array = jax.random.key_data(array)
  return np.asarray(array).astype(np.complex128 if jnp.iscomplexobj(array) else np.float64)


def _distance(one: np.ndarray, other: np.ndarray) -> float:
  """The largest difference. NaN in both is none, and in one of them infinite."""
  with np.errstate(invalid="ignore"):
    differences = np.where((one == other) | (np.isnan(one) & np.isnan(other)), 0, np.abs(one - other))
  return float(np.nan_to_num(differences, nan=np.inf).max(initial=0))


def _rounding(function: Function) -> float:
  """The relative error of the coarsest type that the function multiplies in."""
  operands = [operand for matmul in function.program.matmuls for operand in matmul.operands if is_float(operand)]
  return max((float(jnp.finfo(operand.dtype).eps) for operand in operands), default=float(jnp.finfo("float32").eps))


def _errors(planned: Planned, arrays: Sequence[Any]) -> Iterator[tuple[Tensor, float, bool]]:
  """For each output: its relative error, and whether rounding explains it.

  Sums in another order round otherwise, and some functions magnify that: Adam does, where a gradient is zero. So the
  unsharded function also runs on arguments that are off in their last bit, to show how far rounding moves each output.
  """
  function = planned.function
  mesh = planned.mesh_to_run_on()
  program = function.program
  generator = np.random.default_rng(0)
  rounding = _rounding(function)

  def nudged(array: Any, tensor: Tensor) -> Any:
    if not is_float(tensor) or not tensor.shape:
      return array
    return (np.asarray(array) * (1 + rounding * generator.choice([-1, 1], tensor.shape))).astype(tensor.dtype)

  # The function's own constraints name the mesh, so the reference runs on it too if there are any.
  is_pinned = any(operation.pins is not None for operation in program.operations)
  whole = jax.NamedSharding(Mesh(mesh.devices, mesh.axis_names), jax.P()) if is_pinned else mesh.devices.flat[0]
  unsharded = jax.jit(jaxpr_as_fun(planned.traced.jaxpr))
  with jax.set_mesh(None):
    expected = unsharded(*jax.device_put(list(arrays), whole))
    nearby = unsharded(*jax.device_put(list(map(nudged, arrays, program.arguments)), whole))
    got = planned.jitted(mesh, donates=False)(*jax.device_put(list(arrays), planned.shardings(program.arguments, mesh)))

    old = dict(zip(program.arguments, arrays))
    for output, *results in zip(program.outputs, got, expected, nearby):
      ours, theirs, other = map(_as_numbers, results)
      finite = np.where(np.isfinite(theirs), theirs, 0)
      size = _distance(finite, np.zeros(()))
      scale = size
      if output in function.in_place:  # a wrong gradient hardly shows in a weight, but does in its change
        scale = _distance(finite, np.nan_to_num(_as_numbers(old[function.successors[output].argument]))) or size
      error = _distance(ours, theirs)
      noise = 4 * float(jnp.finfo(output.dtype).eps) * size if is_float(output) else 0
      # What the nudge itself passes on to new state is no noise of the function's.
      moved = _distance(other, theirs) - (rounding * size if output in function.in_place else 0)
      allowed = max(_LEAST_TOLERANCE, 4 * rounding) * scale * is_float(output) + noise + 4 * max(moved, 0)
      yield output, error / (scale or 1), error <= allowed and error < np.inf


def _for_arguments(planned: Planned, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Planned, list[Any], str]:
  """The plan for given arguments, their arrays, and a note. Smaller ones get the same layouts where those divide."""
  request = planned.request
  call = request.make_call(args, kwargs)
  traced = planned.traced
  if len(call.leaves) != traced.form.tree.num_leaves or any(
    isinstance(leaf, jax.ShapeDtypeStruct) for leaf in call.leaves
  ):
    raise UsageError("verify takes real arguments of the structure that was planned; their sizes may be smaller.")

  arrays = [call.leaves[index] for index in traced.dynamic]
  arrays = [leaf if is_array(leaf) else np.asarray(leaf, abstract(leaf).dtype) for leaf in arrays]
  if [(array.shape, abstract(array).dtype) for array in arrays] == [
    (x.shape, x.dtype) for x in planned.abstract_arguments
  ]:
    return planned, arrays, "on the given arguments"

  pins = {}
  for index, array, tensor in zip(traced.dynamic, arrays, planned.function.program.arguments):
    if array.ndim != len(tensor.shape):
      raise UsageError(
        f"{planned.function.name(tensor)} was planned as {list(tensor.shape)}, but is {list(array.shape)}."
      )
    spec = planned.outcome.draft.spec(tensor)
    pins[index] = tuple(dividing_axes(axes, size, request.machine.sizes) for axes, size in zip(spec, array.shape))

  unlimited = replace(request.options, memory_budget=None, peak_memory_budget=None)
  smaller = plan_call(replace(request, options=unlimited, machine=planned.outcome.solution.machine), call, pins)
  solution = smaller.outcome.solution.with_splits_of(planned.outcome.solution)
  if solution is None:
    return smaller, arrays, "on the given arguments, with the same specs but layouts of their own within"
  return (
    replace(smaller, outcome=replace(smaller.outcome, solution=solution)),
    arrays,
    "on the given arguments, laid out alike",
  )


def _obstacle(planned: Planned) -> str | None:
  """Why the function is not run on random arguments."""
  program = planned.function.program
  flops = sum(matmul.times * matmul.flops for matmul in program.matmuls)
  if planned.peak_bytes * planned.request.mesh.size > _MOST_BYTES or flops > _MOST_FLOPS:
    return "it is too large to run here: pass verify a smaller model and batch"
  if any(operation.primitive == "while" for operation in program.operations):
    return "a while loop might not end on random arguments: pass verify some"
  return None


def verify(planned: Planned, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Verification:
  if jax.process_count() > 1:
    raise UsageError("verify runs in one process. Plan for mesh.abstract_mesh on one host, and verify there.")
  mesh = planned.mesh_to_compile_for()
  compiled = planned.compile(mesh)
  collectives = find_collectives(compiled.as_text() or "", mesh)
  traffic = ((collective.axes or ("unattributed",), _traffic(collective)) for collective in collectives)

  errors = None
  if args or kwargs:
    to_run, arrays, note = _for_arguments(planned, args, kwargs)
    errors = [(to_run.function.name(output), *rest) for output, *rest in _errors(to_run, arrays)]
  elif not (note := _obstacle(planned) or ""):
    note = "on random arguments"
    errors = [
      (planned.function.name(output), *rest) for output, *rest in _errors(planned, [*_random_arguments(planned)])
    ]

  differing = [path for path, _, agrees in errors or () if not agrees]
  return Verification(
    compiled_for=f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
    traffic=by_axis(traffic, planned.request.machine.axes),
    estimated_traffic=planned.outcome.solution.traffic(with_assumed=False),
    peak_bytes=peak_bytes(compiled, platform_of(mesh)),
    estimated_peak_bytes=planned.peak_bytes,
    values_agree=None if errors is None else not differing,
    max_error=None if errors is None else max((error for _, error, _ in errors), default=0),
    differing=differing,
    note=note,
  )
