"""How long a collective takes, from the links that its mesh axes get on a chip's network."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from MaxText.sharding.rules import Axes
from MaxText.system.hardware.chips import TPU7X_HALVES_BYTES_PER_SECOND, Chip
from MaxText.system.hardware.topologies import torus_of

# The kinds of collective, by XLA's names.
ALL_GATHER = "all-gather"
REDUCE_SCATTER = "reduce-scatter"
ALL_REDUCE = "all-reduce"
ALL_TO_ALL = "all-to-all"
PERMUTE = "collective-permute"

AxisSizes = tuple[tuple[str, int], ...]  # in the mesh's order

_HOP_SECONDS = 1e-6  # "How to Scale Your Model", on sharded matrices
_WITHIN_A_CHIP = 3  # the side that `torus_of` adds for the two halves of a tpu7x


class Seconds(NamedTuple):
  """The two networks are separate, so a caller may overlap their times or add them."""

  within_slices: float
  across_slices: float


class GroupLinks(NamedTuple):
  """What a group of devices has within a slice."""

  gather_speed: float  # bytes a second, over all the sides that it spans
  exchange_speed: float  # of an all-to-all, which its narrowest cut limits
  hops: float


class _Piece(NamedTuple):
  """The part of one side of the torus that a mesh axis has."""

  axis: str
  side: int
  length: int
  stride: int


def _sides_to_take(size: int, sides: Sequence[int], left: Sequence[int]) -> Sequence[int]:
  """Whole sides that make up this size, if there are any; else all, those that it divides and the shortest first."""
  untouched = [side for side in range(len(sides)) if left[side] == sides[side]]
  for count in (3, 2, 1):
    for chosen in itertools.combinations(untouched, count):
      if math.prod(sides[side] for side in chosen) == size:
        return chosen
  return sorted(range(len(sides)), key=lambda side: (left[side] % size != 0, left[side]))


@functools.cache
def _pieces(sides: tuple[int, ...], sizes: AxisSizes) -> list[_Piece]:
  """Shares out the torus among the mesh axes. As in JAX's `create_device_mesh`, later axes choose first."""
  left = list(sides)
  pieces = []
  for axis, size in reversed(sizes):
    for side in _sides_to_take(size, sides, left):
      length = math.gcd(size, left[side])
      if length > 1:
        pieces.append(_Piece(axis=axis, side=side, length=length, stride=sides[side] // left[side]))
        size //= length
        left[side] //= length
  return pieces


@functools.cache
def group_links(chip: Chip, sizes: AxisSizes, axes: Axes) -> GroupLinks:
  """The links among devices that differ along `axes`. `sizes` are within a slice; some of `axes` are above 1."""
  torus = torus_of(chip, math.prod(size for _, size in sizes))
  if not torus:  # a switch
    return GroupLinks(chip.link_bytes_per_second, chip.link_bytes_per_second, 1)

  sides, wraps = torus
  speeds: list[float] = []
  lengths: list[int] = []
  sharing = 1
  for side in range(len(sides)):
    own = [piece for piece in _pieces(sides, sizes) if piece.side == side and piece.axis in axes]
    if not own:
      continue
    if side == _WITHIN_A_CHIP:
      if not speeds:
        return GroupLinks(TPU7X_HALVES_BYTES_PER_SECOND, TPU7X_HALVES_BYTES_PER_SECOND, 1)
      sharing = 2  # what both halves gather crosses the links between chips only once
      continue

    # Groups that are interleaved share their links. One that goes all the way round can use both directions.
    interleaved = min(piece.stride for piece in own)
    goes_round = wraps[side] and max(piece.length * piece.stride for piece in own) == sides[side]
    speeds.append(chip.link_bytes_per_second * (2 if goes_round else 1) / interleaved)
    lengths.append(math.prod(piece.length for piece in own))

  narrowest_cut = min(4 * speed / length for speed, length in zip(speeds, lengths))
  return GroupLinks(sharing * sum(speeds), narrowest_cut, sum(lengths) / 2)


def _share_that_crosses(kind: str, in_slice: int, slices: int) -> float:
  """The share of a device's bytes that take the network between slices."""
  if kind == PERMUTE:
    return 1 if slices > 1 else 0
  if kind == ALL_TO_ALL:
    return 1 - 1 / slices
  return (1 - 1 / slices) / in_slice  # the devices of a slice share the slow hop of a gather or a sum


def collective_seconds(
  chip: Chip,
  ici: Mapping[str, int],
  dcn: Mapping[str, int],
  axes: Axes,
  kind: str,
  whole_bytes: float,
  launches: float = 1,
) -> Seconds:
  """The time of `launches` collectives of one kind over `axes`, each of which pays the network's latency.

  `ici` has the size of every mesh axis within a slice, in the mesh's order, and `dcn` the sizes across slices.
  `whole_bytes` are one device's over all launches: a gather's result, or the operand of any other kind.
  """
  in_slice = math.prod(ici[axis] for axis in axes)
  slices = math.prod(dcn.get(axis, 1) for axis in axes)
  sent = whole_bytes * (2 if kind == ALL_REDUCE else 1)  # a reduce-scatter and an all-gather

  across = sent * _share_that_crosses(kind, in_slice, slices) / chip.dcn_bytes_per_second
  if in_slice == 1:
    return Seconds(0, across)
  if kind == PERMUTE:
    return Seconds(sent / chip.link_bytes_per_second + launches * _HOP_SECONDS, across)

  links = group_links(chip, tuple(ici.items()), axes)
  speed = links.exchange_speed if kind == ALL_TO_ALL else links.gather_speed / (1 - 1 / in_slice)
  return Seconds(sent / speed + launches * links.hops * _HOP_SECONDS, across)
