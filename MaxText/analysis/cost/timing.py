"""A step's time, as a roofline. docs/planning.md gives the source of each constant."""

from collections import defaultdict
from typing import NamedTuple

from MaxText.analysis.cost import network, traffic
from MaxText.analysis.cost.memory import Footprint, compute_itemsize, weight_itemsize
from MaxText.analysis.cost.workload import LAYER_INPUT, DeviceWorkload, StackWorkload, WeightShard
from MaxText.sharding.layout import QUERIES
from MaxText.sharding.links import ALL_REDUCE
from MaxText.training.setup.run_spec import RunSpec

MATMUL_EFFICIENCY = 0.8
ATTENTION_EFFICIENCY = 0.4
_RESIDUAL_ACCESSES = 10  # two norms and two additions read or write the residual stream so often
_GRADIENT_BYTES = 4  # that the update reads for each element
_ACCUMULATION_BYTES = 10  # for each element and accumulation step: a gradient is read, and its sum read and written


class Timing(NamedTuple):
  seconds: float
  bound: str  # what takes most of them
  collective_bytes: int
  parts: dict[str, float]  # of the seconds, by what the device does or waits for; they add up
  network_seconds: float  # the part in which it waits for other devices or for its host


def _matmul_seconds(spec: RunSpec, shard: WeightShard, tokens: float, reads: float) -> float:
  """The time of a weight's forward matmuls. With few tokens, reading it takes longer than multiplying it."""
  chip = network.chip_for(spec)
  padded_flops = shard.flops
  for side in shard.sides:
    padded_flops *= 1 + -side % chip.tile / side

  multiplying = padded_flops * tokens / (MATMUL_EFFICIENCY * chip.peak_flops)
  reading = reads * shard.gathered * compute_itemsize(spec) / chip.memory_bytes_per_second
  return max(multiplying, reading)


def _matmul_count(spec: RunSpec, shard: WeightShard) -> int:
  """Forward, for the input's gradient, for the weight's own unless it is frozen, and once more if it is recomputed."""
  weight = shard.weight
  count = 3 if weight.trainable else 2
  needs_result = bool(weight.stack) and weight.produces != "mlpwo"  # no gradient needs a layer's last product
  if needs_result and (spec.remat.recomputes(weight.produces) or shard.expert_axes):
    count += 1
  return count


def _attention_seconds_per_token(spec: RunSpec, stack: StackWorkload) -> float:
  """In one layer, forward and backward."""
  config = spec.config
  flops = sum(block.flops_per_token(config.data.max_target_length) for block in stack.heads)
  flops /= spec.layout.size(stack.head_axes)

  context_axes = spec.layout.requested_axes(QUERIES)[1]
  if context_axes and not config.mesh.context_parallel_load_balance:
    flops *= 2 - 1 / spec.layout.size(context_axes)  # all wait for the end of the sequence

  runs = 4 if spec.remat.recomputes("context") else 3
  return runs * flops / (ATTENTION_EFFICIENCY * network.chip_for(spec).peak_flops)


def _copying_seconds_per_token(spec: RunSpec, stack: StackWorkload) -> float:
  """In one layer, forward and backward: the work that the memory's speed limits."""
  elements = _RESIDUAL_ACCESSES * stack.width(LAYER_INPUT)
  if stack.routed_width:  # tokens are sorted by expert, and back
    elements += 4 * spec.config.experts.num_experts_per_tok * spec.config.model.emb_dim

  runs = 4 if spec.remat.enabled else 3
  return runs * elements * compute_itemsize(spec) / network.chip_for(spec).memory_bytes_per_second


