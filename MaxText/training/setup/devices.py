"""The devices that a run is for, and how its axis sizes divide them."""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from MaxText.config import Config
from MaxText.config.chip_file import GPU_FIELDS, described_chip, reads_chip_file
from MaxText.config.resolve import QUICKSTART_DEVICES, asked_axis_sizes
from MaxText.config.sections.mesh import parallelism_key
from MaxText.sharding.mesh import slices_of
from MaxText.system import job
from MaxText.system import log as messages
from MaxText.system.errors import UsageError, first_line
from MaxText.system.hardware import gpu_compiler, gpu_environment, host
from MaxText.system.hardware.chips import STAND_INS, Chip, chip_of
from MaxText.system.hardware.gpus import Gpu
from MaxText.system.hardware.topologies import MOST_CPU_DEVICES, gpus_in_a_slice
from MaxText.system.log import warn
from MaxText.system.phrases import abbreviate, human_bytes

SIMULATED = "this CPU (cpu_devices=N simulates another number)"
_STARTS_ONCE = "It does so once in a process."
_MOST_RESERVED = 0.1  # of a device's memory, which its driver or runtime may keep from JAX
_counts_that_we_set: set[int] = set()  # an earlier run's count of devices is no wish of the user's for the next


@dataclass(frozen=True)
class DeviceSet:
  platform: str
  name: str  # of one slice, to follow "the 8 devices of"
  devices_per_slice: int
  num_slices: int
  chip: Chip | None
  memory_bytes: int  # of one device
  slices: Callable[[], Sequence[Sequence[Any]]]  # called only when real work follows the table
  gpu: Gpu | None = None

  @property
  def devices(self) -> int:
    return self.devices_per_slice * self.num_slices

  @property
  def kind(self) -> str:
    """What messages call one device."""
    return self.chip.title if self.chip else self.platform.upper()

  @property
  def known_chip(self) -> Chip | None:
    """The chip, unless it only lends its figures: its compiler options and topologies are then not these devices'."""
    return None if self.chip and self.chip.is_stand_in else self.chip


def use_platform(platform: str) -> None:
  """Must come before JAX starts its backends."""
  if platform == "cpu":
    gpu_compiler.hide()
  if platform != "tpu":
    host.keep_libtpu_offline()
    jax.config.update("jax_platforms", "cuda,cpu" if platform == "gpu" else "cpu")


def fixed_product(config: Config, network: str) -> int:
  """Of the `ici` or `dcn` sizes that are not -1."""
  return math.prod(max(config[parallelism_key(network, axis)], 1) for axis in config.mesh.mesh_axes)


def _refuse_other_platform(platform: str) -> None:
  started = jax.default_backend()
  if started != platform:
    raise UsageError(
      f"This config needs a {platform.upper()}, but JAX has already started on a {started.upper()}. {_STARTS_ONCE} "
      "Use the same `hardware` throughout, or a new process."
    )


def slice_size(count: int, slices: int) -> int:
  """Of so many simulated devices."""
  if count % slices:
    raise UsageError(f"{count} CPU devices do not make {slices} slices. Set cpu_devices to a multiple of {slices}.")
  return count // slices


