"""XLA's options for a training step on GPUs."""

import importlib.metadata
import re
from collections.abc import Collection
from typing import Any

# Without a GPU nothing can be timed, cuDNN's stand-in has no code, and CUB cannot size its sort.
WITHOUT_A_GPU: dict[str, Any] = {
  "xla_gpu_autotune_level": "0",
  "xla_gpu_mock_custom_calls": True,
  "xla_gpu_enable_cub_radix_sort": False,
}

_PIPELINING_RENAMED_IN = (0, 11, 2)


def gpu_options(given: Collection[str], accumulates: bool, has_one_device: bool) -> dict[str, Any]:
  """`given` are the flags that the user has set. A pipelining flag counts under either of its names."""
  options: dict[str, Any] = {
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_enable_triton_gemm": False,
    # Two layers to an iteration let the gathered weights alternate between two buffers. With one, each is copied.
    # It would unroll the loop of accumulation too, and two microbatches' saved activations would be held at once.
    "xla_gpu_enable_while_loop_double_buffering": not accumulates,
    # XLA counts up to twice the memory that the layers' loops hold. In a step that fits, its rematerialization would
    # then repeat matmuls and gathers, and its scheduler would give up overlapping them.
    "xla_disable_hlo_passes": "rematerialization",
    "xla_gpu_memory_limit_slop_factor": 150,
  }
  # To merge the matmuls of the keys and values, XLA copies their results apart and their gradients together.
  # On several GPUs a step without that has a higher peak.
  if has_one_device:
    options["xla_gpu_dot_merger_threshold_mb"] = 0
  jax_version = tuple(map(int, re.findall(r"\d+", importlib.metadata.version("jaxlib"))[:3]))

  # Pipelining gathers a layer's weights, and scatters its gradients, during the matmuls of its neighbour in the loop.
  # That of gathers would also peel the loop of accumulation, whose length XLA then asks the host for.
  for collective in ("reduce_scatter", "all_reduce", *(() if accumulates else ("all_gather",))):
    old = f"xla_gpu_enable_pipelined_{collective}"
    new = f"xla_gpu_pipeline_{collective}"
    if old not in given and new not in given:
      options |= {new: "COLLECTIVE_PIPELINING_MODE_ON"} if jax_version >= _PIPELINING_RENAMED_IN else {old: True}
  return options
