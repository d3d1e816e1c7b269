"""Runs a plan beside the unsharded function, and tells rounding from wrong values."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun, jaxprs_in_params
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from MaxText.auto_shard.planned import Planned
from MaxText.auto_shard.trace.function import Function, is_float
from MaxText.auto_shard.trace.graph import Tensor

_LEAST_TOLERANCE = 1e-3  # of an output's largest value, or of its largest change if it is state
_MOST_ERROR = 0.1  # above which rounding may excuse an error, but the values are not said to agree
_MARGIN = 4  # over the rounding that is seen


class Difference(NamedTuple):
  path: str  # of an output
  error: float  # relative
  verdict: Literal["agrees", "differs", "sensitive", "not finite"]  # the last two cannot tell


def random_arguments(planned: Planned) -> Iterator[Any]:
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


def _distance(one: np.ndarray, other: np.ndarray, slack: Any = 0) -> float:
  """The largest difference beyond each element's slack. NaN in both is none, and in one of them infinite."""
  with np.errstate(invalid="ignore"):
    is_same = (one == other) | (np.isnan(one) & np.isnan(other))
    differences = np.where(is_same, 0, np.abs(one - other) - slack)
  return float(np.where(np.isnan(differences), np.inf, differences).max(initial=0))


def _rounding(function: Function) -> float:
  """The relative error of the coarsest type that the function multiplies in."""
  operands = [operand for matmul in function.program.matmuls for operand in matmul.operands if is_float(operand)]
  return max((float(jnp.finfo(operand.dtype).eps) for operand in operands), default=float(jnp.finfo("float32").eps))


def _nudged(arrays: Sequence[Any], function: Function) -> list[Any]:
  """Off in the last bit that the matmuls keep."""
  generator = np.random.default_rng(0)
  rounding = _rounding(function)
  nudged = list(arrays)
  for index, tensor in enumerate(function.program.arguments):
    if is_float(tensor) and tensor.shape:
      values = _as_numbers(arrays[index])
      factors = 1 + rounding * generator.choice([-1, 1], tensor.shape)
      is_exact = values == np.round(values)  # as masks and labels are
      nudged[index] = np.where(is_exact, values, values * factors).astype(tensor.dtype)
  return nudged


def _difference(function: Function, output: Tensor, results: Sequence[Any], old: Any, rounding: float) -> Difference:
  """`results` are the plan's, the reference's, and the reference's on nudged arguments. `old` is state's old value."""
  ours, expected, nearby = map(_as_numbers, results)
  is_finite = np.isfinite(expected)
  finite = np.where(is_finite, expected, 0)
  last_bit = np.abs(finite) * (float(jnp.finfo(output.dtype).eps) if is_float(output) else 0)
  scale = _distance(finite, np.zeros(()))
  passed_on = last_bit
  if old is not None:
    # A wrong gradient hardly shows in a weight, but does in its change. The nudge of the old value itself is no noise.
    scale = _distance(finite, np.nan_to_num(_as_numbers(old))) or scale
    passed_on = 2 * (last_bit + rounding * np.abs(finite))

  error = _distance(ours, expected, last_bit)
  tolerance = max(_LEAST_TOLERANCE, _MARGIN * rounding) * scale if is_float(output) else 0
  noise = _MARGIN * _distance(np.where(np.isfinite(nearby), nearby, finite), finite, passed_on)
  difference = Difference(function.name(output), _distance(ours, expected) / (scale or 1), "agrees")
  if error > tolerance + noise:
    return difference._replace(verdict="differs")
  if error > _MOST_ERROR * scale:
    return difference._replace(verdict="sensitive")
  return difference if 2 * is_finite.sum() >= is_finite.size else difference._replace(verdict="not finite")


def _names_mesh(jaxpr: Any) -> bool:
  """Whether the function has shardings of its own, and so can run only on the whole mesh."""
  for equation in jaxpr.eqns:
    values = [item for value in equation.params.values() for item in (value if type(value) is tuple else [value])]
    if equation.primitive.name == "shard_map" or any(isinstance(value, NamedSharding) for value in values):
      return True
    if any(map(_names_mesh, jaxprs_in_params(equation.params))):
      return True
  return False


def compare(planned: Planned, arrays: Sequence[Any]) -> list[Difference]:
  """One for each output.

  Sums in another order round otherwise, and some functions magnify that: Adam does, where a gradient is zero. So the
  unsharded function also runs on nudged arguments, to show how far rounding moves each output.
  """
  function = planned.function
  program = function.program
  mesh = planned.mesh_to_run_on()
  whole = mesh.devices.flat[0]
  if _names_mesh(planned.traced.jaxpr):
    whole = NamedSharding(Mesh(mesh.devices, mesh.axis_names), PartitionSpec())

  unsharded = jax.jit(jaxpr_as_fun(planned.traced.jaxpr))
  sharded = planned.jitted(mesh, donates=False)
  old = dict(zip(program.arguments, arrays))
  rounding = _rounding(function)
  with jax.set_mesh(None):
    got = sharded(*jax.device_put(list(arrays), planned.shardings(program.arguments, mesh)))
    expected = unsharded(*jax.device_put(list(arrays), whole))
    nearby = unsharded(*jax.device_put(_nudged(arrays, function), whole))

    differences = []
    for output, *results in zip(program.outputs, got, expected, nearby):
      before = old[function.successors[output].argument] if output in function.in_place else None
      differences.append(_difference(function, output, results, before, rounding))
  return differences
