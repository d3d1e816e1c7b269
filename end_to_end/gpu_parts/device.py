"""Whether the trainer starts here, and on what."""

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp

from end_to_end.gpu_parts import attention, matmuls, norms
from end_to_end.gpu_parts.comparing import start
from MaxText.config import load_config

_REPORTED_PACKAGES = re.compile(r"jax|jaxlib|jax.cuda.*|flax|orbax.checkpoint|torch|triton|nvidia.cudnn.*")


def _driver_facts() -> dict[str, str]:
  """Asked before JAX starts, so that the memory in use is that of other programs. Empty without `nvidia-smi`."""
  fields = {"driver": "driver_version", "compute_mode": "compute_mode", "used_by_others": "memory.used"}
  query = [f"--id={os.environ['CUDA_VISIBLE_DEVICES']}", f"--query-gpu={','.join(fields.values())}"]
  try:
    answer = subprocess.check_output(["nvidia-smi", *query, "--format=csv,noheader"], text=True, timeout=15)
  except (OSError, subprocess.SubprocessError):
    return {}
  return dict(zip(fields, answer.strip().split(", ")))


def describe(folder: Path, tiny: bool, workloads: list[list[str]]) -> Iterator[dict[str, Any]]:
  """Also checks the workloads' keys, so that a mistyped override costs only seconds."""
  packages = [package for package in importlib.metadata.distributions() if package.name]
  versions = {package.name: package.version for package in packages if _REPORTED_PACKAGES.fullmatch(package.name)}
  yield {"versions": {"python": platform.python_version(), **dict(sorted(versions.items()))}}
  yield {} if tiny else _driver_facts()

  for keys in workloads:
    load_config([*keys, "dataset_type=synthetic"])
  target = start(tiny)
  yield {
    "kind": target.slices()[0][0].device_kind,
    "chip": target.chip and target.chip.name,
    "memory_bytes": target.memory_bytes,
    "attention_groups": attention.groups(target.gpu),
    "matmul_groups": list(matmuls.cases(target.gpu)),
    "has_head_norm": bool(norms.cases(target.gpu)),
  }
  jnp.arange(8).sum().block_until_ready()  # a compiler that does not suit the driver fails here
