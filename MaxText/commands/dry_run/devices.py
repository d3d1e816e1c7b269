"""The devices on which a dry run tries a command. None of them is started."""

from typing import NoReturn

from MaxText.config import Config
from MaxText.config.sections.mesh import parallelism_key
from MaxText.system.hardware import gpus, host
from MaxText.system.hardware.chips import CHIPS
from MaxText.system.hardware.topologies import MOST_DEVICES
from MaxText.training.setup import devices
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.topology import described_target, named_topology, refuse_other_slices

_GPUS = ("H100", "B200")  # one of each generation that has kernels of its own
_MOST_DOUBLINGS = 8  # of the axis that takes the devices which are left


def _no_devices() -> NoReturn:
  raise AssertionError("A dry run takes hold of no devices.")


def _unseen(kind: str, name: str, in_a_slice: int, slices: int, memory_bytes: int = 0) -> DeviceSet:
  """`kind` is a platform, or a GPU's name."""
  gpu = gpus.absent_gpu(CHIPS[kind]) if kind in _GPUS else None
  return DeviceSet("gpu" if gpu else kind, name, in_a_slice, slices, None, memory_bytes, _no_devices, gpu)


def names_topology(config: Config) -> bool:
  return config.command == "train_compile" and bool(config.compile.compile_topology)


def names_devices(config: Config) -> bool:
  """Whether the keys say which devices the command runs on. Otherwise it takes those of the job that it is in."""
  return names_topology(config) or config.mesh.hardware == "cpu" or bool(config.mesh.cpu_devices)


def named_devices(config: Config) -> DeviceSet:
  if not names_topology(config):
    count, slices = devices.simulated_count(config, processes=1)
    return _unseen("cpu", devices.SIMULATED, devices.slice_size(count, slices), slices, host.memory_bytes() // count)

  topology = named_topology(config, config.compile.compile_topology, config.compile.compile_topology_num_slices)
  refuse_other_slices(config, topology.slices)
  if topology.platform != "cpu":
    return described_target(topology)
  memory_bytes = host.memory_bytes() // (topology.devices * topology.slices)
  return _unseen("cpu", topology.name, topology.devices, topology.slices, memory_bytes)


def kinds(config: Config) -> list[str]:
  """Of the devices that a job may have, this host's first."""
  if config.mesh.hardware.startswith("gpu"):
    return list(_GPUS)
  here = host.best_platform()
  return list(dict.fromkeys([_GPUS[0] if here == "gpu" else here, "tpu", *_GPUS, "cpu"]))


def open_axis(config: Config) -> str | None:
  """The one that takes the devices of a slice which the others leave."""
  return next((axis for axis in config.mesh.mesh_axes if config[parallelism_key("ici", axis)] == -1), None)


def possible_devices(config: Config) -> list[list[DeviceSet]]:
  """For each size of job that the keys allow, from the smallest on, the devices of each kind."""
  slices, usual = devices.usual_shape(config)
  fewest = devices.fixed_product(config, "ici")
  doubled = [fewest * 2**power for power in range(_MOST_DOUBLINGS + 1 if open_axis(config) else 1)]
  sizes = [size for size in doubled if size * slices <= MOST_DEVICES]
  if not sizes or (open_axis(config) and usual % fewest == 0):  # the first run's, which is more than the fewest
    sizes.insert(0, usual)
  return [[_unseen(kind, "a job", size, slices) for kind in kinds(config)] for size in dict.fromkeys(sizes)]
