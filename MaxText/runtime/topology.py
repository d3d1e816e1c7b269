"""Stand-ins for devices that are not here. libtpu can compile for a TPU slice on any Linux host."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from MaxText.config import Config
from MaxText.hardware import host
from MaxText.hardware.topologies import Topology, find_topology
from MaxText.messages import Refusal, first_line
from MaxText.runtime.devices import Target, simulated_target, use_platform
from MaxText.sharding.mesh import slices_of


def _tpu_slices(topology: Topology) -> Sequence[Sequence[Any]]:
  from jax.experimental import topologies

  remedy = (
    "Install it with `pip install 'jax[tpu]'` (Linux on x86-64), or add skip_compile=true to stop after the table."
  )
  if importlib.util.find_spec("libtpu") is None and "TPU_LIBRARY_PATH" not in os.environ:
    raise Refusal(f"Compiling for {topology.name} needs libtpu, the TPU compiler.\n{remedy}")
  host.keep_libtpu_log()
  try:
    return slices_of(
      topologies.get_topology_desc(platform="tpu", num_slices=topology.slices, **topology.libtpu_arguments()).devices
    )
  except (RuntimeError, ImportError) as error:
    raise Refusal(f"This libtpu cannot compile for {topology.name}: {first_line(error)}\n{remedy}") from None


def described_target(topology: Topology) -> Target:
  """GPUs have no stand-ins: a plan for them is never compiled."""
  chip, platform = topology.chip, topology.platform
  assert chip
  name = f"a node of {topology.name} (dcn_* sizes span nodes)" if platform == "gpu" else topology.name
  return Target(
    platform, name, topology.devices, topology.slices, chip, chip.memory_bytes, lambda: _tpu_slices(topology)
  )


def topology_target(config: Config) -> Target:
  topology = find_topology(config.compile.compile_topology, config.compile.compile_topology_num_slices)
  if config.mesh.num_slices not in (-1, topology.slices):
    raise Refusal(
      f"{config.cite('num_slices')} disagrees with {config.cite('compile_topology_num_slices')}. Remove it."
    )
  use_platform("cpu")
  if topology.platform == "cpu":
    return simulated_target(topology.name, topology.devices * topology.slices, topology.slices)
  return described_target(topology)
