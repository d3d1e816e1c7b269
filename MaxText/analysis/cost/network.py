"""How long a run's traffic takes. `sharding.links` has the prices."""

from MaxText.analysis.cost.traffic import Flow
from MaxText.sharding.links import Seconds, collective_seconds
from MaxText.system.hardware.chips import STAND_INS, Chip
from MaxText.training.setup.run_spec import RunSpec


def chip_for(spec: RunSpec) -> Chip:
  """The target's chip, or a stand-in where its speeds are not known."""
  return spec.target.chip or STAND_INS[spec.target.platform]


def seconds(spec: RunSpec, flow: Flow) -> Seconds:
  return collective_seconds(chip_for(spec), spec.ici, spec.dcn, flow.axes, flow.kind, flow.whole_bytes, flow.launches)
