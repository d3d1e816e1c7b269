"""The settings that XLA's GPU client reads from the environment, once, when it starts. The user's own are kept."""

import os
import re
from pathlib import Path

from MaxText.system.errors import UsageError
from MaxText.system.hardware import host
from MaxText.system.hardware.chips import GIB

MEMORY_FRACTION = 0.9  # of a GPU, for JAX's pool. JAX's default leaves a quarter unused.
FRACTION_VARIABLE = "XLA_CLIENT_MEM_FRACTION"
_DEPRECATED_FRACTION_VARIABLE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_DEFAULT_PINNED_GIB = 64


def _users_fraction() -> float | None:
  """The setting has two names, and jaxlib cannot start the GPU if both are set."""
  names = [name for name in (FRACTION_VARIABLE, _DEPRECATED_FRACTION_VARIABLE) if os.environ.get(name)]
  given = [f"{name}={os.environ[name]}" for name in names]
  if len(given) == 2:
    raise UsageError(f"The environment has both {given[0]} and {given[1]}, and JAX takes only one. Unset the second.")
  try:
    return float(os.environ[names[0]]) if names else None
  except ValueError:
    raise UsageError(f"The environment has {given[0]}, which is no number. Give a share, such as 0.95.") from None


def memory_fraction() -> float:
  """The share of a GPU that a run with this environment gets."""
  return _users_fraction() or MEMORY_FRACTION


def set_memory_fraction() -> None:
  if _users_fraction() is None:
    os.environ[FRACTION_VARIABLE] = str(MEMORY_FRACTION)


def raise_pinned_memory_limit() -> None:
  """Lets offloaded arrays take as much as the host has, where XLA would stop at 64 GiB. It pins only as it needs."""
  if os.environ.get("XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE", "").lower() in ("1", "true"):
    return  # then it would pin the whole limit at the start
  limit = max(host.memory_bytes() // GIB, _DEFAULT_PINNED_GIB)
  os.environ.setdefault("XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", str(limit))


def xla_flags() -> str:
  flags = os.environ.get("XLA_FLAGS", "").strip()
  if not flags.startswith("-") and os.path.isfile(flags):  # XLA also takes the name of a file of flags
    return Path(flags).read_text().strip()
  return flags


def autotune_in_each_process() -> None:
  """By default the processes of a job share out the autotuning of every program, and wait for each other's results.

  One that finds the program in its compilation cache never sends its part. Only process 0 writes that cache, so on
  hosts that do not share it, the others would hang at the next start.
  """
  flags = xla_flags()
  if not re.search(r"--(no)?xla_gpu_shard_autotuning\b", flags):
    os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_shard_autotuning=false".strip()
