"""The time in which a device computes, from the traced work. docs/planning.md gives the source of each constant."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from MaxText.analysis.cost import max_logits
from MaxText.analysis.cost.efficiency import Efficiency
from MaxText.analysis.cost.network import chip_for
from MaxText.analysis.cost.trace.fusion import Sizes
from MaxText.analysis.cost.trace.graph import AttentionCall
from MaxText.analysis.cost.trace.work import Work
from MaxText.analysis.cost.workload import DeviceWorkload, WeightShard, compute_itemsize, for_each_mesh, has_experts
from MaxText.model.kernels.eight_bit.matmuls import takes_eight_bits
from MaxText.sharding.layout import QUERIES
from MaxText.training.objectives import OwnObjective
from MaxText.training.preferences import Preference
from MaxText.training.setup.run_spec import RunSpec

MATMULS = "matmuls"
EXPERTS = "experts' matmuls"
ATTENTION = "attention"
ELEMENTWISE = "elementwise work"
RECOMPUTATION = "recomputation"
SECOND_MODEL = "the reference or the teacher"

_ATTENTION_BLOCK = {"tpu": 512, "gpu": 128, "cpu": 512}  # of keys; one that the mask crosses is computed whole
_FORWARD_LOGIT_BYTES = 12  # in float32, written once and read twice
_LOGIT_BYTES = 18  # with their gradient, in bfloat16, likewise


class Ideal(NamedTuple):
  """Seconds at the chip's peaks. Each is [2]: for each of a device's tokens, and for each call whatever its batch."""

  matmuls: list[float]
  experts: list[float]
  attention: list[float]
  weights: list[float]  # their way from memory to the matmuls
  elementwise: list[float]

  def seconds(self, efficiency: Efficiency, tokens: float) -> dict[str, float]:
    matmuls, experts, attention, weights, elementwise = [tokens * each[0] + each[1] for each in self]
    return {
      MATMULS: matmuls / efficiency.matmul + weights,
      EXPERTS: experts / efficiency.experts,
      ATTENTION: attention / efficiency.attention,
      ELEMENTWISE: elementwise / efficiency.memory,
    }


_NOTHING = Ideal(*[[0.0, 0.0]] * len(Ideal._fields))


class PartTime(NamedTuple):
  """Of one layer of a stack, or of all that is outside the stacks."""

  stack: str
  work: Ideal
  recomputation: Ideal
  layers: float = 1  # that take so long
  is_second_models: bool = False


def _padded(length: float, tile: int) -> float:
  return length + -length % tile


def _is_quantized(spec: RunSpec, shard: WeightShard) -> bool:
  return bool(spec.config.compute.quantization) and takes_eight_bits(shard.weight)


def _multiplied(workload: DeviceWorkload, path: str) -> WeightShard:
  """A user's weight need not say which of its dimensions are the matmul's, and may be a stack of matrices."""
  shard = workload.by_path[path]
  if shard.weight.input_dims or path not in workload.trace.sides:
    return shard
  inputs, outputs = workload.trace.sides[path]
  return replace(shard, sides=(inputs, outputs / shard.work_shared_by))


def _operand_elements(shard: WeightShard, flops: float) -> float:
  """Of the activations that a weight's matmuls read and write."""
  inputs, outputs = shard.sides
  return flops / shard.work_shared_by / 2 * (1 / inputs + 1 / outputs)


def _rounding_bytes(spec: RunSpec) -> int:
  """To quantize an element: its largest neighbour is found as it is made, and it is read again to write its code."""
  return compute_itemsize(spec) + 1


def _matmul_seconds(spec: RunSpec, shard: WeightShard, flops: float) -> float:
  """A matrix is padded to whole tiles of the matrix unit. A thin one waits for its activations instead."""
  chip = chip_for(spec)
  moving = _operand_elements(shard, flops) * compute_itemsize(spec) / chip.memory_bytes_per_second
  for side in shard.sides:
    flops *= _padded(side, chip.tile) / side
  is_fast = _is_quantized(spec, shard) and spec.config.compute.quantization in chip.fast_types
  return max(flops / shard.work_shared_by / (chip.peak_flops * (2 if is_fast else 1)), moving)


