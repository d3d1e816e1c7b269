"""How long traffic takes, from the links that each mesh axis gets."""

import functools
import itertools
import math
from typing import NamedTuple

from MaxText.analysis.cost.traffic import EXCHANGE, PASS, SUM, Flow
from MaxText.sharding.rules import Axes
from MaxText.system.hardware.chips import STAND_INS, TPU7X_HALVES_BYTES_PER_SECOND, Chip
from MaxText.system.hardware.topologies import torus_of
from MaxText.training.setup.run_spec import RunSpec

_HOP_SECONDS = 1e-6  # "How to Scale Your Model", on sharded matrices
_WITHIN_A_CHIP = 3  # the side that `torus_of` adds for the two halves of a tpu7x


class GroupLinks(NamedTuple):
  """What a group of devices has within a slice."""

  gather_speed: float  # bytes a second, over all the sides that it spans
  exchange_speed: float  # limited by its narrowest cut
  hops: float


def chip_for(spec: RunSpec) -> Chip:
  return spec.target.chip or STAND_INS[spec.target.platform]


@functools.cache
def _sides_of_axes(sides: tuple[int, ...], sizes: tuple[tuple[str, int], ...]) -> list[tuple[str, int, int, int]]:
  """Each axis's pieces of the torus: the side, the piece's length and its stride.

  As in JAX's `create_device_mesh`, later axes choose first, and take whole sides if they can.
  """
  left, pieces = list(sides), []
  for axis, size in reversed(sizes):
    whole = [side for side in range(len(sides)) if left[side] == sides[side]]
    sets = (chosen for count in (3, 2, 1) for chosen in itertools.combinations(whole, count))
    fitting = next((chosen for chosen in sets if math.prod(sides[side] for side in chosen) == size), None)
    for side in fitting or sorted(range(len(sides)), key=lambda side: (left[side] % size != 0, left[side])):
      if (length := math.gcd(size, left[side])) > 1:
        pieces.append((axis, side, length, sides[side] // left[side]))
        size, left[side] = size // length, left[side] // length
  return pieces


@functools.cache
def links(chip: Chip, sizes: tuple[tuple[str, int], ...], axes: Axes) -> GroupLinks:
  """`sizes` are the mesh's within a slice, of which `axes` has at least one above 1."""
  if not (torus := torus_of(chip, math.prod(size for _, size in sizes))):  # a switch
    return GroupLinks(chip.link_bytes_per_second, chip.link_bytes_per_second, 1)
  speeds: list[float] = []
  lengths: list[int] = []
  for side, (full, wraps) in enumerate(zip(*torus)):
    own = [(n, stride) for axis, at, n, stride in _sides_of_axes(torus[0], sizes) if at == side and axis in axes]
    if own and side == _WITHIN_A_CHIP:
      if not speeds:  # a group that also leaves the chip waits for the links between chips
        return GroupLinks(TPU7X_HALVES_BYTES_PER_SECOND, TPU7X_HALVES_BYTES_PER_SECOND, 1)
    elif own:
      # Groups that are interleaved share their links. One that goes all the way round can use both directions.
      stride, reach = min(stride for _, stride in own), max(n * stride for n, stride in own)
      speeds.append(chip.link_bytes_per_second * (2 if wraps and reach == full else 1) / stride)
      lengths.append(math.prod(n for n, _ in own))
  return GroupLinks(sum(speeds), min(4 * speed / n for speed, n in zip(speeds, lengths)), sum(lengths) / 2)


def seconds(spec: RunSpec, flow: Flow) -> tuple[float, float]:
  """Within slices and across them."""
  chip, sent = chip_for(spec), flow.whole_bytes * (2 if flow.kind == SUM else 1)
  near, far = (math.prod(sizes[axis] for axis in flow.axes) for sizes in (spec.ici, spec.dcn))
  # The devices of a slice share the slow hop of a gather or a sum.
  crossing = (far > 1) if flow.kind == PASS else (1 - 1 / far) / (1 if flow.kind == EXCHANGE else near)
  across = sent * crossing / chip.dcn_bytes_per_second
  if near == 1:
    return 0, across
  own = links(chip, tuple(spec.ici.items()), flow.axes)
  if flow.kind == PASS:
    return sent / chip.link_bytes_per_second + flow.launches * _HOP_SECONDS, across
  speed = own.exchange_speed if flow.kind == EXCHANGE else own.gather_speed / (1 - 1 / near)
  return sent / speed + flow.launches * own.hops * _HOP_SECONDS, across
