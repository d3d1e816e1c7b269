"""The factors by which estimates are scaled to agree with runs. docs/calibration.md gives the method."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from MaxText.analysis.calibration.record import Record
from MaxText.analysis.cost.memory import Footprint
from MaxText.analysis.cost.timing import Timing

# The network's factor over the compute's: from 1/16 to 16, the nearest to 1 first.
_RATIOS = [2 ** (step / 32) for step in sorted(range(-128, 129), key=abs)]
# A ratio of 2 counts as much against a fit as one run that it misses by a tenth.
_PULL_TOGETHER = (math.log(1.1) / math.log(2)) ** 2

# Shares of a device's memory that a run's step, without the state, must be predicted to take.
_TO_RAISE_MEMORY = 0.05  # below it, the runtime's own buffers may be most of what is measured
_TO_LOWER_MEMORY = 0.25
LEAST_MEMORY_FACTOR = 0.9
MOST_MEMORY_FACTOR = 2.0


@dataclass(frozen=True)
class Factors:
  """The defaults change nothing."""

  compute: float = 1
  network: float = 1
  memory: float = 1  # for the part of the peak above the weights and the optimizer state

  def footprint(self, memory: Footprint) -> Footprint:
    """Only the peak moves, so its `parts` need not add up to it."""
    if self.memory == 1:
      return memory
    return memory._replace(peak=memory.state + self.memory * (memory.peak - memory.state))

  def timing(self, time: Timing) -> Timing:
    """The `parts` keep their shares of the step."""
    if self.compute == self.network == 1:
      return time
    waiting = self.network * time.network_seconds
    seconds = self.compute * (time.seconds - time.network_seconds) + waiting
    parts = {name: part * seconds / time.seconds for name, part in time.parts.items()}
    return time._replace(seconds=seconds, network_seconds=waiting, parts=parts)


def _time_factors(records: Sequence[Record]) -> tuple[float, float]:
  """For compute and for the network, by least squares on logarithms, so that short and long steps count alike."""

  def errors(ratio: float) -> list[float]:
    return [
      math.log(record.measured.seconds / (record.predicted.seconds + (ratio - 1) * record.predicted.network_seconds))
      for record in records
    ]

  def misfit(ratio: float) -> float:
    each = errors(ratio)
    mean = statistics.fmean(each)
    return sum((error - mean) ** 2 for error in each) + _PULL_TOGETHER * math.log(ratio) ** 2

  ratio = min(_RATIOS, key=misfit)
  compute = math.exp(statistics.fmean(errors(ratio)))
  return compute, compute * ratio


def memory_factor_of(record: Record) -> float | None:
  """None if the run is too small to tell."""
  state = record.predicted.state_bytes
  predicted = record.predicted.peak_bytes - state
  share = predicted / record.hardware.memory_bytes
  if share < _TO_RAISE_MEMORY:
    return None

  # A runtime need not count a program's temporaries as in use, and the step cannot do with less than it was given.
  measured = max(record.measured.peak_bytes, record.measured.compiled_peak_bytes) - state
  least = LEAST_MEMORY_FACTOR if share >= _TO_LOWER_MEMORY else 1
  return min(max(measured / predicted, least), MOST_MEMORY_FACTOR)


def fit(records: Sequence[Record]) -> Factors:
  """Of the runs' memory factors it takes the largest, since an estimate that is too low costs more than a high one."""
  compute, network = _time_factors(records)
  memory = max(filter(None, map(memory_factor_of, records)), default=1)
  return Factors(compute, network, memory)
