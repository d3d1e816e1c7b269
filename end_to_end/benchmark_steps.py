"""Compiles whole training steps for 8 H100s, by the auto-sharder and by hand plans. Needs the GPU compiler, not a GPU.

Usage: python -m end_to_end.benchmark_steps [--steps a,b] [--meshes m] [--hand-only] [--cache FILE] [--dump DIR]
"""

import argparse
import functools
import json
import sys
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from end_to_end.training_steps import STEPS, Workload
from end_to_end.training_steps.hand_plans import MESHES
from MaxText import auto_shard
from MaxText.sharding.hlo.collectives import Collective, find_collectives
from MaxText.system.errors import first_line
from MaxText.system.hardware.chips import GIB
from MaxText.system.hardware.gpu_options import WITHOUT_A_GPU
from MaxText.system.hardware.topologies import find_topology
from MaxText.training.setup.devices import use_platform
from MaxText.training.setup.topology import described_target

OPTIONS: dict[str, Any] = {
  **WITHOUT_A_GPU,
  "xla_gpu_enable_triton_gemm": False,
  "xla_disable_hlo_passes": "rematerialization",  # it would hide a plan's memory behind repeated work
}
MOST_PRODUCT = 1.05
MOST_RATIO = 1.25


class Figures(NamedTuple):
  traffic: float  # bytes that one device sends in a step
  result_bytes: int
  peak: int
  seconds: float  # to trace, lower and compile


def sent_bytes(collective: Collective) -> float:
  """What one device sends in a step, with ring algorithms."""
  size = collective.group_size
  if not size and collective.kind != "collective-permute":
    raise ValueError(f"The groups of an {collective.kind} cannot be read, so its traffic is unknown.")
  others = (size - 1) / max(size, 1)
  shares = {"all-gather": others, "all-to-all": others, "all-reduce": 2 * others, "reduce-scatter": size - 1}
  return shares.get(collective.kind, 1) * collective.bytes * collective.count


def measure(label: str, jit: Callable[[], Any], workload: Workload, mesh: Mesh, dump: Path | None) -> Figures | None:
  """Compiles a step. Prints why and returns None if that fails."""
  began = time.perf_counter()
  try:
    compiled = jit().lower(*jax.eval_shape(workload.make_arguments)).compile(OPTIONS)
    text = compiled.as_text()
    if dump:
      (dump / f"{label}.txt").write_text(text)
    collectives = find_collectives(text, mesh)
    traffic = sum(map(sent_bytes, collectives))
  except Exception as error:
    print(f"{label} failed: {type(error).__name__}: {first_line(error)}", flush=True)
    return None

  memory = compiled.memory_analysis()
  held = memory.argument_size_in_bytes + memory.temp_size_in_bytes + memory.output_size_in_bytes
  result_bytes = sum(collective.bytes * collective.count for collective in collectives)
  found = Figures(traffic, result_bytes, held - memory.alias_size_in_bytes, time.perf_counter() - began)
  summary = f"sends {found.traffic / GIB:.3f} GiB, peak {found.peak / GIB:.2f} GiB, {found.seconds:.0f} s"
  print(f"{label}: {summary}", file=sys.stderr, flush=True)
  return found


class Cache:
  """The hand plans' figures. The file is read anew each time, as several runs may share it."""

  def __init__(self, path: Path | None) -> None:
    self._path = path

  def _read(self) -> dict[str, Any]:
    return json.loads(self._path.read_text()) if self._path and self._path.exists() else {}

  def get(self, label: str) -> Figures | None:
    entry = self._read().get(label)
    return Figures(**entry) if entry else None

  def put(self, label: str, figures: Figures) -> None:
    if self._path:
      partial = self._path.with_name(f"{self._path.name}.{label}")
      partial.write_text(json.dumps({**self._read(), label: figures._asdict()}, indent=1))
      partial.replace(self._path)


def _auto_jit(workload: Workload, mesh: Mesh) -> Any:
  return auto_shard.jit(workload.step, mesh=mesh, donate_argnums=0)


