"""How long a run's traffic takes. `sharding.links` has the prices at the links' peaks."""

import dataclasses
import functools
import math

from MaxText.analysis.cost.traffic import Flow
from MaxText.sharding.links import ALL_REDUCE, ALL_TO_ALL, PERMUTE, Seconds, collective_seconds
from MaxText.system.hardware.chips import STAND_INS, Chip
from MaxText.training.setup.run_spec import RunSpec

_SPEEDS = ("peak_flops", "memory_bytes_per_second", "link_bytes_per_second", "dcn_bytes_per_second")
_LINK_EFFICIENCY = 0.8  # of the peak of a link within a slice, after headers and flow control
_NETWORK_EFFICIENCY = 0.9  # the same for the network across slices
_SLICE_HOP_SECONDS = 1e-5  # from one slice or node to the next, through their network cards


@functools.cache
def _simulated(devices: int) -> Chip:
  """Devices that are simulated on a CPU share its cores and its memory."""
  chip = STAND_INS["cpu"]
  return dataclasses.replace(chip, **{name: getattr(chip, name) / devices for name in _SPEEDS})


def chip_for(spec: RunSpec) -> Chip:
  """The target's chip, or a stand-in where its speeds are not known."""
  target = spec.target
  if target.chip:
    return target.chip
  return _simulated(target.devices) if target.platform == "cpu" else STAND_INS[target.platform]


def _hops_across(kind: str, slices: int) -> int:
  """A gather or a scatter goes round a ring of the slices, and an all-reduce up and down a tree."""
  if kind in (ALL_TO_ALL, PERMUTE):
    return min(slices - 1, 1)
  return 2 * math.ceil(math.log2(slices)) if kind == ALL_REDUCE else slices - 1


def seconds(spec: RunSpec, flow: Flow) -> Seconds:
  chip = chip_for(spec)
  time = collective_seconds(chip, spec.ici, spec.dcn, flow.axes, flow.kind, flow.whole_bytes, flow.launches)
  hops = _hops_across(flow.kind, math.prod(spec.dcn[axis] for axis in flow.axes))
  across = time.across_slices / _NETWORK_EFFICIENCY + flow.launches * hops * _SLICE_HOP_SECONDS
  return Seconds(time.within_slices / _LINK_EFFICIENCY, across)
