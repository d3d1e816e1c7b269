"""Specs for a function's arguments and results, without running or compiling it."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from MaxText.auto_shard.calls import Call, leaves_named, parameters_of
from MaxText.auto_shard.cautions import cautions_for
from MaxText.auto_shard.explanation import Explanation, explanation_of, shardings_of
from MaxText.auto_shard.machine import AxisNames, describe_machine, find_roles
from MaxText.auto_shard.planned import Planned, Request, plan_call
from MaxText.auto_shard.search.strategy import Options
from MaxText.checks.private import is_eager
from MaxText.system.errors import UsageError

Names = int | str | tuple[int | str, ...] | list[int | str]


def as_names(names: Names | None) -> tuple[int | str, ...]:
  return (names,) if isinstance(names, int | str) else tuple(names or ())


def current_mesh() -> Mesh | AbstractMesh:
  """With its devices, which JAX tells only outside a trace."""
  abstract = jax.sharding.get_abstract_mesh()
  concrete = jax.sharding.get_mesh() if is_eager() else None
  return concrete if concrete and concrete.abstract_mesh == abstract else abstract


def make_request(
  fn: Callable[..., Any],
  mesh: Mesh | AbstractMesh | None,
  *,
  min_shard_size: int = 0,
  data_axis_name: AxisNames = "data",
  model_axis_name: AxisNames = "model",
  sequence_axis_name: AxisNames = "sequence",
  annotations: Any = None,
  memory_budget: float | None = None,
  peak_memory_budget: float | None = None,
  topology: str | None = None,
) -> Request:
  """Checks the options that all public functions share."""
  mesh = current_mesh() if mesh is None else mesh
  if not isinstance(mesh, Mesh | AbstractMesh):
    raise UsageError(f"mesh={mesh!r} is no mesh. Make one with jax.make_mesh(sizes, names).")
  for name, budget in (("memory_budget", memory_budget), ("peak_memory_budget", peak_memory_budget)):
    if isinstance(budget, str):
      raise UsageError(f"{name}={budget!r} is text. Give a number of bytes, such as 70 * 2**30.")
  if mesh.empty:
    raise UsageError("There is no mesh. Pass mesh=, or call this within `with jax.set_mesh(mesh):`.")

  sizes = dict(mesh.shape)
  roles = find_roles(sizes, {"batch": data_axis_name, "model": model_axis_name, "sequence": sequence_axis_name})
  options = Options(
    stored_over=["fsdp"] if sizes.get("fsdp", 1) > 1 and roles["fsdp"] == "batch" else [],
    min_shard_size=min_shard_size,
    memory_budget=memory_budget,
    peak_memory_budget=peak_memory_budget,
  )
  return Request(fn, mesh, describe_machine(mesh, roles, topology), options, annotations)


def _plan(
  fn: Callable[..., Any], arguments: tuple[Any, ...], mesh: Any, batches: Names | None, **options: Any
) -> Planned:
  request = make_request(fn, mesh, **options)
  request = replace(request, options=replace(request.options, for_specs_alone=True))
  call = Call(arguments, {})
  if batches is not None:
    request = replace(request, batches=leaves_named(call, as_names(batches), parameters_of(fn), "batches"))
  planned = plan_call(request, call)
  for caution in cautions_for(planned):
    warnings.warn(caution, stacklevel=3)
  return planned


def explain(
  fn: Callable[..., Any],
  params: Any,
  *inputs: Any,
  mesh: Mesh | AbstractMesh | None = None,
  min_shard_size: int = 0,
  data_axis_name: AxisNames = "data",
  model_axis_name: AxisNames = "model",
  annotations: Any = None,
  memory_budget: float | None = None,
  sequence_axis_name: AxisNames = "sequence",
  peak_memory_budget: float | None = None,
  batches: Names | None = None,
  topology: str | None = None,
) -> Explanation:
  """The plan of `get_shardings`, with the reason for each dimension. Print it."""
  planned = _plan(
    fn,
    (params, *inputs),
    mesh,
    batches,
    min_shard_size=min_shard_size,
    data_axis_name=data_axis_name,
    model_axis_name=model_axis_name,
    annotations=annotations,
    memory_budget=memory_budget,
    sequence_axis_name=sequence_axis_name,
    peak_memory_budget=peak_memory_budget,
    topology=topology,
  )
  return explanation_of(planned)


def get_shardings(
  fn: Callable[..., Any],
  params: Any,
  *inputs: Any,
  mesh: Mesh | AbstractMesh | None = None,
  min_shard_size: int = 0,
  data_axis_name: AxisNames = "data",
  model_axis_name: AxisNames = "model",
  annotations: Any = None,
  memory_budget: float | None = None,
  sequence_axis_name: AxisNames = "sequence",
  peak_memory_budget: float | None = None,
  batches: Names | None = None,
  topology: str | None = None,
) -> tuple[tuple[Any, ...], Any]:
  """Specs for `fn(params, *inputs)`, as `((params_specs, *input_specs), output_specs)`. Allocates nothing.

  Args:
    fn: any function that JAX can trace.
    params: a pytree of arrays or ShapeDtypeStructs, as is each of `inputs`.
    mesh: by default that of `jax.set_mesh`. Axes named data, fsdp, model, tensor, expert, sequence and context have
      those roles.
    min_shard_size: a weight with fewer elements stays replicated, unless it is annotated.
    data_axis_name: further axes that split the batch.
    model_axis_name: further axes that split the weights' work.
    annotations: a prefix tree of specs for `params`, which stand as given. None is replicated;
      `PartitionSpec.UNCONSTRAINED`, and a weight that is left out, are open.
    memory_budget: the most bytes of `params` on each device.
    sequence_axis_name: further axes that split each example's tokens.
    peak_memory_budget: the most bytes on each device at any time, with activations and optimizer state.
    batches: the arguments that hold examples, by position, name or path, such as "batch/image". By default they are
      inferred from their use.
    topology: the chips to price for, such as "h100-64" or "v5p-256". By default the mesh's, or else a TPU v5p's.

  Raises:
    ValueError: an annotation cannot hold, an axis has no role, or a budget cannot be met.
  """
  planned = _plan(
    fn,
    (params, *inputs),
    mesh,
    batches,
    min_shard_size=min_shard_size,
    data_axis_name=data_axis_name,
    model_axis_name=model_axis_name,
    annotations=annotations,
    memory_budget=memory_budget,
    sequence_axis_name=sequence_axis_name,
    peak_memory_budget=peak_memory_budget,
    topology=topology,
  )
  return shardings_of(planned)