def compare(step: str, mesh_name: str, devices: Sequence[Any], flags: argparse.Namespace) -> tuple[list[str], bool]:
  """The cells of a row, and whether it passes. It fails if any hand plan does, as that one might have been the best."""
  workload = STEPS[step](False)
  mesh = workload.mesh(mesh_name, devices)
  cache = Cache(flags.cache)

  by_hand = {}
  for plan in workload.plans[mesh_name]:
    label = f"{step}.{mesh_name}.{plan.name}"
    jit = functools.partial(workload.jit_by_hand, plan, mesh)
    if cached := cache.get(label):
      by_hand[plan.name] = cached
    elif found := measure(label, jit, workload, mesh, flags.dump):
      by_hand[plan.name] = found
      cache.put(label, found)
  if not by_hand:
    return [], False

  complete = len(by_hand) == len(workload.plans[mesh_name])
  name, best = min(by_hand.items(), key=lambda item: item[1].traffic * item[1].peak)
  cells = [name, *(f"{size / GIB:.2f}" for size in (best.traffic, best.result_bytes, best.peak))]
  if flags.hand_only:
    return cells, complete

  ours = measure(f"{step}.{mesh_name}.auto", lambda: _auto_jit(workload, mesh), workload, mesh, flags.dump)
  if not ours:
    return cells, False
  traffic = ours.traffic / best.traffic
  peak = ours.peak / best.peak
  cells += [f"{ratio:.3f}" for ratio in (traffic, peak, traffic * peak, ours.result_bytes / best.result_bytes)]
  return cells, complete and traffic * peak <= MOST_PRODUCT and max(traffic, peak) <= MOST_RATIO


def _some_of(known: Collection[str]) -> Callable[[str], list[str]]:
  def parse(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in known]:
      raise argparse.ArgumentTypeError(f"none is named {', '.join(unknown)}. There are {', '.join(known)}.")
    return names

  return parse


def _parse(arguments: list[str]) -> argparse.Namespace:
  parser = argparse.ArgumentParser(prog="python -m end_to_end.benchmark_steps", description=__doc__.splitlines()[0])
  parser.add_argument("--steps", type=_some_of(STEPS), default=list(STEPS), help="names, with commas between")
  parser.add_argument("--meshes", type=_some_of(MESHES), default=list(MESHES), help="names, with commas between")
  parser.add_argument("--hand-only", action="store_true", help="skip the auto-sharder")
  parser.add_argument(
    "--cache", type=Path, help="keeps the hand plans' figures; delete it when a model or plan changes"
  )
  parser.add_argument("--dump", type=Path, help="a folder for the compiled texts")
  return parser.parse_args(arguments)


def main(arguments: list[str]) -> int:
  flags = _parse(arguments)
  if flags.dump:
    flags.dump.mkdir(parents=True, exist_ok=True)
  use_platform("cpu")
  (devices,) = described_target(find_topology("h100-8")).slices()

  columns = ["Best hand plan", "Traffic, GiB", "Results, GiB", "Peak, GiB"]
  if not flags.hand_only:
    columns += ["Traffic ratio", "Peak ratio", "Product", "Results ratio"]
  print(f"| Step | Mesh | {' | '.join(columns)} | Passes |", flush=True)

  verdicts = []
  for step in flags.steps:
    for mesh_name in flags.meshes:
      cells, passes = compare(step, mesh_name, devices, flags)
      cells += [""] * (len(columns) - len(cells))
      print(f"| {step} | {mesh_name} | {' | '.join(cells)} | {'yes' if passes else 'NO'} |", flush=True)
      verdicts.append(passes)
    jax.clear_caches()

  print(f"{sum(verdicts)} of {len(verdicts)} {'compile' if flags.hand_only else 'pass'}.")
  return 0 if all(verdicts) else 1


if __name__ == "__main__":
  sys.exit(main(sys.argv[1:]))
