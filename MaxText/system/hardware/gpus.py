"""What kernels need to know of a GPU, and what XLA needs to compile for one that is not here."""

from dataclasses import dataclass
from typing import NamedTuple

from MaxText.system.hardware.chips import Chip


@dataclass(frozen=True)
class Gpu:
  capability: int  # the major compute capability: 8 is Ampere, 9 Hopper, and 10 Blackwell in a data centre
  cores: int  # streaming multiprocessors
  is_present: bool  # if not, a step can be compiled for it, but no kernel can be tried on it


class _Die(NamedTuple):
  capability: int
  cores: int
  gigahertz: float
  l2_bytes: int
  minor_capability: int = 0


_A100 = _Die(8, 108, 1.41, 40 * 2**20)
_H100 = _Die(9, 132, 1.98, 50 * 2**20)
_B200 = _Die(10, 148, 1.965, 132644864)
_GB200 = _Die(10, 152, 2.062, 135528448)
# From XLA's own descriptions. A chip that is not named here has the die of the name before its hyphen.
_DIES = {
  "A100": _A100,
  "H100": _H100,
  "H100-PCIe": _H100._replace(cores=114, gigahertz=1.755),
  "H200": _H100,
  "GH200": _H100,
  "B200": _B200,
  "GB200": _GB200,
  "B300": _B200._replace(minor_capability=3),
  "GB300": _GB200._replace(minor_capability=3),
}


def _die(chip: Chip) -> _Die:
  return _DIES.get(chip.name) or _DIES[chip.name.partition("-")[0]]


def absent_gpu(chip: Chip) -> Gpu:
  die = _die(chip)
  return Gpu(die.capability, die.cores, is_present=False)


def target_config(chip: Chip, jax_version: tuple[int, ...]) -> str:
  """XLA's `GpuTargetConfigProto`, as text."""
  die = _die(chip)
  is_ampere = die.capability == 8
  shared_bytes = (164 if is_ampere else 228) * 2**10
  extension = "" if is_ampere else "feature_extension: ACCELERATED_FEATURES"
  # Older versions of XLA refuse fields that they do not know.
  newer_fields = f"""
      thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64  name: "NVIDIA {chip.name}"
      driver_version: "13.0.0"  runtime_version: "12.9.0"  compile_time_toolkit_version: "12.9.0"
      dnn_version: "9.17.1"  cub_version: "3.1.2"
      device_interconnect_info {{ active_links: {12 if is_ampere else 18} }}"""
  return f"""
    gpu_device_info {{
      threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
      core_count: {die.cores}  fpus_per_core: {64 if is_ampere else 128}  clock_rate_ghz: {die.gigahertz}
      shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared_bytes - 2**10}
      shared_memory_per_core: {shared_bytes}  l2_cache_size: {die.l2_bytes}
      block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
      memory_bandwidth: {chip.memory_bytes_per_second:.0f}  device_memory_size: {chip.memory_bytes}
      registers_per_core_limit: 65536  registers_per_block_limit: 65536
      cuda_compute_capability {{ major: {die.capability}  minor: {die.minor_capability}  {extension} }}
      {newer_fields if jax_version >= (0, 12) else ""}
    }}
    platform_name: "CUDA"  dnn_version_info {{ major: 9 minor: 17 }}  device_description_str: "NVIDIA {chip.name}"
  """
