"""How long a run's traffic takes. `sharding.links` has the prices at the links' peaks."""

import math

from MaxText.analysis.cost.traffic import Flow
from MaxText.sharding.links import ALL_REDUCE, ALL_TO_ALL, PERMUTE, Seconds, collective_seconds
from MaxText.system.hardware.chips import STAND_INS, Chip
from MaxText.training.setup.run_spec import RunSpec

_LINK_EFFICIENCY = 0.8  # of a link's peak, after headers and flow control
_SLICE_HOP_SECONDS = 1e-5  # from one slice or node to the next, through their network cards


def chip_for(spec: RunSpec) -> Chip:
  """The target's chip, or a stand-in where its speeds are not known."""
  return spec.target.chip or STAND_INS[spec.target.platform]


def _hops_across(kind: str, slices: int) -> int:
  """A gather or a scatter goes round a ring of the slices, and an all-reduce up and down a tree."""
  if kind in (ALL_TO_ALL, PERMUTE):
    return min(slices - 1, 1)
  return 2 * math.ceil(math.log2(slices)) if kind == ALL_REDUCE else slices - 1


def seconds(spec: RunSpec, flow: Flow) -> Seconds:
  sent = flow.whole_bytes / _LINK_EFFICIENCY
  time = collective_seconds(chip_for(spec), spec.ici, spec.dcn, flow.axes, flow.kind, sent, flow.launches)
  hops = _hops_across(flow.kind, math.prod(spec.dcn[axis] for axis in flow.axes))
  return Seconds(time.within_slices, time.across_slices + flow.launches * hops * _SLICE_HOP_SECONDS)