def _attention_seconds(spec: RunSpec, workload: DeviceWorkload, call: AttentionCall) -> float:
  """For each token. The backward pass makes the scores again, and so has five matmuls for the forward pass's two."""
  chip = chip_for(spec)
  config = spec.config
  length = config.data.max_target_length
  window = min(call.window or length, length)
  keys = min(window - window**2 / (2 * length) + _ATTENTION_BLOCK[spec.target.platform] / 2, length)

  context_axes = spec.layout.requested_axes(QUERIES)[1]
  if context_axes and not config.mesh.context_parallel_load_balance:
    keys *= 2 - 1 / spec.layout.size(context_axes)  # all wait for the end of the sequence

  with_keys, with_values = (3, 2) if call.is_backward else (1, 1)
  width = with_keys * _padded(call.qk_dim, chip.tile) + with_values * _padded(call.v_dim, chip.tile)
  return 2 * call.heads * workload.share(call.split) * keys * width / chip.peak_flops


def _ideal(spec: RunSpec, workload: DeviceWorkload, work: Work) -> Ideal:
  chip = chip_for(spec)

  def on_a_device(sizes: Sizes) -> list[float]:
    return (workload.trace.vector(sizes) @ workload.shares).tolist() if sizes else [0, 0]

  matmuls = [flops / chip.peak_flops for flops in on_a_device(work.other_flops)]
  experts = [0.0, 0.0]
  weights = 0.0
  elementwise = on_a_device(work.streamed)

  capacity_factor = spec.config["capacity_factor"]
  for path, flops in work.weight_flops.items():
    shard = _multiplied(workload, path)
    seconds = _matmul_seconds(spec, shard, flops)
    if not has_experts(shard.weight):
      matmuls[0] += seconds
    elif capacity_factor > 0 and not spec.config.compute.sparse_matmul:  # ordinary matmuls, of each expert's capacity
      matmuls[0] += capacity_factor * seconds
    else:
      experts[0] += seconds
    if _is_quantized(spec, shard):  # x and dy are each rounded for two of the three products
      elementwise[0] += _operand_elements(shard, flops) * 2 / 3 * _rounding_bytes(spec)

    # Each matmul reads the weight or writes its gradient, which takes longer than multiplying a few rows.
    passes = flops / (2 * shard.weight.size * (shard.weight.uses or 1))
    of_all_stages = shard.gathered * (workload.stages if shard.weight.stack else 1)
    weights += passes * of_all_stages * compute_itemsize(spec)
    if shard.weight.is_quantized:  # widened once for the forward pass, and once more where that is recomputed
      weights += of_all_stages / max(len(shard.weight.blocks), 1) * (shard.itemsize + compute_itemsize(spec))

  attention = sum(count * _attention_seconds(spec, workload, call) for call, count in work.attention.items())
  speed = chip.memory_bytes_per_second
  return Ideal(matmuls, experts, [attention, 0], [0, weights / speed], [each / speed for each in elementwise])


def _fused_loss(spec: RunSpec, workload: DeviceWorkload, count: int, logit_bytes: int) -> Ideal:
  """So many matmuls with the head, and the passes over the logits."""
  head = workload.head
  speed = chip_for(spec).memory_bytes_per_second
  logits = head.weight.size / workload.emb_dim / head.work_shared_by

  nothing = [0.0, 0.0]
  matmuls = [count * _matmul_seconds(spec, head, 2 * head.weight.size), 0]
  weights = [0, count * head.gathered * compute_itemsize(spec) / speed]
  return Ideal(matmuls, nothing, nothing, weights, [logit_bytes * logits / speed, 0])


