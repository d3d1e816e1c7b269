"""One Gated DeltaNet layer, forward and backward: its time and its compiled memory against the length.

Usage: python -m end_to_end.benchmark_delta_net [LENGTH ...]
       The layer has Qwen3-Next's sizes on an accelerator, and an eighth of its heads and width on a CPU.
       The status is 1 if a token of the longest row costs much more than one of the shortest.
"""

import statistics
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.delta_net import DeltaHeads, GatedDeltaNet

LENGTHS = (2048, 4096, 8192, 16384, 32768)
DOCUMENT = 1000  # tokens, so that most start within a chunk
REPEATS = 5
MOST_GROWTH = {"time": 1.5, "memory": 1.1}  # for each token. Time also follows what fits the processor's caches


class Cost(NamedTuple):
  """For each token."""

  time: float  # seconds
  memory: float  # bytes, besides the arguments and the results


def gradients(layer: GatedDeltaNet, x: jax.Array, positions: jax.Array) -> tuple[GatedDeltaNet, jax.Array]:
  def loss(layer: GatedDeltaNet, x: jax.Array) -> jax.Array:
    return jnp.square(layer(x, positions % DOCUMENT, 1 + positions // DOCUMENT).astype(jnp.float32)).mean()

  return jax.grad(loss, (0, 1))(layer, x)


def measure(layer: GatedDeltaNet, width: int, length: int) -> Cost:
  x = jax.random.normal(jax.random.key(0), (1, length, width), layer.ctx.dtype)
  arguments = (layer, x, jnp.arange(length)[None])
  compiled = jax.jit(gradients).lower(*arguments).compile()
  memory = compiled.memory_analysis()
  assert memory

  seconds = []
  for _ in range(1 + REPEATS):
    began = time.perf_counter()
    jax.block_until_ready(compiled(*arguments))
    seconds.append(time.perf_counter() - began)
  return Cost(statistics.median(seconds[1:]) / length, memory.temp_size_in_bytes / length)


def main(lengths: list[int]) -> bool:
  is_on_cpu = jax.default_backend() == "cpu"
  shrink = 8 if is_on_cpu else 1
  width = 2048 // shrink
  heads = DeltaHeads(count=32 // shrink, key_count=16 // shrink, key_dim=128, value_dim=128, taps=4, chunk=64)
  ctx = LayerContext(dtype="float32" if is_on_cpu else "bfloat16")
  layer = GatedDeltaNet(width, heads, ctx, nnx.Rngs(0))

  print(f"{jax.devices()[0].device_kind}, {ctx.dtype}, width {width}, {heads.count} heads, median of {REPEATS}")
  print("| Tokens | Seconds | µs a token | MiB | KiB a token |\n|---|---|---|---|---|")
  costs = []
  for length in lengths:
    cost = measure(layer, width, length)
    costs.append(cost)
    times = f"{cost.time * length:.3f} | {cost.time * 1e6:.1f}"
    print(f"| {length:,} | {times} | {cost.memory * length / 2**20:,.0f} | {cost.memory / 2**10:.1f} |", flush=True)

  growth = {name: last / first for name, first, last in zip(Cost._fields, costs[0], costs[-1])}
  for name, factor in growth.items():
    print(f"A token's {name} at {lengths[-1]:,} is {factor:.2f} times that at {lengths[0]:,}.")
  return all(growth[name] <= most for name, most in MOST_GROWTH.items())


if __name__ == "__main__":
  sys.exit(0 if main(sorted(map(int, sys.argv[1:] or LENGTHS))) else 1)
