"""The planner against published runs, compilers and the clock. Prints the figures of docs/planning.md.

Usage: python -m end_to_end.benchmark_planner [PART ...] [--keep FOLDER]

The parts are times, meshes, peaks, own_code, first_plans and speed; by default all. They need no accelerator.
`own_code` and `first_plans` need XLA's GPU compiler, take about eight minutes, and reuse what is in FOLDER.
The status is 1 if any figure is outside its bound.
"""

import argparse
import functools
import gc
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from end_to_end.planner import peaks, problems, published
from end_to_end.planner.published import Constants, Run, search_for
from MaxText.analysis.contrast import differences
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.analysis.offers import proposal
from MaxText.config.loader import preset_names, to_arguments
from MaxText.system.hardware.chips import GIB
from MaxText.training.compile.memory import usable_bytes

PLATFORMS = ("tpu", "gpu")
Verdicts = Iterator[tuple[bool, str]]  # whether a figure is within its bound, and the figure


def _row(*cells: object) -> None:
  print("|", " | ".join(map(str, cells)), "|", flush=True)


def _median(errors: Sequence[float]) -> float:
  return statistics.median(map(abs, errors))


def _summary(errors: Sequence[float]) -> str:
  return f"{_median(errors):.1%} at the median of {len(errors)}, from {min(errors):+.1%} to {max(errors):+.1%}"


@functools.cache
def _left_out(platform: str) -> list[tuple[Run, Constants]]:
  """Each published run, with the constants that the other runs give."""
  runs = [run for run in published.published_runs() if run.platform == platform]
  steps = [published.Step.of(run) for run in runs]
  folds = [(run, steps[:index] + steps[index + 1 :]) for index, run in enumerate(runs) if run.source != "baseline"]
  return [(run, published.fit(others)) for run, others in folds]


def _with_groups_left_out() -> list[float]:
  """The TPU runs' errors, where all runs of one model on one chip leave the fit together."""
  runs = [run for run in published.published_runs() if run.platform == "tpu"]
  groups = [(run.spec.config["model_name"], run.spec.target.chip) for run in runs]
  steps = [published.Step.of(run) for run in runs]
  fitted = {own: published.fit([step for step, group in zip(steps, groups) if group != own]) for own in set(groups)}
  return [math.expm1(step.log_error(fitted[group])) for step, group in zip(steps, groups)]


def _name(run: Run) -> str:
  config = run.spec.config
  return f"{run.trainer}, {config['model_name']}, {config['compile_topology']} {config['quantization']}".strip()


def times(_: Path) -> Verdicts:
  for platform in PLATFORMS:
    _row("Run", "Published, s", "Estimate", "Fits")
    errors = []
    fitting = 0
    for stated, constants in _left_out(platform):
      with published.using(stated, constants) as run:
        # The TPU recipes state all that they do, so they must fit without the help of accumulation.
        plan = run.on_its_mesh(*(["gradient_accumulation_steps=1"] if platform == "tpu" else []))
      errors.append(plan.step_seconds / run.seconds - 1)
      fitting += plan.fits
      _row(_name(run), run.seconds, f"{errors[-1]:+.0%}", "yes" if plan.fits else "no")

    is_near = _median(errors) <= 0.15
    if platform == "tpu":
      is_near = _median(errors) <= 0.1 and max(map(abs, errors)) <= 0.25
      yield fitting == len(errors), f"TPU runs judged to fit: {fitting} of {len(errors)}"
    yield is_near, f"{platform.upper()} step time, each run left out of the fit: {_summary(errors)}"

  errors = _with_groups_left_out()
  is_near = _median(errors) <= 0.1 and max(map(abs, errors)) <= 0.25
  yield is_near, f"TPU step time, each model and chip left out of the fit: {_summary(errors)}"


def meshes(_: Path) -> Verdicts:
  for platform in PLATFORMS:
    _row("Run", "Its mesh", "Rank", "Our first mesh", "Why that is first")
    ranks = []
    for stated, constants in _left_out(platform):
      with published.using(stated, constants) as run:
        ours = run.among_all_meshes()
        theirs = next((plan for plan in ours if plan.mesh == run.mesh), None)
        ranks.append(ours.index(theirs) + 1 if theirs and theirs.fits else None)
        why = "Theirs is not offered" if not theirs else "" if theirs.fits else "Theirs does not fit this trainer"
        theirs = theirs or run.on_its_mesh()
      if not why and theirs.step_seconds > ours[0].step_seconds:
        why = f"{1 - ours[0].step_seconds / theirs.step_seconds:.1%} faster: {differences(ours[0], theirs)}"
      _row(_name(run), proposal(theirs).mesh, ranks[-1] or "", proposal(ours[0]).mesh, why)

    hits = sum(rank is not None and rank <= 3 for rank in ranks)
    yield hits >= 0.8 * len(ranks), f"{platform.upper()} meshes among our first three: {hits} of {len(ranks)}"


