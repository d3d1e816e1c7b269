"""How far an estimate may be from the truth. `python -m end_to_end.benchmark_planner` measures these errors."""

from typing import NamedTuple


class Spread(NamedTuple):
  """The true value over its estimate: the least and the most."""

  least: float
  most: float

  def around(self, estimate: float) -> tuple[float, float]:
    return self.least * estimate, self.most * estimate


# Each holds at least nine in ten of the measured cases, each left out of the fit. A CPU's are round numbers.
STEP_TIME = {"tpu": Spread(0.85, 1.25), "gpu": Spread(0.65, 1.65), "cpu": Spread(0.25, 4)}
PEAK = {"tpu": Spread(0.9, 1.1), "gpu": Spread(0.85, 1.1), "cpu": Spread(0.5, 2)}
_PEAK_OF_USERS_CODE = 1.25  # the most, where the built-in models' is less


def peak_spread(platform: str, has_users_code: bool) -> Spread:
  spread = PEAK[platform]
  return spread._replace(most=max(spread.most, _PEAK_OF_USERS_CODE)) if has_users_code else spread
