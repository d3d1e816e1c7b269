"""Names such as v5p-1024, h100-64 and cpu-8, and the devices that each one means."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from MaxText.hardware.chips import CHIPS, Chip
from MaxText.messages import Refusal

_PLANES = {1: (1, 1), 4: (2, 2), 8: (2, 4), 16: (4, 4), 32: (4, 8), 64: (8, 8), 128: (8, 16), 256: (16, 16)}
_PARTS_OF_A_CUBE = {4: (2, 2, 1), 8: (2, 2, 2), 16: (2, 2, 4), 32: (2, 4, 4)}
_CUBE = 64
_CHIPS_IN_A_POD = {"v4": 4096, "v5p": 8960, "tpu7x": 9216}
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Topology:
  name: str
  platform: str
  chip: Chip | None
  shape: tuple[int, ...]  # of one slice, in chips
  slices: int  # a node of GPUs counts as one

  @property
  def devices(self) -> int:
    """In one slice."""
    return math.prod(self.shape) * (2 if self.name.startswith("tpu7x") else 1)

  @property
  def wrap(self) -> tuple[bool, ...]:
    if len(self.shape) == 2:
      return (*(side == 16 for side in self.shape), False)
    return (math.prod(self.shape) % _CUBE == 0,) * 3

  def libtpu_arguments(self) -> dict[str, Any]:
    """The arguments of `jax.experimental.topologies.get_topology_desc`."""
    assert self.chip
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


def _gpu_cluster(name: str, chip: Chip, size: int, slices: int) -> Topology:
  nodes, rest = divmod(size, _GPUS_IN_A_NODE)
  if nodes and rest:
    raise Refusal(f"is no whole number of nodes of eight. The nearest sizes are {size - rest} and {size - rest + 8}.")
  if nodes > 1 and slices not in (1, nodes):
    raise Refusal(f"counts all GPUs, so it has {nodes} nodes and not {slices}. Remove compile_topology_num_slices.")
  return Topology(name, "gpu", chip, (min(size, _GPUS_IN_A_NODE),), max(nodes, slices))


def find_topology(name: str, slices: int = 1) -> Topology:
  match = re.fullmatch(
    r"(v4|v5e|v5p|v6e|tpu7x|[hH][12]00|[bB]200|cpu)-([1-9]\d{0,5})", "h100-8" if name == "a3" else name
  )
  if not match:
    raise Refusal(
      "names no TPU slice or cluster. Write v4-N, v5e-N, v5p-N, v6e-N or tpu7x-N, such as v5p-1024; "
      "h100-N, h200-N, b200-N or a3; or cpu-N."
    )
  chip, size, slices = match[1], int(match[2]), max(slices, 1)
  if chip == "cpu":
    return Topology(name, "cpu", None, (size,), slices)
  if chip not in CHIPS or chip.isupper():
    return _gpu_cluster(name, CHIPS[chip.upper()], size, slices)
  if size not in _sizes(chip):
    nearest = sorted(sorted(_sizes(chip), key=lambda other: abs(other - size))[:2])
    raise Refusal(f"is not a size that {chip} comes in. The nearest are {chip}-{nearest[0]} and {chip}-{nearest[1]}.")
  return Topology(name, "tpu", CHIPS[chip], _torus(size // 2) if chip in _CHIPS_IN_A_POD else _PLANES[size], slices)


def doubled(name: str) -> str | None:
  """The TPU slice with twice the devices, if there is one."""
  chip, _, size = name.partition("-")
  return f"{chip}-{2 * int(size)}" if 2 * int(size) in _sizes(chip) else None


def _slice_of(chip: Chip, devices: int) -> str:
  return f"{chip.name.lower()}-{devices * (2 if chip.name in ('v4', 'v5p') else 1)}"


def torus_of(chip: Chip, devices: int) -> tuple[tuple[int, ...], tuple[bool, ...]] | None:
  """The sides of a slice of so many devices, and which of them wrap around. None if a switch joins them."""
  if chip.name.isupper() or chip.name not in CHIPS:
    return None
  try:
    topology = find_topology(_slice_of(chip, devices))
  except Refusal:
    return (devices,), (False,)
  pairs = (2,) * (topology.devices > math.prod(topology.shape))  # the halves of a chip
  return topology.shape + pairs, topology.wrap[: len(topology.shape)] + (True,) * len(pairs)


def larger_topologies(chip: Chip, devices: int, slices: int) -> Iterator[Topology]:
  """In order of size, up to 16,384 devices: larger slices, and then more of the largest. GPUs double."""
  if chip.name.isupper():
    counts = (2**power for power in range(15) if 2**power > devices * slices)
    yield from (find_topology(_slice_of(chip, count)) for count in counts)
    return
  sizes = [find_topology(f"{chip.name}-{size}", slices) for size in _sizes(chip.name)]
  yield from (topology for topology in sizes if topology.devices > devices)
  while (slices := 2 * slices) * sizes[-1].devices <= 2**14:
    yield find_topology(sizes[-1].name, slices)
