"""Traces a function, solves it, and returns specs in the shape of its arguments."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, AxisType, Mesh

from MaxText.auto_shard import annotations as annotating
from MaxText.auto_shard.explanation import Explainer, Explanation, PlacedArray
from MaxText.auto_shard.graph import Pins, Tensor
from MaxText.auto_shard.program import Program
from MaxText.auto_shard.solver import Role, Solution, solve
from MaxText.auto_shard.storage import Storage
from MaxText.sharding.rules import Axes, dividing_axes
from MaxText.system.errors import UsageError
from MaxText.system.phrases import suggest

AxisNames = str | Sequence[str] | None
_USUAL_ROLES: dict[str, Role] = {
  "data": "batch",
  "fsdp": "batch",
  "model": "model",
  "tensor": "model",
  "expert": "expert",
}


def _roles(sizes: Mapping[str, int], data_axis_name: AxisNames, model_axis_name: AxisNames) -> dict[str, Role]:
  """The role of each mesh axis: the one that the arguments give it, or else the usual one for its name."""
  named: dict[str, Role] = {}
  arguments: list[tuple[str, AxisNames, Role]] = [
    ("data", data_axis_name, "batch"),
    ("model", model_axis_name, "model"),
  ]
  for word, names, role in arguments:
    for axis in [names] if isinstance(names, str) else names or ():
      if axis == word:  # the default, which is a usual name and need not be in the mesh
        continue
      if axis not in sizes:
        raise UsageError(
          f"{word}_axis_name={axis!r} is not among the mesh's axes: {', '.join(sizes)}.{suggest(axis, sizes)}"
        )
      if named.setdefault(axis, role) != role:
        raise UsageError(f"data_axis_name and model_axis_name both name {axis!r}. Give it one role.")

  roles = _USUAL_ROLES | named
  unused = [axis for axis, size in sizes.items() if size > 1 and axis not in roles]
  if unused:
    raise UsageError(
      f"The mesh axis {', '.join(map(repr, unused))} has no role, so its devices would repeat each other's work. "
      "Name it in data_axis_name or model_axis_name; each takes one name or several."
    )
  return {axis: roles[axis] for axis in sizes if axis in roles}


def _trace(fn: Callable[..., Any], arguments: tuple[Any, ...], mesh: AbstractMesh) -> Any:
  """The function's jaxpr, and the shapes of its result."""

  def abstract(leaf: Any) -> Any:
    # Without its sharding: what an array happens to have now is no annotation.
    return jax.ShapeDtypeStruct(np.shape(leaf), leaf.dtype) if hasattr(leaf, "dtype") else leaf

  def trace(mesh: AbstractMesh) -> Any:
    # The empty mesh first, or JAX refuses one of another size than the current.
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.sharding.use_abstract_mesh(mesh):
      return jax.make_jaxpr(fn, return_shape=True)(*jax.tree.map(abstract, arguments))

  # Some primitives cannot be traced over Explicit axes, and `reshard` cannot be traced over Auto ones.
  automatic = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
  try:
    return trace(automatic)
  except ValueError:
    if not mesh.explicit_axes:
      raise
    return trace(mesh)


def _pin_weights(
  program: Program, annotated: Sequence[Pins | None], small: set[Tensor], sizes: Mapping[str, int]
) -> None:
  """Gives each weight its annotation, or else the first constraint that the function itself puts on it."""
  for weight, given in zip(program.params, annotated):
    weight.pins = given

  for weight, pins in program.pins_on_weights():
    if weight.pins is None and weight not in small:
      weight.pins = tuple(dividing_axes(pin or (), size, sizes) or None for pin, size in zip(pins, weight.shape))


def _weight_specs(
  program: Program, solution: Solution, small: set[Tensor], sizes: Mapping[str, int]
) -> dict[Tensor, list[Axes]]:
  specs = {}
  for weight in program.params:
    if weight in small:
      specs[weight] = [pin or () for pin in weight.pins_or_open]
    else:
      # Of two tied dimensions a weight splits the last, its outputs; an activation the first, its batch.
      specs[weight] = solution.spec(weight, sizes, last_first=True)
  return specs


def _paths(params: Any, inputs: Sequence[Any], result: Any) -> list[str]:
  paths = []
  for name, tree in {"params": params, "inputs": inputs, "output": result}.items():
    paths += ["/".join((name, *annotating.plain_path(keys))) for keys, _ in jax.tree.leaves_with_path(tree)]
  return paths


