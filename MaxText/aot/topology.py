"""Stand-in devices of a TPU slice, which libtpu can compile for on any Linux host."""

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from MaxText.config import Config
from MaxText.hardware.topologies import Topology, find_topology
from MaxText.messages import Refusal, first_line
from MaxText.sharding.mesh import slices_of
from MaxText.training.devices import Target, use_platform


def _slices(topology: Topology, count: int) -> Sequence[Sequence[Any]]:
  from jax.experimental import topologies

  remedy = (
    "Install it with `pip install 'jax[tpu]'` (Linux on x86-64), or add skip_compile=true to stop after the table."
  )
  if importlib.util.find_spec("libtpu") is None and "TPU_LIBRARY_PATH" not in os.environ:
    raise Refusal(f"Compiling for {topology.name} needs libtpu, the TPU compiler.\n{remedy}")
  try:
    return slices_of(
      topologies.get_topology_desc(platform="tpu", num_slices=count, **topology.libtpu_arguments()).devices
    )
  except (RuntimeError, ImportError) as error:
    raise Refusal(f"This libtpu cannot compile for {topology.name}: {first_line(error)}\n{remedy}") from None


def topology_target(config: Config) -> Target:
  topology, count = find_topology(config.compile.compile_topology), max(config.compile.compile_topology_num_slices, 1)
  if config.mesh.num_slices not in (-1, count):
    raise Refusal(
      f"{config.cite('num_slices')} disagrees with {config.cite('compile_topology_num_slices')}. Remove it."
    )
  use_platform("cpu")
  chip = topology.chip
  return Target(
    "tpu", topology.name, topology.devices, count, chip, chip.memory_bytes, lambda: _slices(topology, count)
  )
