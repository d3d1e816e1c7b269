"""TPU slice names such as v5p-1024, and the torus that each one means."""

import math
import re
from dataclasses import dataclass
from typing import Any

from MaxText.hardware.chips import CHIPS, Chip
from MaxText.messages import Refusal

_PLANES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_PARTS_OF_A_CUBE = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}
_CUBE = 64
_CHIPS_IN_A_POD = {"v4": 4096, "v5p": 8960, "tpu7x": 9216}


@dataclass(frozen=True)
class Topology:
  name: str
  chip: Chip
  shape: tuple[int, ...]  # in chips

  @property
  def devices(self) -> int:
    return math.prod(self.shape) * (2 if self.chip.name == "tpu7x" else 1)

  @property
  def wrap(self) -> tuple[bool, ...]:
    if len(self.shape) == 2:
      return (*(side == 16 for side in self.shape), False)
    return (math.prod(self.shape) % _CUBE == 0,) * 3

  def libtpu_arguments(self) -> dict[str, Any]:
    """The arguments of `jax.experimental.topologies.get_topology_desc`."""
    return {
      "topology_name": f"{self.chip.name.removesuffix('p')}:{'x'.join(map(str, self.shape))}",
      "chip_config_name": "megacore" if self.chip.name in ("v4", "v5p") else "default",
      "chips_per_host_bounds": (1, 1, 1) if math.prod(self.shape) == 1 else (2, 2, 1),
      "wrap": self.wrap,
    }


def _sizes(chip: str) -> list[int]:
  """The numbers that may follow the chip's name: chips in a 2D slice, cores (two a chip) in a 3D one."""
  if chip not in _CHIPS_IN_A_POD:
    return list(_PLANES)
  single = [1] if chip == "tpu7x" else []
  return [2 * chips for chips in (*single, *_PARTS_OF_A_CUBE, *range(_CUBE, _CHIPS_IN_A_POD[chip] + 1, _CUBE))]


def _torus(chips: int) -> tuple[int, ...]:
  if chips < _CUBE:
    return _PARTS_OF_A_CUBE.get(chips, (1, 1, 1))
  cubes = chips // _CUBE
  sides = [side for side in range(1, cubes + 1) if cubes % side == 0]
  boxes = [sorted((x, y, cubes // (x * y))) for x in sides for y in sides if cubes % (x * y) == 0]
  return tuple(4 * side for side in min(boxes, key=sum))


def find_topology(name: str) -> Topology:
  match = re.fullmatch(r"(v4|v5e|v5p|v6e|tpu7x)-(\d+)", name)
  if not match:
    raise Refusal("names no TPU slice. Write v4-N, v5e-N, v5p-N, v6e-N or tpu7x-N, such as v5p-1024.")
  chip, size = match[1], int(match[2])
  if size not in _sizes(chip):
    nearest = sorted(sorted(_sizes(chip), key=lambda other: abs(other - size))[:2])
    raise Refusal(f"is not a size that {chip} comes in. The nearest are {chip}-{nearest[0]} and {chip}-{nearest[1]}.")
  return Topology(name, CHIPS[chip], _torus(size // 2) if chip in _CHIPS_IN_A_POD else _PLANES[size])
