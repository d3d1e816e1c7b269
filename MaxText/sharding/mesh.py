"""Arranges devices into a mesh that follows the physical network."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from MaxText.messages import log


def slices_of(devices: Sequence[Any]) -> list[list[Any]]:
  """Groups devices by the fast network that joins them."""
  slices: dict[int, list[Any]] = {}
  for device in devices:
    slices.setdefault(getattr(device, "slice_index", None) or 0, []).append(device)
  return [slices[index] for index in sorted(slices)]


def build_mesh(slices: Sequence[Sequence[Any]], ici: Mapping[str, int], dcn: Mapping[str, int]) -> Mesh:
  """Each axis is its size across slices (the outer factor) times its size within one."""
  inner, outer = list(ici.values()), list(dcn.values())
  try:
    blocks = [mesh_utils.create_device_mesh(inner, devices) for devices in slices]
  except NotImplementedError:
    blocks = [mesh_utils.create_device_mesh(inner, devices, allow_split_physical_axes=True) for devices in slices]
    log("These sizes do not match the sides of the torus, so a physical axis is split between mesh axes.")
  grid = np.empty(len(blocks), object)
  for index, block in enumerate(blocks):
    grid[index] = block
  return Mesh(np.block(grid.reshape(outer).tolist()), tuple(ici))
