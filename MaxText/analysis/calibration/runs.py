"""`plan_calibration`: reads the runs that it names, and says what the planner learns from them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from MaxText.analysis.calibration import factors, prediction, record
from MaxText.analysis.calibration.factors import Factors
from MaxText.analysis.calibration.record import Hardware, Record
from MaxText.config import Config
from MaxText.system.errors import Interrupted, UsageError, first_line
from MaxText.system.log import log, warn
from MaxText.system.phrases import human_bytes
from MaxText.training.setup.devices import DeviceSet

_MOST_DISAGREEMENT = 2  # between two runs' times over their predictions, beyond which the user is told


class OtherChip(UsageError):
  """A run was on another kind of chip than the one that is planned for."""


@dataclass(frozen=True)
class Calibration:
  """The default is that of no run, and changes nothing."""

  factors: Factors = field(default_factory=Factors)
  runs: dict[str, Record] = field(default_factory=dict)  # by their folders
  cautions: tuple[str, ...] = ()

  def log(self) -> None:
    if self.runs:
      log("\n".join(self._lines()))
    for caution in self.cautions:
      warn(caution)

  def _lines(self) -> Iterator[str]:
    found = self.factors
    time = f"step times x {found.compute:.3g}"
    if found.network != found.compute:
      time = f"compute x {found.compute:.3g}, waiting for the network x {found.network:.3g}"
    memory = f"the peak above weights and optimizer state x {found.memory:.3g}"
    if not any(map(factors.memory_factor_of, self.runs.values())):
      memory = "peaks as they were, since a step that small says little about memory"
    yield f"Calibrated to {len(self.runs)} run{'s' if len(self.runs) > 1 else ''}: {time}; {memory}."

    for folder, run in self.runs.items():
      yield (
        f"  {folder}: {run.model} on {run.hardware.devices:,} x {_kind(run.hardware)} took "
        f"{run.measured.seconds:.3g} s and {human_bytes(run.measured.peak_bytes)}, where "
        f"{run.predicted.seconds:.3g} s and {human_bytes(run.predicted.peak_bytes)} were predicted."
      )


def _kind(hardware: Hardware) -> str:
  return "CPU" if hardware.platform == "cpu" else hardware.chip or hardware.device_kind


def _kind_of_target(target: DeviceSet) -> str:
  if target.platform == "cpu":
    return "CPU"
  return target.chip.name if target.chip else target.slices()[0][0].device_kind  # a chip without figures is here


def _is_same_chip(hardware: Hardware, target: DeviceSet) -> bool:
  """A chip that had no name when it ran may have one by now."""
  is_named_since = target.chip and not hardware.chip and re.fullmatch(target.chip.device_kind, hardware.device_kind)
  return hardware.platform == target.platform and (_kind(hardware) == _kind_of_target(target) or bool(is_named_since))


def calibration_for(config: Config, target: DeviceSet) -> Calibration:
  """Raises a UsageError for a run that cannot serve; an `OtherChip` if it could on another target."""
  if not (config.is_planned and config.planning.plan_calibration):
    return Calibration()

  cited = config.cite("plan_calibration")
  runs = {folder: record.read(folder, cited) for folder in config.planning.plan_calibration}
  cautions = []
  for folder, run in runs.items():
    if not _is_same_chip(run.hardware, target):
      raise OtherChip(
        f"{cited}: {folder} ran on {_kind(run.hardware)}, which says nothing about {_kind_of_target(target)}. "
        "Name a run on that chip, set compile_topology to the run's kind of chip, or remove the key."
      )
    if prediction.is_current(run, target):
      continue

    try:
      runs[folder] = run.model_copy(update={"predicted": prediction.predict_again(run, target)})
    except Interrupted:
      raise
    except Exception as error:  # another release's keys may fail anywhere in the model
      cautions.append(
        f"the prediction in {folder} is by another cost model or other figures for the chip, and cannot be made anew: "
        f"{first_line(error).rstrip('.')}. The factors may be off. To renew it, train that run for "
        f"{record.WARM_UP_STEPS + record.LEAST_STEPS} more steps."
      )

  ratios = {folder: run.measured.seconds / run.predicted.seconds for folder, run in runs.items()}
  fastest = min(ratios, key=ratios.__getitem__)
  slowest = max(ratios, key=ratios.__getitem__)
  if ratios[slowest] > _MOST_DISAGREEMENT * ratios[fastest]:
    cautions.append(
      f"the runs disagree: {fastest} took {ratios[fastest]:.2g} times its prediction, and {slowest} "
      f"{ratios[slowest]:.2g} times. The factors lie between them, so name only runs like the one that you plan."
    )
  return Calibration(factors.fit(list(runs.values())), runs, tuple(cautions))
