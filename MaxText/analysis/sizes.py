"""The sizes of one chip's topologies that are worth a search."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from MaxText.analysis.search_space import Overrides, divisors, odd_factor
from MaxText.analysis.survey import Question, Survey, sliced
from MaxText.system.hardware.topologies import slice_of
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import RunSpec

MOST_DEVICES = 2**14  # unless a larger topology is named
# Each is at most a quarter above the last. A larger odd factor would leave FSDP too small a share of the devices.
_ROUND_COUNTS = sorted({odd * 2**power for odd in (1, 3, 5, 7) for power in range(19)})


class Size(NamedTuple):
  devices: int
  slices: int
  name: str


def comes_in_sizes(target: DeviceSet) -> bool:
  return target.chip is not None and target.platform != "cpu"


def _device_counts(spec: RunSpec, most: int) -> list[int]:
  """With a fixed global batch, an odd factor of the devices has to split the rows, as a pipeline does, or the heads."""
  counts = set(_ROUND_COUNTS)
  if spec.target.platform == "gpu":  # whole racks, where one is named
    counts |= {count * spec.target.devices_per_slice for count in _ROUND_COUNTS}
  if rows := spec.config.planning.plan_global_batch:
    heads = [block.count for stack in spec.stacks for block in stack.heads]
    splittable = math.prod([rows, *set(heads)])
    counts = {count for count in counts if splittable % odd_factor(count) == 0} | set(divisors(rows))
  return sorted(count for count in counts if count <= most)


def _existing(survey: Survey, spec: RunSpec, most: int) -> Iterator[Size]:
  """Single slices and GPU clusters, and then several of the largest slice whose size is a power of two."""
  chip = spec.target.chip
  assert chip
  counts = _device_counts(spec, most)
  whole = [Size(devices, 1, slice_of(chip, devices)) for devices in counts if survey.target(slice_of(chip, devices))]
  yield from whole

  unit = max((size for size in whole if odd_factor(size.devices) == 1), default=None)
  if unit and spec.target.platform == "tpu":
    for devices in counts:
      slices, rest = divmod(devices, unit.devices)
      if devices > whole[-1].devices and not rest:
        yield Size(devices, slices, sliced(unit.name, slices))


def sizes_to_try(survey: Survey, spec: RunSpec, named: Sequence[tuple[str, DeviceSet]]) -> list[Size]:
  """The `named` topologies and others of their chip, the smallest first, but for those too small for the weights."""
  own = {name: Size(target.devices, target.num_slices, name) for name, target in named}
  most = max(MOST_DEVICES, *(size.devices for size in own.values()))
  sizes = sorted((own | {size.name: size for size in _existing(survey, spec, most)}).values())

  least_devices = sum(weight.bytes for weight in spec.weights) / spec.target.memory_bytes
  return [size for size in sizes if size.devices >= least_devices] or sizes[-1:]


def doublings(sizes: Sequence[Size], rows: int) -> list[Size]:
  """One size from each power of two to the next: the one that best shares out a fixed batch, or else the roundest."""

  def awkwardness(size: Size) -> tuple[int, int, int]:
    model_ways = size.devices // math.gcd(size.devices, rows)  # what the rows cannot take; 1 if `rows` is 0
    return odd_factor(model_ways), model_ways, odd_factor(size.devices)

  octaves = itertools.groupby(sizes, lambda size: (size.devices - 1).bit_length())
  return [min(octave, key=awkwardness) for _, octave in octaves]


def smallest_that_fits_the_batch(survey: Survey, question: Question) -> Overrides:
  """The keys of the first larger doubling that has a plan for plan_global_batch, and that plan. Empty if none has."""
  target = question.search.target
  if not comes_in_sizes(target):
    return {}
  sizes = sizes_to_try(survey, question.search.base, [(question.name, target)])
  for size in doublings(sizes, question.config.planning.plan_global_batch):
    if size.devices > target.devices and survey.row(size.name).plan:
      larger = survey.answered[size.name]
      return larger.settings | larger.best.overrides
  return {}
