"""The devices that `compile_topology` names, with the figures of `chip_file`."""

import functools

from MaxText.config import Config
from MaxText.config.chip_file import described_chip
from MaxText.sharding.stand_ins import stand_in_slices
from MaxText.system.errors import UsageError
from MaxText.system.hardware import gpus
from MaxText.system.hardware.topologies import Topology, chip_named, find_topology, gpu_slice_noun
from MaxText.training.setup.devices import DeviceSet, simulated_target, use_platform, with_chip_file


def described_target(topology: Topology) -> DeviceSet:
  chip = topology.chip
  platform = topology.platform
  assert chip
  name = topology.name
  if platform == "gpu":
    noun = gpu_slice_noun(chip)
    name = f"{'a' if noun == 'node' else 'an'} {noun} of {name} (dcn_* sizes span {noun}s)"
  slices = functools.cache(lambda: stand_in_slices(topology, "add skip_compile=true to stop after the table"))
  gpu = gpus.absent_gpu(chip) if platform == "gpu" else None
  return DeviceSet(platform, name, topology.devices, topology.slices, chip, chip.memory_bytes, slices, gpu)


def named_topology(config: Config, name: str, slices: int) -> Topology:
  known = chip_named(name)
  chip = described_chip(config, known) if known else None
  try:
    return find_topology(name, slices, chip)
  except UsageError as error:
    raise UsageError(f"{name} {error}") from None


def named_devices(config: Config, name: str, slices: int = 1) -> DeviceSet:
  """The devices of any topology, under the config's `chip_file`."""
  topology = named_topology(config, name, slices)
  use_platform("cpu")
  if topology.platform == "cpu":
    return with_chip_file(config, simulated_target(name, topology.devices * topology.slices, topology.slices))
  return described_target(topology)


def refuse_other_slices(config: Config, slices: int) -> None:
  """`slices` are those of `compile_topology`."""
  if config.mesh.num_slices not in (-1, slices):
    raise UsageError(
      f"{config.cite('num_slices')} disagrees with {config.cite('compile_topology_num_slices')}. Remove it."
    )


def topology_devices(config: Config) -> DeviceSet:
  target = named_devices(config, config.compile.compile_topology, config.compile.compile_topology_num_slices)
  refuse_other_slices(config, target.num_slices)
  return target
