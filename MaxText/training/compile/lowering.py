"""Lowers the step for a platform whose compiler is absent. That finds the errors of shape and sharding."""

from typing import cast

import jax
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, Mesh

from MaxText.model.layers.context import LayerContext
from MaxText.sharding.mesh import ring_sizes
from MaxText.system.hardware.topologies import torus_of
from MaxText.system.log import log_progress
from MaxText.training.setup.context import make_context
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.step import StepFunctions

# What JAX reports of each TPU, which Pallas reads: its kind, and the cores of one device.
_TPU_DEVICES = {
  "v4": ("TPU v4", 2),
  "v5e": ("TPU v5 lite", 1),
  "v5p": ("TPU v5", 2),
  "v6e": ("TPU v6 lite", 1),
  "tpu7x": ("TPU7x", 1),
}
_LOWERING_PLATFORMS = {"tpu": "tpu", "gpu": "cuda"}


def _abstract_device(target: DeviceSet) -> AbstractDevice | None:
  if not target.chip:
    return None
  kind, cores = (f"NVIDIA {target.chip.name}", target.gpu.cores) if target.gpu else _TPU_DEVICES[target.chip.name]
  return AbstractDevice(kind, cores, target.platform)


def _abstract_mesh(spec: RunSpec) -> AbstractMesh:
  sizes = spec.layout.sizes
  device = _abstract_device(spec.target)
  return AbstractMesh(tuple(sizes.values()), tuple(sizes), (AxisType.Auto,) * len(sizes), abstract_device=device)


def context_without_devices(spec: RunSpec) -> LayerContext:
  """The layers' context on an abstract mesh. A `custom_mesh` is checked as it would be on the devices."""
  target = spec.target
  if spec.config.mesh.custom_mesh and target.chip and (torus := torus_of(target.chip, target.devices_per_slice)):
    ring_sizes(spec.config.mesh.custom_mesh, list(spec.ici.values()), is_16_by_16=torus[0] == (16, 16))
  # Tracing reads only a mesh's names and sizes, which an abstract one has too.
  return make_context(spec, mesh=cast(Mesh, _abstract_mesh(spec)))


def steps_without_devices(spec: RunSpec) -> StepFunctions:
  return StepFunctions(spec, context_without_devices(spec))


def lower(steps: StepFunctions) -> jax.stages.Lowered:
  platform = _LOWERING_PLATFORMS[steps.spec.target.platform]
  with log_progress("Still tracing"):
    return steps.trace_train_step().lower(lowering_platforms=(platform,))