def simulated_target(name: str, count: int, slices: int) -> DeviceSet:
  """`count` devices in each process."""
  with contextlib.suppress(RuntimeError):  # in a program that has used JAX already, the count is fixed
    is_users = jax.config.values["jax_num_cpu_devices"] == count
    jax.config.update("jax_num_cpu_devices", count)
    if not is_users:
      _counts_that_we_set.add(count)
  _refuse_other_platform("cpu")
  if jax.local_device_count() < count:
    raise UsageError(
      f"This config needs {count} CPU devices, but JAX has already started with {jax.local_device_count()}. "
      f"{_STARTS_ONCE} Set JAX_NUM_CPU_DEVICES={count} in the environment of a new one."
    )

  devices = jax.devices() if jax.process_count() > 1 else jax.devices()[:count]
  size = slice_size(len(devices), slices)
  groups = [devices[start : start + size] for start in range(0, len(devices), size)]
  return DeviceSet("cpu", name, size, slices, None, host.memory_bytes() // count, lambda: groups)


def _refuse_too_many(config: Config, count: int, is_asked_of_jax: bool) -> None:
  if count <= MOST_CPU_DEVICES:
    return
  sizes = [parallelism_key(network, axis) for network in ("ici", "dcn") for axis in config.mesh.mesh_axes]
  cause = " x ".join(config.cite(key) for key in ("num_slices", *sizes) if config[key] > 1)
  if config.mesh.cpu_devices:
    cause = config.cite("cpu_devices")
  elif is_asked_of_jax:
    cause = "JAX_NUM_CPU_DEVICES or XLA_FLAGS"
  raise UsageError(
    f"{cause} asks for {count:,} simulated devices, above the limit of {MOST_CPU_DEVICES:,}. Lower it. "
    "train_compile with compile_topology=NAME tries a larger cluster from here."
  )


def usual_shape(config: Config) -> tuple[int, int]:
  """The slices that are simulated where no key counts the devices, and the devices in each."""
  slices = config.mesh.num_slices if config.mesh.num_slices > 0 else fixed_product(config, "dcn")
  return slices, QUICKSTART_DEVICES if config.run.quickstart else fixed_product(config, "ici")


def simulated_count(config: Config, processes: int) -> tuple[int, int]:
  """The CPU devices of each process, and the slices that those of all make."""
  slices, in_a_slice = usual_shape(config)
  needed = math.lcm(slices * in_a_slice, processes) // processes

  configured = jax.config.values["jax_num_cpu_devices"]
  is_users = configured > 0 and configured not in _counts_that_we_set
  asked_of_jax = configured if is_users else host.cpu_devices_in_environment()
  count = config.mesh.cpu_devices or asked_of_jax or needed
  _refuse_too_many(config, count, bool(asked_of_jax))
  return count, slices


def _gpu_of(device: Any) -> Gpu:
  major, _, _ = device.compute_capability.partition(".")  # such as "9.0"
  return Gpu(int(major), device.core_count, is_present=True)


def _accelerators(config: Config, platform: str) -> DeviceSet:
  if config.mesh.cpu_devices:
    raise UsageError(
      f"{config.cite('cpu_devices')} simulates devices, but this host has a {platform.upper()}. Add hardware=cpu."
    )
  try:
    groups = slices_of(jax.devices(platform))
  except RuntimeError as error:
    raise UsageError(
      f"Cannot start the {platform.upper()}: {first_line(error)}\n"
      f"Is `jax[{'tpu' if platform == 'tpu' else 'cuda'}]` installed, and has this process not started JAX "
      "on another platform? hardware=cpu runs without it."
    ) from None
  if jax.process_count() > 1 and not jax.distributed.is_initialized() and config.checkpoints.enable_checkpointing:
    raise UsageError(
      "Checkpoints on several hosts need jax.distributed, which did not start. Start it before using JAX."
    )
  if config.mesh.num_slices not in (-1, len(groups)):
    raise UsageError(f"{config.cite('num_slices')}, but the job has {len(groups)}. Remove the key.")

  device = jax.local_devices()[0]
  chip = chip_of(device.device_kind)
  figures = chip or STAND_INS[platform]
  memory = (device.memory_stats() or {}).get("bytes_limit") or figures.memory_bytes
  if not chip and not reads_chip_file(config) and jax.process_index() == 0:
    warn(
      f"{device.device_kind} is not a known chip. Plans assume the speeds and links of the {figures.name} and "
      f"{human_bytes(memory)} on each device, so their times serve only to rank them. chip_file describes it."
    )
  name = f"this job ({device.device_kind})"
  gpu = _gpu_of(device) if platform == "gpu" else None
  if gpu and gpu.capability == 10 and host.runs_cuda_12() and jax.process_index() == 0:
    warn(
      "on Blackwell, cuBLAS before 13.2 can give wrong results while another kernel runs, as collectives do in this "
      "step, and no trial would show it. Install the `cuda13` extra in a fresh environment."
    )
  return DeviceSet(platform, name, len(groups[0]), len(groups), chip, memory, lambda: groups, gpu)


def _stand_in(target: DeviceSet) -> Chip:
  """The platform's usual chip, with the name and the memory of the devices that it stands for."""
  label = "CPU" if target.platform == "cpu" else target.slices()[0][0].device_kind
  share = gpu_environment.MEMORY_FRACTION if target.gpu else 1  # a GPU reports only JAX's pool
  memory = round(target.memory_bytes / share)
  return replace(STAND_INS[target.platform], label=label, memory_bytes=memory, is_stand_in=True)


def with_chip_file(config: Config, target: DeviceSet) -> DeviceSet:
  """Devices that are present, with the figures of `chip_file`. It cannot add to their memory, or regroup them."""
  if not reads_chip_file(config):
    return target
  cited = config.cite("chip_file")
  chip = described_chip(config, target.chip or _stand_in(target))

  memory = target.memory_bytes
  if "memory_bytes" in chip.described:
    claimed = round(chip.memory_bytes * (gpu_environment.memory_fraction() if target.gpu else 1))
    if memory < (1 - _MOST_RESERVED) * claimed:
      warn(
        f"{cited} would give JAX {human_bytes(claimed)} of each device, but it has {human_bytes(memory)} here. "
        "Plans may not fit: lower memory_bytes."
      )
    memory = min(memory, claimed)

  groups_gpus = any(name in chip.described for name in GPU_FIELDS)
  if groups_gpus and (joined := gpus_in_a_slice(chip, target.devices)) != target.devices_per_slice:
    warn(
      f"{cited} puts the GPUs in groups of {joined}, which has no effect here: "
      f"JAX reports groups of {target.devices_per_slice}."
    )
  return replace(target, chip=chip, memory_bytes=memory)


def _platform(config: Config) -> str:
  """The best that this host has and the config allows. Warns if that is less than the user may expect."""
  hardware = config.mesh.hardware
  if hardware == "cpu":
    return "cpu"

  platform = host.best_platform()
  missing = " and ".join(host.missing_for_gpu()) if platform == "cpu" and host.has_gpu() else ""
  if hardware.startswith("gpu") and platform != "gpu":
    raise UsageError(
      f"{config.cite('hardware')}, but JAX can use no NVIDIA GPU here{missing and f': it lacks {missing}'}. "
      "Install the `cuda` extra on a host that has one, or remove the key."
    )
  if hardware == "tpu" and not config.is_auto("hardware") and platform != "tpu":
    warn(f"{config.cite('hardware')}, but this host has no TPU, so its {platform.upper()} is used.")
  if missing:
    warn(
      f"this host has an NVIDIA GPU, but JAX lacks {missing}, so the CPU is used. "
      "Install the `cuda` extra, or `jax[cuda]`: `gpu-compile` can only compile."
    )
  return platform


def join_job(config: Config, platform: str) -> int:
  """Joins the job that the environment describes, if any, and gives the number of its processes."""
  return job.join(
    platform,
    is_skipped=config.mesh.skip_jax_distributed_system,
    timeout=config.mesh.jax_distributed_initialization_timeout,
    cited_timeout=config.cite("jax_distributed_initialization_timeout"),
    heartbeat_timeout=config.failures.heartbeat_timeout_seconds,
  )


def ending_if_hung(config: Config, what: str, remedy: str) -> contextlib.AbstractContextManager[None]:
  return job.ending_if_hung(config.failures.hang_timeout_seconds, config.cite("hang_timeout_seconds"), what, remedy)


def local_devices(config: Config, joins_job: bool = False) -> DeviceSet:
  """Starts JAX on this host's best devices, or on simulated ones; and on those of the job's other processes."""
  platform = _platform(config)
  if platform == "gpu":
    gpu_environment.set_memory_fraction()
    gpu_environment.raise_pinned_memory_limit()
  use_platform(platform)
  processes = join_job(config, platform) if joins_job or platform == "tpu" else 1
  if platform == "cpu":
    target = simulated_target(SIMULATED, *simulated_count(config, processes))
  else:
    target = _accelerators(config, platform)
  if jax.process_index():
    messages.mute()
  return with_chip_file(config, target)


def _divisors(number: int) -> list[int]:
  return [size for size in range(1, number + 1) if number % size == 0]


def axis_sizes(config: Config, network: str, target: DeviceSet) -> dict[str, int]:
  """The `ici` or `dcn` size of each mesh axis, with -1 taking what is left."""
  keys = {axis: parallelism_key(network, axis) for axis in config.mesh.mesh_axes}
  total = target.devices_per_slice if network == "ici" else target.num_slices
  sizes = asked_axis_sizes(config, network, total)
  fixed = {axis: size for axis, size in sizes.items() if size > 1}
  product = math.prod(fixed.values())
  has_open = -1 in sizes.values()
  fits = total % product == 0 if has_open else total == product
  if fits:
    return {axis: total // product if size == -1 else size for axis, size in sizes.items()}

  cited = " x ".join(config.cite(keys[axis]) for axis in fixed) or f"The product of the {network} sizes"
  whole = f"the {total} devices of {target.name}" if network == "ici" else f"the number of slices, {total}"
  problem = f"{cited}{f' = {product}' if len(fixed) != 1 else ''} does not {'divide' if has_open else 'equal'} {whole}."
  remedies = []
  for axis, size in fixed.items():
    if total % (product // size) == 0:
      room = total // (product // size)
      remedies.append(f"{keys[axis]} could be {abbreviate(_divisors(room) if has_open else [room], 12)}.")
  if not has_open:
    remedies.append("One size may be -1, and takes what is left.")
  if network == "dcn":
    remedies.append("compile_topology_num_slices sets the slices for train_compile.")
  raise UsageError("\n".join([problem, *(remedies or [f"Products that do: {abbreviate(_divisors(total), 12)}."])]))
