"""The planner against the clock, the TPU compiler and published recipes. Prints the tables of docs/planning.md.

Usage: python -m end_to_end.benchmark_planner speed
       python -m end_to_end.benchmark_planner recipes
       python -m end_to_end.benchmark_planner accuracy FOLDER      keeps each result there; several may run at once
"""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from end_to_end.fit_planner import arguments
from MaxText.analysis.search import Search, best_of_each_mesh
from MaxText.analysis.search_space import above_one
from MaxText.config import load_config
from MaxText.config.loader import preset_names
from MaxText.training.setup.topology import topology_devices

NO_ACCUMULATION = "gradient_accumulation_steps=1"
# None of these was used to fit a constant. Keys beyond the first four are left fixed.
HELD_OUT = [
  ("llama3.1-8b", "v5e-64", 2, 4096, ""),
  ("llama3.1-8b", "v5p-16", 4, 8192, NO_ACCUMULATION),
  ("llama3.1-8b", "v6e-32", 2, 8192, "remat_policy=full"),
  ("qwen3-8b", "v5e-256", 1, 8192, ""),
  ("qwen3-8b", "v5p-32", 2, 4096, "remat_policy=save_qkv_proj ici_tensor_parallelism=2"),
  ("gemma2-9b", "v5p-64", 2, 8192, ""),
  ("gemma2-27b", "v5p-128", 4, 8192, "remat_policy=full"),
  ("gemma2-27b", "v6e-128", 2, 4096, NO_ACCUMULATION),
  ("qwen3-32b", "v5e-256", 1, 4096, ""),
  ("qwen3-32b", "v5p-128", 2, 8192, "remat_policy=save_dot_except_mlp"),
  ("llama3.1-70b", "v5p-256", 2, 8192, ""),
  ("llama3.1-70b", "v6e-256", 2, 8192, ""),
  ("llama3.3-70b", "v5e-256", 1, 2048, "remat_policy=full"),
  ("llama3.1-405b", "v5p-1024", 2, 8192, NO_ACCUMULATION),
  ("mixtral-8x7b", "v5p-32", 4, 4096, NO_ACCUMULATION),
  ("mixtral-8x7b", "v5e-256", 1, 4096, ""),
  ("mixtral-8x22b", "v5p-256", 2, 4096, "remat_policy=full ici_expert_parallelism=8"),
  ("qwen3-30b-a3b", "v6e-128", 2, 4096, ""),
  ("qwen3-235b-a22b", "v5p-256", 2, 4096, ""),
  ("deepseek2-236b", "v5p-512", 1, 4096, "remat_policy=save_out_proj"),
  ("deepseek3-671b", "v5p-1024", 2, 4096, ""),
]
OFFLOADING = "remat_policy=custom decoder_layer_input=offload"
WITH_QKV = f"{OFFLOADING} qkv_proj=offload"
SLICES = "compile_topology_num_slices=2"
# The problem, the recipe, and the published MFU. Which tensors they offload is not in our source.
RECIPES = [
  (("llama3.1-8b", "v6e-256", 4, 8192, ""), f"{WITH_QKV} out_proj=offload", 45.46),
  (("llama3.1-70b", "v6e-256", 5, 8192, ""), OFFLOADING, 50.33),
  (
    ("llama3.1-405b", "v6e-256", 1, 8192, SLICES),
    f"{OFFLOADING} ici_tensor_parallelism=4 dcn_fsdp_parallelism=2",
    38.55,
  ),
  (("mixtral-8x7b", "v6e-256", 12, 4096, "capacity_factor=1.25"), OFFLOADING, 35.23),
  (("llama2-70b", "v5p-1024", 2, 4096, ""), "remat_policy=save_dot_except_mlpwi", 65.4),
  (("llama3.1-405b", "v5p-1024", 2, 8192, ""), OFFLOADING, None),
  (("deepseek3-671b", "v5p-1024", 6, 8192, ""), OFFLOADING, None),
]
LARGE = ["v5p-16384", "v6e-256 compile_topology_num_slices=32", "h100-8192"]


def search(words: list[str], prunes: bool = True) -> Search:
  config = load_config(words, "plan")
  return Search(config, topology_devices(config), prunes=prunes)


def speed() -> bool:
  times = {}
  for model in preset_names():
    for topology in LARGE:
      began = time.perf_counter()
      search(
        f"model_name={model} compile_topology={topology} per_device_batch_size=2 max_target_length=8192".split()
      ).run()
      times[model, topology] = time.perf_counter() - began
  slowest = max(times, key=times.__getitem__)
  print(
    f"{len(times)} searches: median {statistics.median(times.values()):.1f} s, at most {times[slowest]:.1f} s {slowest}"
  )
  return times[slowest] < 10