def _near_the_compiler(errors: Sequence[float], what: str) -> tuple[bool, str]:
  return _median(errors) <= 0.05 and min(errors) >= -0.1, f"{what}: {_summary(errors)}"


def recorded_peaks(_: Path) -> Verdicts:
  errors = peaks.left_out_errors(peaks.recorded("tpu"))
  yield _median(errors) <= 0.05, f"TPU peaks, each left out of the fit: {_summary(errors)}"

  recorded = peaks.recorded("gpu")
  errors = peaks.left_out_errors(recorded)
  of_llama = [error for peak, error in zip(recorded, errors) if "llama3.1-8b compile_topology=h100-8 " in peak.keys]
  yield _near_the_compiler(of_llama, "GPU peaks of Llama 3.1 8B on h100-8, each left out of the fit")
  yield _near_the_compiler(errors, "GPU peaks of all models, each left out of the fit")
  errors = [peak.error() for peak in peaks.recorded("gpu_newest")]
  yield min(errors) >= -0.1, f"GPU peaks with jax 0.12.1, none more than 10% low: {_summary(errors)}"


def own_code(folder: Path) -> Verdicts:
  _row("Keys", "Peak, GiB", "Of it state", "Estimate")
  errors = []
  for keys in problems.OF_USERS:
    peak = peaks.compiled(keys, folder)
    errors.append(peak.error())
    state = footprint(peak.spec, DeviceWorkload(peak.spec)).state
    _row(keys.partition(":")[2], f"{peak.gib:.2f}", f"{state / GIB:.2f}", f"{errors[-1]:+.0%}")
  yield _near_the_compiler(errors, "GPU peaks of a user's blocks and model")


def first_plans(folder: Path) -> Verdicts:
  _row("Problem", "First plan", "Peak, GiB", "Of JAX's pool", "Estimate")
  errors = []
  fitting = 0
  for keys in problems.FOR_GPUS:
    plan = search_for(keys.split()).run()[0]
    words = " ".join(to_arguments(plan.overrides))
    peak = peaks.compiled(f"{keys} {words}", folder)
    share = peak.gib * GIB / usable_bytes(peak.spec.target)
    errors.append(peak.error())
    fitting += plan.fits and share <= 1
    problem = " ".join(word.partition("=")[2] for word in keys.split())
    _row(problem, words.replace("_parallelism", ""), f"{peak.gib:.1f}", f"{share:.0%}", f"{errors[-1]:+.0%}")

  yield fitting == len(errors) >= 20, f"First plans for GPUs that compile and fit: {fitting} of {len(errors)}"
  yield _near_the_compiler(errors, "Their peaks")


def speed(_: Path) -> Verdicts:
  gc.set_threshold(50_000)  # as the commands do
  seconds = {}
  for model in preset_names():
    for topology in problems.LARGE_TOPOLOGIES:
      began = time.perf_counter()
      search_for(problems.keys_of(model, topology, 2, 8192).split()).run()
      seconds[f"{model} on {topology}"] = time.perf_counter() - began

  slowest = max(seconds, key=seconds.__getitem__)
  median = statistics.median(seconds.values())
  figures = f"{median:.2f} s at the median of {len(seconds)}, and {seconds[slowest]:.2f} s for {slowest}"
  yield seconds[slowest] <= 2, f"A search on 8,192 chips, with its trace: {figures}"


PARTS: dict[str, Callable[[Path], Verdicts]] = {
  "speed": speed,  # first, before any cache of JAX's is warm
  "times": times,
  "meshes": meshes,
  "peaks": recorded_peaks,
  "own_code": own_code,
  "first_plans": first_plans,
}


def main() -> bool:
  parser = argparse.ArgumentParser(usage=__doc__)
  parser.add_argument("parts", nargs="*")
  parser.add_argument("--keep", type=Path)
  arguments = parser.parse_args()
  if unknown := set(arguments.parts) - set(PARTS):
    parser.error(f"no part is named {', '.join(sorted(unknown))}")

  with tempfile.TemporaryDirectory() as scratch:
    folder = arguments.keep or Path(scratch)
    folder.mkdir(exist_ok=True)
    verdicts = [verdict for name in arguments.parts or PARTS for verdict in PARTS[name](folder)]
  print("", *(f"{'ok    ' if holds else 'FAILED'} {figure}" for holds, figure in verdicts), sep="\n")
  return all(holds for holds, _ in verdicts)


if __name__ == "__main__":
  sys.exit(not main())
