"""From a call to its plan, and from the plan to a function that JAX can compile."""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.extend.core import jaxpr_as_fun
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from MaxText.auto_shard.annotations import find_pins, is_box
from MaxText.auto_shard.apply.rewriting import constrained_jaxpr
from MaxText.auto_shard.calls import Call, Traced, abstract, automatic, trace
from MaxText.auto_shard.machine import Machine
from MaxText.auto_shard.search.strategy import Options, Outcome, Strategy
from MaxText.auto_shard.trace.function import Function, Hints
from MaxText.auto_shard.trace.graph import Pins, Tensor
from MaxText.sharding.hlo.peak import peak_bytes
from MaxText.sharding.layout import partition_spec
from MaxText.sharding.stand_ins import simulated_cpus, stand_in_slices
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpu_options import WITHOUT_A_GPU
from MaxText.system.hardware.topologies import MOST_CPU_DEVICES


@dataclass(frozen=True)
class Request:
  """What to plan, and how. Leaves are given by their indices in the call."""

  fn: Callable[..., Any]
  mesh: Mesh | AbstractMesh
  machine: Machine
  options: Options
  annotations: Any = None
  batches: Collection[int] | None = None
  is_jitted: bool = False  # if not, the first argument holds weights, and all state that is updated counts as donated
  donated: Collection[int] = ()
  make_call: Callable[[Sequence[Any], Mapping[str, Any]], Call] = Call


@dataclass(frozen=True, eq=False)
class Planned:
  request: Request
  traced: Traced
  strategy: Strategy
  outcome: Outcome

  @property
  def function(self) -> Function:
    return self.strategy.function

  def spec(self, tensor: Tensor) -> PartitionSpec:
    return partition_spec(*self.outcome.draft.spec(tensor))

  def shardings(self, tensors: Sequence[Tensor], mesh: Mesh) -> list[NamedSharding]:
    return [NamedSharding(mesh, self.spec(tensor)) for tensor in tensors]

  @functools.cached_property
  def donated(self) -> tuple[int, ...]:
    return _donated(self.request, self.traced, self.function)

  @property
  def peak_bytes(self) -> int:
    """Estimated. New state that cannot overwrite the old comes on top of what the search counts."""
    function = self.function
    donated = {function.program.arguments[position] for position in self.donated}
    beside = [output for output in function.in_place if function.successors[output].argument not in donated]
    return self.outcome.peak.bytes + sum(map(self.shard_bytes, beside))

  def shard_bytes(self, tensor: Tensor) -> int:
    sizes = self.request.machine.sizes
    return tensor.bytes // math.prod(sizes[axis] for axes in self.outcome.draft.spec(tensor) for axis in axes)

  def jitted(self, mesh: Mesh, donates: bool = True) -> Any:
    """Takes the dynamic leaves, and gives a list of the outputs."""
    if self.traced.is_explicit:
      raise UsageError(
        "The function uses reshard, out_sharding or shard_map over Explicit axes, so its types decide how its values "
        "lie. Write with_sharding_constraint instead, or make the mesh with axis_types=(AxisType.Auto, ...)."
      )
    program = self.function.program
    results = self.shardings(program.outputs, mesh)
    run = jaxpr_as_fun(constrained_jaxpr(self.outcome.solution, automatic(mesh.abstract_mesh)))

    def step(*arrays: Any) -> list[Any]:
      if mesh.abstract_mesh.explicit_axes:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
          return jax.sharding.auto_axes(run, axes=mesh.axis_names, out_sharding=results)(*arrays)
      return run(*arrays)

    step.__name__ = getattr(self.request.fn, "__name__", "step")
    arguments = self.shardings(program.arguments, mesh)
    return jax.jit(step, in_shardings=arguments, out_shardings=results, donate_argnums=self.donated * donates)

  @property
  def abstract_arguments(self) -> list[jax.ShapeDtypeStruct]:
    return list(map(abstract, self.traced.jaxpr.in_avals))

  def _like_mesh(self, devices: Sequence[Any]) -> Mesh:
    mesh = self.request.mesh
    return Mesh(np.reshape(devices, mesh.axis_sizes), mesh.axis_names)

  def mesh_to_run_on(self) -> Mesh:
    mesh = self.request.mesh
    if isinstance(mesh, Mesh) and _is_present(mesh):
      return mesh
    if mesh.size > MOST_CPU_DEVICES:
      raise UsageError(f"A host simulates at most {MOST_CPU_DEVICES} devices, not {mesh.size}. Pass topology=.")
    return self._like_mesh(simulated_cpus(mesh.size))

  def mesh_to_compile_for(self) -> Mesh:
    mesh = self.request.mesh
    topology = self.request.machine.topology
    is_accelerator = isinstance(mesh, Mesh) and mesh.devices.flat[0].platform != "cpu"
    if is_accelerator or topology is None or topology.platform == "cpu":
      return mesh if isinstance(mesh, Mesh) else self.mesh_to_run_on()
    slices = stand_in_slices(topology, "leave out topology= to compile for simulated CPUs")
    return self._like_mesh([device for members in slices for device in members])

  def compile(self, mesh: Mesh) -> jax.stages.Compiled:
    is_absent_gpu = platform_of(mesh) == "gpu" and not _is_present(mesh)
    options = WITHOUT_A_GPU | {"xla_gpu_enable_triton_gemm": False} if is_absent_gpu else None
    with jax.set_mesh(mesh):
      return self.jitted(mesh).lower(*self.abstract_arguments).compile(options)


