"""Compiles real models for GPUs on a CPU, and prints the table of docs/performance.md. Needs the GPU compiler.

Usage: python -m end_to_end.benchmark_gpu_compile [NAME ...] [key=value ...]
"""

import sys
import time
from typing import NamedTuple

from end_to_end import gpu_schedule
from end_to_end.gpu_parts.workloads import TIMED
from MaxText.analysis.compiled import collectives_of
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.traffic import estimated_traffic
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.config import load_config
from MaxText.sharding.hlo.module import Module
from MaxText.system.hardware.chips import GIB
from MaxText.system.log import silence
from MaxText.training.compile.compiler import compile_train_step
from MaxText.training.setup.context import make_context
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions

_ONE_SEQUENCE = "per_device_batch_size=1 max_target_length=8192"
_ACROSS_NODES = "dcn_data_parallelism=1 dcn_fsdp_parallelism=-1"
_LLAMA_8B = f"model_name=llama3.1-8b compile_topology=h100-8 {_ONE_SEQUENCE}"
_QWEN_30B = f"model_name=qwen3-30b-a3b compile_topology=h100-32 {_ONE_SEQUENCE} {_ACROSS_NODES}"
CASES = {
  **{name: f"{keys} compile_topology=h200-1" for name, keys in TIMED.items()},
  "8b": _LLAMA_8B,
  "8b-tensor": f"{_LLAMA_8B} ici_tensor_parallelism=4",
  "8b-context": f"{_LLAMA_8B} ici_context_parallelism=4",
  "70b": f"model_name=llama3.1-70b compile_topology=h100-64 {_ONE_SEQUENCE} {_ACROSS_NODES}",
  "30b": _QWEN_30B,
  "30b-expert": f"{_QWEN_30B} ici_expert_parallelism=8",
}


def _preset(name: str, gpus: int, keys: str = "") -> tuple[str, str]:
  across_nodes = _ACROSS_NODES if gpus > 8 else ""
  return name, f"model_name={name} compile_topology=h100-{gpus} {_ONE_SEQUENCE} {across_nodes} {keys}"


# One full-size preset of other families. The tests compile none of these.
FAMILIES = dict(
  [
    _preset("gemma3-12b", 8),
    _preset("gpt-oss-20b", 8),
    _preset("qwen3-next-80b-a3b", 64, "ici_expert_parallelism=8"),
    _preset("qwen3.5-35b-a3b", 32),
    _preset("llama4-17b-16e", 64, "ici_expert_parallelism=8"),
    _preset("olmo3-7b", 8),
    _preset("glm4.5-air-106b", 64),
    _preset("smollm3-3b", 8),
    _preset("phi4-14b", 8),
    _preset("gpt3-6b", 8, "override_model_config=true"),
  ]
)


class Figures(NamedTuple):
  peak_bytes: int
  estimated_peak_bytes: float
  collective_bytes: int
  least_bytes: int  # docs/parallelism.md derives it
  overlapped: float | None  # of the gathers and scatters over fsdp
  host_waits: list[str]
  seconds: float  # to trace, lower and compile


def measure(arguments: list[str]) -> Figures:
  config = load_config(arguments, "train_compile")
  spec = make_run_spec(config, topology_devices(config))
  steps = StepFunctions(spec, make_context(spec))
  began = time.perf_counter()
  executable = compile_train_step(steps)
  seconds = time.perf_counter() - began

  module = Module(executable.compiled.as_text() or "")
  mesh = steps.ctx.layout.mesh
  assert mesh is not None
  return Figures(
    peak_bytes=executable.peak_bytes("gpu"),
    estimated_peak_bytes=footprint(spec, DeviceWorkload(spec)).peak,
    collective_bytes=sum(item.bytes * item.count for item in collectives_of(executable.compiled, steps)),
    least_bytes=sum(item.bytes * item.count for item in estimated_traffic(spec)),
    overlapped=gpu_schedule.overlapped_share(module, mesh, "fsdp"),
    host_waits=gpu_schedule.host_waits(module),
    seconds=seconds,
  )


def _row(name: str, found: Figures) -> str:
  over_least = f"{found.collective_bytes / found.least_bytes:.2f}" if found.least_bytes else ""
  cells = (
    name,
    f"{found.peak_bytes / GIB:.1f}",
    f"{found.estimated_peak_bytes / found.peak_bytes - 1:+.0%}",
    f"{found.collective_bytes / GIB:.1f}",
    over_least,
    "" if found.overlapped is None else f"{found.overlapped:.0%}",
    str(len(found.host_waits)),
    f"{found.seconds:.0f}",
  )
  return f"| {' | '.join(cells)} |"


def main(arguments: list[str]) -> None:
  cases = CASES | FAMILIES
  overrides = [word for word in arguments if "=" in word]
  names = [word for word in arguments if "=" not in word] or list(cases)
  if unknown := set(names) - set(cases):
    sys.exit(f"error: no case is named {', '.join(sorted(unknown))}. There are {', '.join(cases)}.")

  print("| Case | Peak, GiB | Estimate | Collectives, GiB | Over the least | Overlapped | Host waits | Seconds |")
  for name in names:
    with silence():
      found = measure([*cases[name].split(), *overrides])
    print(_row(name, found), flush=True)


if __name__ == "__main__":
  main(sys.argv[1:])
