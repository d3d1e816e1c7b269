"""What this machine has, and the environment that JAX must find when it loads."""

import atexit
import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import re
import shutil
import tempfile
from pathlib import Path

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_DEVICE_NODES = Path("/dev")
_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}

# From malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def expand(path: str) -> Path:
  """Expands a leading ~. Path.expanduser raises if it names no user."""
  return Path(os.path.expanduser(path))


def has_tpu() -> bool:
  return any(
    vendor.read_text().strip() == _GOOGLE_PCI_VENDOR
    and vendor.with_name("device").read_text().strip() in _TPU_PCI_DEVICES
    for vendor in _PCI_DEVICES.glob("*/vendor")
  )


def has_gpu() -> bool:
  visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")
  return visible and any((_DEVICE_NODES / node).exists() for node in ("nvidiactl", "dxg"))


def visible_gpus() -> list[str]:
  """The GPUs that CUDA will show this process, by number or UUID. Starts no driver."""
  if "CUDA_VISIBLE_DEVICES" in os.environ:
    return os.environ["CUDA_VISIBLE_DEVICES"].replace(",", " ").split()
  # A cgroup leaves the nodes of other jobs' GPUs in place, but denies access to them.
  nodes = [node for node in _DEVICE_NODES.glob("nvidia[0-9]*") if os.access(node, os.R_OK)]
  return [str(number) for number in range(len(nodes))]


def _has_nvidia_library(name: str) -> bool:
  """Looks where JAX does: in NVIDIA's wheels, and then on the system's library path."""
  wheels = importlib.util.find_spec("nvidia")
  folders = (wheels and wheels.submodule_search_locations) or ()
  if any(any(Path(folder).glob(f"*/lib/{name}")) for folder in folders):
    return True
  try:
    ctypes.CDLL(name)
  except OSError:
    return False
  return True


def _jax_plugins() -> str:
  return " ".join(plugin.name for plugin in importlib.metadata.entry_points(group="jax_plugins"))


def runs_cuda_12() -> bool:
  """By JAX's plugin, which decides the version of cuBLAS."""
  return re.findall(r"cuda(\d+)", _jax_plugins()) == ["12"]


def missing_for_gpu() -> list[str]:
  """What JAX lacks to run a program on a GPU. The `gpu-compile` extra brings its plugin, but none of the libraries."""
  plugins = _jax_plugins()
  if "cuda" not in plugins:
    return ["its CUDA plugin"]

  cuda_versions = re.findall(r"cuda(\d+)", plugins) or ["12", "13"]
  libraries = {"cuBLAS": [f"libcublas.so.{version}" for version in cuda_versions], "cuDNN": ["libcudnn.so.9"]}
  return [name for name, files in libraries.items() if not any(map(_has_nvidia_library, files))]


def best_platform() -> str:
  """The accelerator that this host has and JAX_PLATFORMS allows, else "cpu"."""
  allowed = set((os.environ.get("JAX_PLATFORMS") or "tpu,gpu").split(","))
  if "tpu" in allowed and has_tpu():
    return "tpu"
  return "gpu" if allowed & {"gpu", "cuda"} and has_gpu() and not missing_for_gpu() else "cpu"


def cpu_devices_in_environment() -> int | None:
  """The number of simulated devices that the user asked of JAX itself, if any."""
  flag = re.findall(r"--xla_force_host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
  count = os.environ.get("JAX_NUM_CPU_DEVICES", "")
  if count.isdigit():
    return int(count)
  return int(flag[-1]) if flag else None


def memory_bytes() -> int:
  """This host's memory, or its container's limit."""
  total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
  limit = Path("/sys/fs/cgroup/memory.max")
  text = limit.read_text().strip() if limit.exists() else ""
  return min(total, int(text)) if text.isdigit() else total


def keep_libtpu_offline() -> None:
  """Without a TPU, libtpu would ask a cloud metadata server what it runs on, and can hang there."""
  os.environ["TPU_SKIP_MDS_QUERY"] = "1"
  os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5p-8")  # any name quiets its start-up errors
  os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
  os.environ.setdefault("TPU_LOG_DIR", "disabled")
  os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")  # its lock guards chips, and compiling uses none


@functools.cache
def _libtpu_log_folder() -> str:
  """One for the process's life, since libtpu reads its name only once."""
  folder = tempfile.mkdtemp(prefix="tpu_logs")
  atexit.register(shutil.rmtree, folder, ignore_errors=True)
  return folder


def keep_libtpu_log() -> None:
  """Gives libtpu a folder for its log. Must come before libtpu loads."""
  if os.environ.get("TPU_LOG_DIR") == "disabled":
    os.environ["TPU_LOG_DIR"] = _libtpu_log_folder()


def libtpu_warnings() -> list[str]:
  """All that libtpu has warned of in this process, which it does in its log only."""
  paths = Path(os.environ.get("TPU_LOG_DIR", "/tmp/tpu_logs")).glob(f"*.WARNING.*.{os.getpid()}")
  with contextlib.suppress(OSError):
    return [line for path in sorted(paths) for line in path.read_text(errors="replace").splitlines()]
  return []


def keep_freed_memory() -> None:
  """Stops glibc from returning each step's buffers to the kernel, which slows a CPU step by about a quarter."""
  if platform.libc_ver()[0] == "glibc":
    for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1)):
      ctypes.CDLL(None).mallopt(option, value)
