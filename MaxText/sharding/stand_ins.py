"""Stand-ins for devices that are not here. XLA can compile for TPUs and GPUs on any Linux host."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import os
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from MaxText.sharding.mesh import slices_of
from MaxText.system.errors import UsageError, first_line
from MaxText.system.hardware import gpu_compiler, gpus, host
from MaxText.system.hardware.topologies import Topology

COMPILERS = {"tpu": "libtpu, the TPU compiler", "gpu": "XLA's GPU compiler"}
HOW_TO_INSTALL = {
  "tpu": "Install it with `pip install 'jax[tpu]'` (Linux on x86-64)",
  "gpu": "Install it with `./setup.sh` or `pip install '.[gpu-compile]'` in Shardwright's folder (Linux, 600 MB)",
}


def has_compiler(platform: str) -> bool:
  if platform == "tpu":
    return bool(importlib.util.find_spec("libtpu")) or "TPU_LIBRARY_PATH" in os.environ
  return platform == "cpu" or gpu_compiler.is_installed()


def _tpu_slices(topology: Topology) -> Sequence[Sequence[Any]]:
  from jax.experimental import topologies

  host.keep_libtpu_log()
  arguments = topology.libtpu_arguments()
  return slices_of(topologies.get_topology_desc(platform="tpu", num_slices=topology.slices, **arguments).devices)


@contextlib.contextmanager
def _without_stderr() -> Iterator[None]:
  original = os.dup(2)
  with open(os.devnull, "w") as nowhere:
    os.dup2(nowhere.fileno(), 2)
  try:
    yield
  finally:
    os.dup2(original, 2)
    os.close(original)


def _load_gpu_compiler() -> None:
  """Does for a hidden plugin what JAX does for the others as it starts."""
  from unittest import mock

  from jax._src import lib

  jax.devices()
  gpu_compiler.reveal()
  if lib.xla_client.pjrt_plugin_loaded("cuda"):
    return
  for plugin in importlib.metadata.entry_points(group="jax_plugins"):
    if "cuda" in plugin.name:
      # It would look for libraries that compiling does not need, and reports that it found no driver.
      with mock.patch.dict(os.environ, JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1"), _without_stderr():
        plugin.load().initialize()
      break
  lib.cuda_path = lib._cuda_path()  # JAX looked for ptxas when it was imported


def _gpu_slices(topology: Topology) -> Sequence[Sequence[Any]]:
  from jax.experimental import topologies

  assert topology.chip
  _load_gpu_compiler()
  size = topology.devices
  per_host = min(size, topology.chip.gpus_in_a_host)
  devices = topologies.get_topology_desc(
    topology.name,
    "cuda",
    target_config=gpus.target_config(topology.chip, jax.__version_info__),
    topology=f"{topology.slices}x{size // per_host}x{per_host}",
  ).devices
  return [devices[start : start + size] for start in range(0, len(devices), size)]


def stand_in_slices(topology: Topology, alternative: str) -> Sequence[Sequence[Any]]:
  """`alternative` says what the user can do if the compiler is absent."""
  platform = topology.platform
  remedy = f"{HOW_TO_INSTALL[platform]}, or {alternative}."
  if not has_compiler(platform):
    raise UsageError(f"Compiling for {topology.name} needs {COMPILERS[platform]}.\n{remedy}")
  try:
    return _tpu_slices(topology) if platform == "tpu" else _gpu_slices(topology)
  except (RuntimeError, ImportError) as error:
    compiler = "libtpu" if platform == "tpu" else "GPU compiler"
    raise UsageError(f"This {compiler} cannot compile for {topology.name}: {first_line(error)}\n{remedy}") from None


def simulated_cpus(count: int) -> Sequence[Any]:
  """Devices that run programs on this host, however many JAX was started with."""
  if jax.process_count() == 1 and jax.default_backend() == "cpu" and jax.device_count() >= count:
    return jax.devices()[:count]
  return _cpu_client(count).devices()


@functools.cache
def _cpu_client(count: int) -> Any:
  from jax._src.lib import xla_client

  return xla_client.make_cpu_client(num_devices=count)