def _place_arrays(
  program: Program,
  solution: Solution,
  weight_specs: Mapping[Tensor, list[Axes]],
  paths: Sequence[str],
  sizes: Mapping[str, int],
) -> list[PlacedArray]:
  """The weights, inputs and outputs with their specs. Gradients, moments and updated weights get their weight's."""
  by_classes = {(weight.shape, *weight.dims): spec for weight, spec in weight_specs.items() if weight.dims}

  def spec_of(tensor: Tensor) -> list[Axes]:
    if tensor in weight_specs:
      return weight_specs[tensor]
    classes = (tensor.shape, *tensor.dims)
    if tensor.pins is None and classes in by_classes:
      return by_classes[classes]
    return solution.spec(tensor, sizes)

  tensors = program.params + program.inputs + program.outputs
  return [PlacedArray(path, tensor, spec_of(tensor)) for path, tensor in zip(paths, tensors)]


def make_plan(
  fn: Callable[..., Any],
  params: Any,
  inputs: Sequence[Any],
  mesh: AbstractMesh,
  roles: Mapping[str, Role],
  *,
  annotations: Any,
  stored_over: Sequence[str],
  vectors_too: bool = False,
  min_shard_size: int = 0,
  memory_budget: float | None = None,
) -> Explanation:
  """`explain`, for a caller that gives the axes their roles itself.

  The axes `stored_over` also split the weights for storage; with `vectors_too`, the first of them splits vectors too.
  """
  sizes = dict(mesh.shape)
  annotated = annotating.resolve(annotations, params, sizes)
  jaxpr, result = _trace(fn, (params, *inputs), mesh)
  program = Program(jaxpr.jaxpr, len(annotated))
  small = {weight for weight in program.params if math.prod(weight.shape) < min_shard_size}
  _pin_weights(program, annotated, small, sizes)

  solution = solve(program, roles, sizes, small)
  specs = _weight_specs(program, solution, small, sizes)

  storage = Storage(program, specs, [weight for weight in program.params if weight not in small], sizes)
  for axis in stored_over:
    storage.spread(axis, vectors_too and axis == stored_over[0], beside_others=roles[axis] != "model")
  if memory_budget is not None:
    storage.meet(memory_budget, list(solution.traffic))
  for weight, axis in storage.added:
    solution.traffic[axis] += storage.gathered_bytes(weight)

  arrays = _place_arrays(program, solution, specs, _paths(params, inputs, result), sizes)
  explainer = Explainer(program, solution, arrays, storage.added, small)
  entries = [explainer.entry(array) for array in arrays]
  structure = jax.tree.structure(((params, *inputs), result))
  return Explanation(
    shardings=jax.tree.unflatten(structure, [entry.spec for entry in entries]),
    arrays=entries,
    conflicts=explainer.conflicts,
    traffic=solution.traffic,
    bytes_per_device=storage.bytes_per_device(),
    unknown_primitives=list(dict.fromkeys(map(str, program.unknown))),
  )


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
) -> Explanation:
  """The plan of `get_shardings`, with the reason for each dimension. Print it."""
  mesh = jax.sharding.get_abstract_mesh() if mesh is None else mesh.abstract_mesh
  if mesh.empty:
    raise UsageError("There is no mesh. Pass mesh=, or call this within `with jax.set_mesh(mesh):`.")

  sizes = dict(mesh.shape)
  roles = _roles(sizes, data_axis_name, model_axis_name)
  stored_over = ["fsdp"] if sizes.get("fsdp", 1) > 1 and roles["fsdp"] == "batch" else []
  return make_plan(
    fn,
    params,
    inputs,
    mesh,
    roles,
    annotations=annotations,
    stored_over=stored_over,
    min_shard_size=min_shard_size,
    memory_budget=memory_budget,
  )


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
) -> tuple[tuple[Any, ...], Any]:
  """Specs for `fn(params, *inputs)`, as `((params_specs, *input_specs), output_specs)`. Allocates nothing.

  Args:
    fn: any function that JAX can trace. Dimension 0 of each input is its batch.
    params: a pytree of arrays or ShapeDtypeStructs, as is each of `inputs`.
    mesh: by default that of `jax.set_mesh`. Axes named data, fsdp, model, tensor and expert have those roles.
    min_shard_size: a weight with fewer elements stays replicated, unless it is annotated.
    data_axis_name: further axes that split the batch.
    model_axis_name: further axes that split the weights' work.
    annotations: a prefix tree of specs for `params`, which stand as given. None is replicated;
      `PartitionSpec.UNCONSTRAINED`, and a weight that is left out, are open.
    memory_budget: the most bytes of weights on each device.

  Raises:
    ValueError: an annotation cannot hold, an axis has no role, or the budget cannot be met.
  """
  return explain(
    fn,
    params,
    *inputs,
    mesh=mesh,
    min_shard_size=min_shard_size,
    data_axis_name=data_axis_name,
    model_axis_name=model_axis_name,
    annotations=annotations,
    memory_budget=memory_budget,
  ).shardings