def recipes() -> bool:
  print(
    "| Model | Topology | Published MFU | Our estimate of the recipe | Its rank | Our first plan |\n" + "|---" * 6 + "|"
  )
  for problem, recipe, published in RECIPES:
    ours = best_of_each_mesh(search(arguments(*problem), prunes=False).run())
    theirs = search([*arguments(*problem), *recipe.split(), NO_ACCUMULATION])
    tensor = theirs.config["ici_tensor_parallelism"]
    within = above_one({"fsdp": theirs.target.devices_per_slice // tensor, "tensor": tensor})
    mesh = (within, above_one({"fsdp": theirs.target.num_slices}))
    theirs.try_mesh(mesh)
    own = theirs.tried[mesh][0]

    rank = 1 + sum(one.fits and one.step_seconds < own.step_seconds and one.mesh != mesh for one in ours)
    of_mesh = next(index for index, one in enumerate(ours, 1) if one.mesh == mesh)
    estimate = f"{own.mfu:.1%}, {own.peak_bytes / theirs.target.memory_bytes:.0%} of the memory"
    first = " x ".join(f"{axis}={size}" for sizes in ours[0].mesh for axis, size in sizes)
    cells = (
      *problem[:2],
      f"{published}%" if published else "none",
      estimate,
      f"{rank} of {len(ours)}; its mesh {of_mesh}",
    )
    print("|", " | ".join((*cells, f"{ours[0].mfu:.1%}, {first}")), "|")
  return True


def _verified(case: tuple[str, str, float, int, str], folder: Path) -> dict | None:
  """The planner's first plan, with the compiler's figures. None while another run is at it."""
  path = folder / f"{case[0]} {case[1]}.json"
  if not path.with_suffix(".begun").exists():
    path.with_suffix(".begun").touch()
    command = [sys.executable, "-m", "MaxText.plan", *arguments(*case), "verify=1", f"sharding_report={path}"]
    if subprocess.run(command, check=False).returncode and not path.exists():
      path.write_text(json.dumps({"plans": []}))
  if not path.exists():
    return None
  tried = (plan for plan in json.loads(path.read_text())["plans"] if plan["compiled_peak_bytes"])
  return next(tried, {"fits": False})


def accuracy(folder: str) -> bool:
  Path(folder).mkdir(exist_ok=True)
  results = [(case, plan) for case in HELD_OUT if (plan := _verified(case, Path(folder)))]
  peaks = []
  traffic = []
  print("| Model | Topology | First plan | Peak, GiB | Estimate | Collectives, GiB | Estimate |\n" + "|---" * 7 + "|")
  for case, plan in results:
    if not plan["fits"]:
      print(f"| {case[0]} | {case[1]} | Failed: {plan} | | | | |")
      continue
    peak = plan["compiled_peak_bytes"]
    moved = plan["compiled_collective_bytes"]
    peaks.append(plan["peak_bytes"] / peak - 1)
    traffic.append(plan["collective_bytes"] / moved - 1)
    keys = dict(word.split("=") for word in (*case[4].split(), *plan["overrides"]))
    policy = ", ".join(
      key if value == "device" else f"{key} offloaded" for key, value in keys.items() if value in ("device", "offload")
    )
    steps = keys.get("gradient_accumulation_steps", 1)
    choice = f"{plan['mesh']}; {policy or keys['remat_policy']}; {steps} accumulation step(s)"
    figures = f"{peak / 2**30:.1f} | {peaks[-1]:+.0%} | {moved / 2**30:.0f} | {traffic[-1]:+.0%}"
    print(f"| {case[0]} | {case[1]} | {choice} | {figures} |")

  peak = statistics.median(map(abs, peaks))
  moved = statistics.median(map(abs, traffic))
  worst = max(map(abs, peaks))
  print(
    f"{len(peaks)} of {len(results)} fit. Peak: median {peak:.1%}, worst {worst:.1%}. Collectives: median {moved:.1%}."
  )
  return len(peaks) >= 19 and peak <= 0.1 and worst <= 0.25 and moved <= 0.15


if __name__ == "__main__":
  parts: dict[str, Callable[..., bool]] = {"speed": speed, "recipes": recipes, "accuracy": accuracy}
  sys.exit(not parts[sys.argv[1]](*sys.argv[2:]))
