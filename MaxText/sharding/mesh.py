"""Arranges devices into a mesh that follows the physical network."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

from MaxText.system.errors import UsageError
from MaxText.system.log import log


def slices_of(devices: Sequence[Any]) -> list[list[Any]]:
  """Groups devices by the fast network that joins them."""
  slices: dict[int, list[Any]] = {}
  for device in devices:
    slices.setdefault(getattr(device, "slice_index", None) or 0, []).append(device)
  return [slices[index] for index in sorted(slices)]


def named_ring_sizes(name: str) -> tuple[int, int]:
  """The major and the minor size that a `custom_mesh` names."""
  major, minor = name.removeprefix("hybrid_ring_").split("x")
  return int(major), int(minor)


def ring_sizes(name: str, sizes: Sequence[int], is_16_by_16: bool) -> tuple[int, int]:
  """The major and the minor size of a `custom_mesh`, which is refused unless the slice and the ici sizes suit it."""
  major, minor = named_ring_sizes(name)
  if sorted(size for size in sizes if size > 1) != [minor, major] or not is_16_by_16:
    raise UsageError(
      f"custom_mesh={name} needs a 16 x 16 slice, and ici sizes of {major} and {minor} alone. Remove the key."
    )
  return major, minor


def _rings(devices: Sequence[Any], sizes: Sequence[int], name: str) -> np.ndarray:
  """The minor axis goes round a patch of 2 x 2 or 2 x 4 chips, and the major one tours the patches."""
  device_at = {tuple(device.coords[:2]): device for device in devices}
  major, minor = ring_sizes(name, sizes, sorted(device_at) == [(x, y) for x in range(16) for y in range(16)])

  height = minor // 2
  ring = [(0, y) for y in range(height)] + [(1, y) for y in reversed(range(height))]
  tour: list[tuple[int, int]] = []
  for x in range(0, 16, 2):  # up one column of patches, and down the next
    column = [(x, y) for y in range(0, 16, height)]
    tour += column[::-1] if x % 4 else column

  grid = np.array([[device_at[x + dx, y + dy] for dx, dy in ring] for x, y in tour])
  is_major_first = next(size for size in sizes if size > 1) == major
  return (grid if is_major_first else grid.T).reshape(sizes)


def outermost_first(ici: Mapping[str, int], dcn: Mapping[str, int]) -> list[str]:
  """The order of axes that leaves devices in their own order, as XLA requires of GPUs.

  None does, if two axes each have a size both within and across slices. Specs name their axes, so the order changes
  no value.
  """
  return sorted(ici, key=lambda axis: (dcn[axis] == 1, dcn[axis] > 1 and ici[axis] > 1))


def straddling_axes(ici: Mapping[str, int], dcn: Mapping[str, int]) -> list[str]:
  """The axes with a size both within and across slices."""
  return [axis for axis, size in ici.items() if size > 1 and dcn.get(axis, 1) > 1]


def build_mesh(
  slices: Sequence[Sequence[Any]], ici: Mapping[str, int], dcn: Mapping[str, int], custom: str = ""
) -> Mesh:
  """Builds a mesh in which each axis is its size across slices (the outer factor) times its size within one."""
  inner = list(ici.values())
  outer = list(dcn.values())
  try:
    blocks = [
      _rings(devices, inner, custom) if custom else mesh_utils.create_device_mesh(inner, devices) for devices in slices
    ]
  except NotImplementedError:
    blocks = [mesh_utils.create_device_mesh(inner, devices, allow_split_physical_axes=True) for devices in slices]
    log("These sizes do not match the sides of the torus, so a physical axis is split between mesh axes.")

  grid = np.empty(len(blocks), object)
  for index, block in enumerate(blocks):
    grid[index] = block
  return Mesh(np.block(grid.reshape(outer).tolist()), tuple(ici))
