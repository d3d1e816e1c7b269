"""How far an estimate may be from the truth. `python -m end_to_end.benchmark_planner` measures these errors."""

from typing import NamedTuple

from MaxText.analysis.cost.timing import Timing


class Spread(NamedTuple):
  """The true value over its estimate: the least and the most."""

  least: float
  most: float

  def around(self, estimate: float) -> tuple[float, float]:
    return self.least * estimate, self.most * estimate


STEP_TIME = {"tpu": Spread(0.85, 1.2), "gpu": Spread(0.75, 1.3), "cpu": Spread(0.5, 2)}
PEAK = {"tpu": Spread(0.9, 1.1), "gpu": Spread(0.85, 1.1), "cpu": Spread(0.5, 2)}


def step_seconds_range(platform: str, time: Timing) -> tuple[float, float]:
  least, most = STEP_TIME[platform].around(time.seconds)
  return least, most * time.with_plain_exchange