def microbatch_seconds(spec: RunSpec, workload: DeviceWorkload) -> float:
  """The compute of one accumulation step, forward and backward."""
  tokens = workload.tokens(spec) / workload.stages

  def matmuls(shards: list[WeightShard], reads: int) -> float:
    used = [shard for shard in shards if shard.flops]
    return sum(_matmul_count(spec, shard) * _matmul_seconds(spec, shard, tokens, reads) for shard in used)

  total = matmuls(workload.outside_stacks, reads=1)
  for stack in workload.stacks:
    pipeline = traffic.pipeline_of(spec, stack.name)
    per_token = _attention_seconds_per_token(spec, stack) + _copying_seconds_per_token(spec, stack)
    seconds = matmuls(stack.shards, reads=pipeline.microbatches if pipeline else 1) + stack.depth * tokens * per_token
    total += seconds / (1 - pipeline.bubble) if pipeline else seconds
  return total


def _update_seconds(spec: RunSpec, workload: DeviceWorkload, memory: Footprint) -> float:
  """The update reads and writes the trained weights and their optimizer state."""
  trained = sum(shard.stored for shard in workload.shards if shard.weight.trainable)
  frozen = sum(shard.stored for shard in workload.shards if not shard.weight.trainable)
  accumulation_steps = spec.config.run.gradient_accumulation_steps

  moved = 2 * (memory.state - frozen * weight_itemsize(spec)) + trained * _GRADIENT_BYTES
  if accumulation_steps > 1:
    moved += trained * _ACCUMULATION_BYTES * accumulation_steps
  return moved / network.chip_for(spec).memory_bytes_per_second


def _overlaps_compute(spec: RunSpec, flow: traffic.Flow) -> bool:
  """A layer's weights and gradients travel while another layer computes. All else is needed at once."""
  is_after_accumulation = flow.kind == ALL_REDUCE and spec.config.run.gradient_accumulation_steps > 1
  return flow.purpose in ("weights", "gradients") and flow.axes != ("stage",) and not is_after_accumulation


def timing(spec: RunSpec, workload: DeviceWorkload, memory: Footprint) -> Timing:
  """A step takes the sum of what is done in turn, and whatever the compute cannot hide of what overlaps it."""
  host_speed = network.chip_for(spec).host_bytes_per_second
  accumulation_steps = spec.config.run.gradient_accumulation_steps
  compute = accumulation_steps * microbatch_seconds(spec, workload)

  in_turn = defaultdict[str, float](float, compute=compute + _update_seconds(spec, workload, memory))
  if spec.offloads_optimizer:
    optimizer_bytes = sum(shard.stored * shard.optimizer_bytes_per_element for shard in workload.shards)
    in_turn["offloading"] = 2 * optimizer_bytes / host_speed
  if spec.pipeline:
    in_turn["the pipeline's bubble"] = compute * spec.pipeline.bubble
    in_turn["compute"] -= compute * spec.pipeline.bubble

  overlapped = defaultdict[str, float](float, offloading=2 * accumulation_steps * memory.offloaded / host_speed)
  flows = traffic.flows(spec, workload)
  for flow in flows:
    seconds = network.seconds(spec, flow)
    if _overlaps_compute(spec, flow):
      overlapped["weights within slices"] += seconds.within_slices
      overlapped["weights across slices"] += seconds.across_slices
    else:
      in_turn[f"{flow.purpose} over {' x '.join(flow.axes)}"] += sum(seconds)

  slowest = max(overlapped, key=overlapped.__getitem__)
  longest = overlapped[slowest]
  layers = max(sum(stack.depth for stack in workload.stacks), 1)
  exposed = max(longest - compute, 0) + min(longest, compute) / layers  # the first layer's has nothing to hide behind
  return Timing(
    seconds=sum(in_turn.values()) + exposed,
    bound=slowest if longest > compute else max(in_turn, key=in_turn.__getitem__),
    collective_bytes=sum(traffic.compiled_bytes(spec, flow) for flow in flows),
    parts={**in_turn, slowest: in_turn.get(slowest, 0) + exposed},
    network_seconds=sum(in_turn.values()) + exposed - in_turn["compute"] - in_turn.get("the pipeline's bubble", 0),
  )