def platform_of(mesh: Mesh) -> str:
  return mesh.devices.flat[0].platform.replace("cuda", "gpu")


def _is_present(mesh: Mesh) -> bool:
  """Whether its devices can run a program, which stand-ins cannot."""
  return platform_of(mesh) == "cpu" or mesh.devices.flat[0] in jax.devices()


def _donated(request: Request, traced: Traced, function: Function) -> tuple[int, ...]:
  """The positions among the traced arguments."""
  if request.is_jitted:
    return tuple(position for position, index in enumerate(traced.dynamic) if index in request.donated)
  updated = {function.successors[output].argument for output in function.in_place}
  return tuple(position for position, tensor in enumerate(function.program.arguments) if tensor in updated)


def _hints(request: Request, call: Call, traced: Traced, pins: Mapping[int, Pins]) -> Hints:
  position_of = {index: position for position, index in enumerate(traced.dynamic)}
  boxes = call.boxes(is_box)

  def is_weight(index: int) -> bool:
    return isinstance(boxes[index], nnx.Param) or (not request.is_jitted and call.keys[index][0] == 0)

  stated = request.batches
  return Hints(
    weights=[position for index, position in position_of.items() if is_weight(index)],
    batches=None if stated is None else [position for index, position in position_of.items() if index in stated],
    pins={position_of[index]: given for index, given in pins.items() if index in position_of},
    updates={len(traced.result_paths) + count: position_of[index] for count, index in enumerate(traced.changed)},
  )


def _pins(request: Request, call: Call) -> dict[int, Pins]:
  """Whoever asks only for specs that meet a budget means to move the arrays, so where those lie now is no pin."""
  sizes = request.machine.sizes
  keeps_places = request.is_jitted or request.options.memory_budget is None
  return find_pins(call, request.annotations, sizes, is_strict=request.is_jitted, keeps_places=keeps_places)


def plan_call(request: Request, call: Call, pins: Mapping[int, Pins] | None = None) -> Planned:
  """`pins`, by leaf, stand in place of any annotations."""
  if pins is None:
    pins = _pins(request, call)
  traced = trace(request.fn, call, request.mesh.abstract_mesh)
  if request.donated:  # an NNX object still needs the arrays that the function leaves alone
    kept = set(call.object_leaves()) - set(traced.changed)
    request = replace(request, donated=set(request.donated) - kept)

  changed = [("updated", *call.path(index)) for index in traced.changed]
  paths = list(map(call.path, traced.dynamic))
  function = Function(traced.jaxpr, paths, traced.result_paths + changed, _hints(request, call, traced, pins))
  strategy = Strategy(function, request.machine)

  def measure(outcome: Outcome) -> int:
    planned = Planned(request, traced, strategy, outcome)
    mesh = planned.mesh_to_compile_for()
    return peak_bytes(planned.compile(mesh), platform_of(mesh))

  return Planned(request, traced, strategy, strategy.best(request.options, measure if request.is_jitted else None))
