"""The planner's constants against the evidence in end_to_end/planner: compilers' peaks and published step times."""

import functools
import statistics

import pytest

from end_to_end.planner import peaks, published
from MaxText.analysis.cost import accuracy
from MaxText.analysis.cost.efficiency import EFFICIENCY
from MaxText.analysis.cost.memory import ALIVE

recorded = functools.cache(peaks.recorded)


def is_near(errors, median, least, most):
  return statistics.median(map(abs, errors)) <= median and least <= min(errors) and max(errors) <= most


def doubled(constants, name):
  return constants._replace(**{name: 2 * getattr(constants, name)})


def test_the_tpu_compilers_peaks_pin_every_constant():
  def holds(alive):
    near = is_near([peak.error(alive) for peak in recorded("tpu")], median=0.03, least=-0.08, most=0.08)
    return near and all(-0.4 < peak.error(alive) < 0 for peak in recorded("tpu_sums"))

  assert (len(recorded("tpu")), len(recorded("tpu_sums"))) == (21, 5)
  assert holds(ALIVE["tpu"])
  assert [name for name in peaks.TPU_CONSTANTS if holds(doubled(ALIVE["tpu"], name))] == []


def test_the_gpu_compilers_peaks_pin_every_constant():
  def errors(alive):
    return [peak.error(alive) for peak in recorded("gpu")]

  def misfit(alive):
    return sum((2 * error if error < 0 else error) ** 2 for error in errors(alive))

  alive = ALIVE["gpu"]
  spread = accuracy.PEAK["gpu"]
  assert is_near(errors(alive), median=0.05, least=-0.1, most=0.25)
  assert statistics.mean(spread.least <= 1 / (1 + error) <= spread.most for error in errors(alive)) >= 0.9
  assert [name for name in alive._fields if misfit(doubled(alive, name)) < 1.05 * misfit(alive)] == []


@pytest.mark.parametrize(("platform", "median"), [("tpu", 0.1), ("gpu", 0.15)])
def test_published_step_times_are_met_by_the_constants_that_they_give(platform, median):
  runs = [run for run in published.published_runs() if run.platform == platform]
  plans = [run.on_its_mesh() for run in runs]
  errors = [plan.step_seconds / run.seconds - 1 for run, plan in zip(runs, plans)]
  assert statistics.median(map(abs, errors)) <= median

  within = [plan.step_seconds_range[0] <= run.seconds <= plan.step_seconds_range[1] for run, plan in zip(runs, plans)]
  assert sum(within) >= 0.85 * len(runs)
  assert platform == "gpu" or all(plan.fits and "gradient_accumulation_steps" not in plan.overrides for plan in plans)
  assert published.fit(list(map(published.Step.of, runs))).efficiency == pytest.approx(EFFICIENCY[platform], abs=0.015)
