"""A step's time, as a roofline. docs/planning.md gives the source of each constant."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from MaxText.analysis.cost import network, traffic
from MaxText.analysis.cost.memory import Footprint
from MaxText.analysis.cost.workload import DeviceWorkload, WeightShard
from MaxText.sharding.layout import QUERIES
from MaxText.training.optimizers import state_bytes_per_element
from MaxText.training.setup.run_spec import RunSpec

MATMUL_EFFICIENCY = 0.8
ATTENTION_EFFICIENCY = 0.4
_RESIDUAL_PASSES = 10  # two norms and two additions read or write the residual stream so often


class Timing(NamedTuple):
  seconds: float
  bound: str  # what takes most of them
  collective_bytes: int


def _matmul_seconds(spec: RunSpec, part: WeightShard, tokens: float, reads: float) -> float:
  """Forward. With few tokens, reading the weights takes longer than multiplying them."""
  chip = network.chip_for(spec)
  padded = part.flops
  for side in part.sides:
    padded *= 1 + -side % chip.tile / side
  reading = reads * part.gathered * np.dtype(spec.config.compute.dtype).itemsize / chip.memory_bytes_per_second
  return max(padded * tokens / (MATMUL_EFFICIENCY * chip.peak_flops), reading)


def pass_seconds(spec: RunSpec, share: DeviceWorkload) -> float:
  """The compute of one forward and backward pass."""
  config, chip, pipeline, remat = spec.config, network.chip_for(spec), spec.pipeline, spec.remat
  tokens, length = share.tokens(spec) / share.stages, config.data.max_target_length
  total = 3 * sum(_matmul_seconds(spec, part, tokens, 1) for part in share.ends if part.flops)
  for layers in share.stacks:
    piped, seconds = pipeline if layers is share.stacks[-1] else None, 0.0
    for part in (part for part in layers.parts if part.flops):
      again = part.result != "mlpwo" and (remat.recomputes(part.result) or bool(part.owners))
      seconds += (3 + again) * _matmul_seconds(spec, part, tokens, piped.microbatches if piped else 1)
    scores = sum(heads.flops_per_token(length) for heads in layers.heads) / spec.layout.size(layers.head_axes)
    if spec.layout.requested_axes(QUERIES)[1] and not config.mesh.context_parallel_load_balance:
      scores *= 2 - 1 / spec.layout.size(spec.layout.requested_axes(QUERIES)[1])  # all wait for the end of the row
    per_token = (3 + remat.recomputes("context")) * scores / (ATTENTION_EFFICIENCY * chip.peak_flops)
    rows = 4 * config.experts.num_experts_per_tok * config.model.emb_dim * bool(layers.routed)  # sorted, and back
    moved = _RESIDUAL_PASSES * layers.widths["decoder_layer_input"] + rows
    per_token += (3 + remat.enabled) * moved * np.dtype(config.compute.dtype).itemsize / chip.memory_bytes_per_second
    total += (seconds + layers.depth * tokens * per_token) / (1 - piped.bubble if piped else 1)
  return total


def timing(spec: RunSpec, share: DeviceWorkload, memory: Footprint) -> Timing:
  config, chip, passes = spec.config, network.chip_for(spec), spec.config.run.gradient_accumulation_steps
  compute, shards = passes * pass_seconds(spec, share), sum(part.shard for part in share.parts)
  # The update reads and writes the state; each further pass reads and writes the sum of the gradients.
  updated = 2 * memory.state + shards * (4 + 10 * passes * (passes > 1))
  waits = defaultdict[str, float](float, compute=compute + updated / chip.memory_bytes_per_second)
  hidden = defaultdict[str, float](float, offloading=2 * passes * memory.offloaded / chip.host_bytes_per_second)
  if spec.offloads_optimizer:
    waits["offloading"] = 2 * shards * state_bytes_per_element(config) / chip.host_bytes_per_second
  if pipeline := spec.pipeline:
    waits["the pipeline's bubble"] = compute * pipeline.bubble
    waits["compute"] -= compute * pipeline.bubble

  flows = traffic.flows(spec, share)
  for flow in flows:
    near, far = network.seconds(spec, flow)
    # A layer's weights and gradients travel while another layer computes. All else is needed at once.
    is_after_the_loop = flow.kind == traffic.SUM and passes > 1
    if flow.purpose in ("weights", "gradients") and flow.axes != ("stage",) and not is_after_the_loop:
      hidden["weights within slices"] += near
      hidden["weights across slices"] += far
    else:
      waits[f"{flow.purpose} over {' x '.join(flow.axes)}"] += near + far
  slowest, layers = max(hidden, key=hidden.__getitem__), sum(layers.depth for layers in share.stacks)
  longest = hidden[slowest]
  # The first layer's traffic has nothing to hide behind.
  exposed = max(longest - compute, 0) + min(longest, compute) / layers
  bound = slowest if longest > compute else max(waits, key=waits.__getitem__)
  return Timing(sum(waits.values()) + exposed, bound, sum(traffic.compiled_bytes(spec, flow) for flow in flows))
