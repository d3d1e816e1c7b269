"""Whether a step fits, judged by the planner's estimate where no compiler can say."""

from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.config import Config
from MaxText.sharding.report_schema import Estimate, Verdict
from MaxText.system.phrases import human_bytes
from MaxText.training.setup.run_spec import RunSpec

# Shares of a device's memory. Between them, the estimate's error could decide.
FITS_BELOW = 0.7
FAILS_ABOVE = 1.25

# docs/planning.md has the cases behind these figures.
_KNOWN_ERROR = {
  "tpu": "Against the TPU compiler, on 21 plans, such estimates were off by 4% at the median and 19% at worst.",
  "gpu": "Against XLA's GPU compiler, such estimates have been from 37% too low to 22% too high.",
}


def blind_spot(config: Config) -> str:
  """Says what the estimates leave out of a model with code of the user's. Empty for a built-in model."""
  model = config.model
  if not model.is_custom:
    return ""
  if model.model_class:
    unseen = "model: it counts the weights, their matmuls and the loss, and none of the model's activations"
  else:
    part = "model_transform" if model.family else "block"
    unseen = f"{part}: it counts the weights, their matmuls and the built-in layers' activations, and none of your own"
  return f"The estimate cannot see into your {unseen}. Memory, traffic and time may be higher; only compiling tells."


def _verdict(share_of_device: float, may_promise: bool) -> Verdict:
  if share_of_device > FAILS_ABOVE:
    return "does not fit"
  return "fits" if share_of_device < FITS_BELOW and may_promise else "too close to call"


def estimate(spec: RunSpec) -> Estimate:
  """The estimated peak by part, with a verdict and what limits its worth."""
  target = spec.target
  assert target.chip
  needs = footprint(spec, DeviceWorkload(spec))
  fits_host = needs.on_host <= target.chip.host_memory_bytes
  counts_activations = bool(spec.stacks)

  caveat = (
    f"This is an estimate: nothing was compiled. {_KNOWN_ERROR[target.platform]} So a step is said to fit only below "
    f"{FITS_BELOW:.0%} of the capacity, and not to fit only above {FAILS_ABOVE:.0%}."
  )
  if not fits_host:
    caveat += (
      f" Each device also offloads {human_bytes(needs.on_host)}, and its share of a usual host is only "
      f"{human_bytes(target.chip.host_memory_bytes)}."
    )
  if unseen := blind_spot(spec.config):
    caveat += f" {unseen}"
  if not counts_activations:
    caveat += " Without its activations, no step is said to fit."

  return Estimate(
    peak_bytes=round(needs.peak),
    parts={name: round(size) for name, size in needs.parts.items() if size},
    host_bytes=round(needs.on_host),
    verdict=_verdict(needs.peak / target.memory_bytes, may_promise=fits_host and counts_activations),
    caveat=caveat,
  )
