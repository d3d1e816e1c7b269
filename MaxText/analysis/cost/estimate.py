"""Whether a step fits, judged by the planner's estimate where no compiler can say."""

from MaxText.analysis.cost import accuracy
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.config import Config
from MaxText.sharding.report_schema import Estimate, Verdict
from MaxText.system.parts import is_part_name
from MaxText.system.phrases import human_bytes
from MaxText.training.setup.run_spec import RunSpec

# Shares of a device's memory. Between them, the estimate's error could decide.
FITS_BELOW = 0.7
FAILS_ABOVE = 1.25


def blind_spot(config: Config) -> str:
  """Says what the estimates assume of a model with code of the user's. Empty for a built-in model."""
  if not config.has_users_code:
    return ""
  model = config.model
  part = "objective" if is_part_name(config.optimizer.objective) else "attention kernel"
  if model.is_custom:
    part = "model" if model.model_class else "model_transform" if model.family else "block"
  return (
    f"The estimate traces your {part}, and takes each array to be split as the batch and the weight that made it are. "
    "It has been less exact there than for the built-in models, so compile the step before you rely on a close fit."
  )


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

  spread = accuracy.peak_spread(target.platform, spec.config.has_users_code)
  caveat = (
    f"This is an estimate: nothing was compiled. Most of the {target.platform.upper()} compiler's peaks have been "
    f"{spread.least:.2f} to {spread.most:.2f} times such estimates. With a margin for other models, a step is said to "
    f"fit only below {FITS_BELOW:.0%} of the capacity, and not to fit only above {FAILS_ABOVE:.0%}."
  )
  if not fits_host:
    caveat += (
      f" Each device also needs {human_bytes(needs.on_host)} of its host, to offload and to save, and its share of a "
      f"usual host is only {human_bytes(target.chip.host_memory_bytes)}."
    )
  if unseen := blind_spot(spec.config):
    caveat += f" {unseen}"

  return Estimate(
    peak_bytes=round(needs.peak),
    parts={name: round(size) for name, size in needs.parts.items() if size},
    host_bytes=round(needs.offloaded + needs.offloaded_state),
    verdict=_verdict(needs.peak / target.memory_bytes, may_promise=fits_host),
    caveat=caveat,
  )