def _own_loss(spec: RunSpec, workload: DeviceWorkload) -> Ideal:
  """Forward and for each gradient. A pair's loss is known only after all its logits, which are then made again."""
  count = 3 if workload.head.weight.trainable else 2
  if isinstance(spec.objective, Preference):
    return _fused_loss(spec, workload, count + 1, _LOGIT_BYTES + _FORWARD_LOGIT_BYTES)
  return _fused_loss(spec, workload, count, _LOGIT_BYTES)


def _second_models_times(workload: DeviceWorkload, second: DeviceWorkload) -> Iterator[PartTime]:
  """Its last stack goes through the same pipeline as the trained model's."""
  spec = second.spec
  yield PartTime("", _fused_loss(spec, second, 1, _FORWARD_LOGIT_BYTES), _NOTHING, is_second_models=True)
  for part in second.parts(spec):
    forward = _ideal(spec, second, part.forward)
    is_last = bool(part.stack and workload.stacks) and part.stack == second.stacks[-1].name
    depth = second.stack(part.stack).depth if part.stack else 1
    yield PartTime(workload.stacks[-1].name if is_last else "", forward, _NOTHING, depth, is_second_models=True)


@for_each_mesh(lambda spec: spec.remat)
def _part_times(spec: RunSpec, workload: DeviceWorkload) -> list[PartTime]:
  times = []
  for part in workload.parts(spec):
    work = _ideal(spec, workload, part.work)
    if not part.stack:
      times.append(PartTime("", work, _NOTHING))
      continue
    stack = workload.stack(part.stack)
    recomputation = _ideal(spec, workload, part.recomputation)
    times.append(PartTime(stack.name, work, recomputation, stack.depth - stack.frozen_first))
    if stack.frozen_first:
      times.append(PartTime(stack.name, _ideal(spec, workload, part.forward), _NOTHING, stack.frozen_first))
    if spec.config.regularization.use_qk_clip:
      multiplying, moving = max_logits.seconds_per_token(spec, stack)
      scores = _NOTHING._replace(attention=[multiplying, 0], elementwise=[moving, 0])
      times.append(PartTime(stack.name, scores, _NOTHING, stack.depth / stack.period))  # a part is one block

  if not isinstance(spec.objective, OwnObjective):
    times.append(PartTime("", _own_loss(spec, workload), _NOTHING, spec.predicted_tokens))
  if workload.second:
    times += _second_models_times(workload, workload.second)
  return times


class Compute(NamedTuple):
  """Of one accumulation step, forward and backward."""

  parts: dict[str, float]  # seconds
  bubble: float  # seconds in which a pipeline's stage has no work

  @property
  def seconds(self) -> float:
    return sum(self.parts.values()) + self.bubble


def microbatch_compute(spec: RunSpec, workload: DeviceWorkload, efficiency: Efficiency) -> Compute:
  parts = defaultdict[str, float](float)
  bubble = 0.0
  for part in _part_times(spec, workload):
    calls = part.layers
    tokens = workload.tokens(spec) / workload.stages  # outside the pipeline, the stages share out the tokens
    pipeline = workload.pipeline_of(spec, part.stack)
    if pipeline:
      calls *= pipeline.microbatches / pipeline.stages
      tokens *= pipeline.stages / pipeline.microbatches

    seconds = part.work.seconds(efficiency, tokens)
    seconds[RECOMPUTATION] = sum(part.recomputation.seconds(efficiency, tokens).values())
    if pipeline and pipeline.remats_iterations and pipeline.remats_layers and workload.stack(part.stack).period == 1:
      seconds[RECOMPUTATION] *= 2
    if part.is_second_models:
      seconds = {SECOND_MODEL: sum(seconds.values())}
    for name, each in seconds.items():
      parts[name] += calls * each
    if pipeline:
      bubble += calls * sum(seconds.values()) * pipeline.bubble / (1 - pipeline.bubble)
  return Compute(parts, bubble)
