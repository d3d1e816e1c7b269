"""The devices that `compile_topology` names."""

import functools

from MaxText.config import Config
from MaxText.sharding.stand_ins import stand_in_slices
from MaxText.system.errors import UsageError
from MaxText.system.hardware import gpus
from MaxText.system.hardware.topologies import Topology, find_topology
from MaxText.training.setup.devices import DeviceSet, simulated_target, use_platform


def described_target(topology: Topology) -> DeviceSet:
  chip = topology.chip
  platform = topology.platform
  assert chip
  name = f"a node of {topology.name} (dcn_* sizes span nodes)" if platform == "gpu" else topology.name
  slices = functools.cache(lambda: stand_in_slices(topology, "add skip_compile=true to stop after the table"))
  gpu = gpus.absent_gpu(chip) if platform == "gpu" else None
  return DeviceSet(platform, name, topology.devices, topology.slices, chip, chip.memory_bytes, slices, gpu)


def topology_devices(config: Config) -> DeviceSet:
  topology = find_topology(config.compile.compile_topology, config.compile.compile_topology_num_slices)
  if config.mesh.num_slices not in (-1, topology.slices):
    raise UsageError(
      f"{config.cite('num_slices')} disagrees with {config.cite('compile_topology_num_slices')}. Remove it."
    )
  use_platform("cpu")
  if topology.platform == "cpu":
    return simulated_target(topology.name, topology.devices * topology.slices, topology.slices)
  return described_target(topology)
