"""Proves that the trainer is right and fast on one GPU of this host, within eight minutes and without a network.

  kernels   compares each kernel's values and gradients with a plain reference, on packed rows and lopsided experts
  train     trains a dense and an MoE model on real text, saves them, resumes and decodes
  speed     times and profiles three workloads; the two dense ones beside PyTorch, where that is installed
  memory    runs those three, and compares each peak with a compile on the CPU and with the planner's estimate

  python -m end_to_end.gpu_check
      All of it. Run this first on a new cluster, from the repository's root.
  CUDA_VISIBLE_DEVICES=3 python -m end_to_end.gpu_check speed --workload moe scan_layers=false
      One workload on another GPU, with one of the trainer's keys changed.

The exit status is 0 if all passed, 1 if something failed, 2 if the check cannot start, and 75 if nothing failed but
something was left out for lack of time. A low speed is reported, and is no failure. See docs/gpu_check.md.
"""

import argparse
import os
import signal
import sys
import tempfile
from pathlib import Path

from end_to_end.gpu_parts import speed, summary, workloads
from end_to_end.gpu_parts.jobs import USUAL_BUDGET_SECONDS, Runner
from end_to_end.gpu_parts.results import FAILED, LEFT_OUT, Results
from end_to_end.gpu_parts.schedule import PARTS, Request, run_parts
from MaxText.system.errors import Interrupted, RunError, UsageError
from MaxText.system.hardware import host
from MaxText.system.log import log, print_error
from MaxText.system.phrases import suggest


def _parse(arguments: list[str]) -> argparse.Namespace:
  parser = argparse.ArgumentParser(
    "python -m end_to_end.gpu_check", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  add = parser.add_argument
  add("words", nargs="*", metavar="PART|key=value", help="the parts to run, or else all; keys for the timed workloads")
  add("--output", default="maxtext_output/gpu_check.json", help="the results and logs (default: %(default)s)")
  add("--minutes", type=float, default=USUAL_BUDGET_SECONDS / 60, help="the budget; each job's limit grows with it")
  add("--workload", action="append", choices=list(workloads.TIMED), help="time only this one; may be repeated")
  add("--no-pytorch", action="store_true", help="do not time PyTorch")
  add("--tiny", action="store_true", help="run tiny forms on the CPU, which tests the check itself")
  options = parser.parse_intermixed_args(arguments)

  for word in options.words:
    if "=" not in word and word not in PARTS:
      raise UsageError(f"There is no part {word!r}.{suggest(word, PARTS)} The parts are {', '.join(PARTS)}.")
  if not 0.5 <= options.minutes <= 1440:
    raise UsageError(f"--minutes is {options.minutes:g}. Give a number from 0.5 to 1440.")
  return options


def _request(options: argparse.Namespace) -> Request:
  parts = [word for word in options.words if "=" not in word] or PARTS
  overrides = [word for word in options.words if "=" in word]
  timed = [name for name in workloads.TIMED if name in (options.workload or workloads.TIMED)]
  if not {"speed", "memory"} & set(parts):
    if overrides or options.workload:
      raise UsageError(
        "Keys and --workload apply only to the parts speed and memory. Name one of those, or remove them."
      )
    timed = []

  fixed = {word.partition("=")[0] for word in speed.fixed_keys(Path(), options.tiny)}
  for word in overrides:
    if word.partition("=")[0] in fixed:
      raise UsageError(f"{word} changes a key that the check sets itself. Remove it.")
  return Request(parts, timed, overrides, options.tiny, with_pytorch=not options.no_pytorch)


def _choose_gpu() -> str:
  """The first one that this process may use, as CUDA_VISIBLE_DEVICES names it."""
  if not host.has_gpu():
    raise UsageError(
      "This host has no NVIDIA GPU, or CUDA_VISIBLE_DEVICES hides it.\n"
      "Run the check on a host that has one. --tiny runs a tiny form of it on the CPU."
    )
  gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
  log(f"Using GPU {gpu} alone. Where there are several, CUDA_VISIBLE_DEVICES=N picks another.")
  return gpu


def check(arguments: list[str]) -> int:
  """Gives the exit status."""
  options = _parse(arguments)
  request = _request(options)
  gpu = None if options.tiny else _choose_gpu()
  results = Results(host.expand(options.output), arguments)
  log(f"This takes at most {options.minutes:g} minutes. Each result goes to {results.path} as it comes.")

  with tempfile.TemporaryDirectory(prefix="gpu_check_", ignore_cleanup_errors=True) as scratch:
    runner = Runner(results, Path(scratch), 60 * options.minutes, gpu)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
      if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
        signal.signal(number, lambda *_: runner.stop())
    run_parts(runner, request)

  log(summary.describe(results, options.tiny))
  statuses = {result["status"] for result in results.jobs.values()}
  if FAILED in statuses:
    return RunError.status
  return Interrupted.status if LEFT_OUT in statuses else 0


if __name__ == "__main__":
  try:
    sys.exit(check(sys.argv[1:]))
  except UsageError as refusal:
    print_error(refusal)
    sys.exit(refusal.status)
