"""The least traffic that a layout needs, worked out without compiling. docs/parallelism.md derives it."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from MaxText.analysis.cost.optimizer import orthogonalization
from MaxText.analysis.cost.workload import (
  FLOAT32_BYTES,
  DeviceWorkload,
  StackWorkload,
  WeightShard,
  compute_itemsize,
  for_each_mesh,
)
from MaxText.model.layers.pipeline import Pipeline
from MaxText.model.layers.remat import LAYER_INPUT
from MaxText.sharding.layout import HIDDEN, QUERIES
from MaxText.sharding.links import ALL_GATHER, ALL_REDUCE, ALL_TO_ALL, PERMUTE, REDUCE_SCATTER
from MaxText.sharding.report_schema import Traffic
from MaxText.sharding.rules import Axes, joined, within, without
from MaxText.system.hardware.compiler_options import scatters
from MaxText.training.setup.run_spec import RunSpec

Purpose = Literal["weights", "gradients", "activations", "keys", "tokens", "stages", "momentum"]
_in_mesh_order = functools.lru_cache(1024)(within)


class Flow(NamedTuple):
  """Collectives of one kind over the same axes, for one purpose."""

  kind: str
  axes: Axes
  purpose: Purpose
  whole_bytes: float  # on one device in one step: what is gathered, summed or exchanged
  launches: float  # each pays the network's latency


def _flows_of_weight(spec: RunSpec, shard: WeightShard, layers: float, pipeline: Pipeline | None) -> Iterator[Flow]:
  """The traffic of one weight and its gradient. It travels in `layers` pieces."""
  weight = shard.weight
  accumulation_steps = spec.config.run.gradient_accumulation_steps
  stored_bytes = shard.itemsize * shard.stored
  gathered_bytes = shard.travelling_itemsize * shard.gathered

  uses = float(accumulation_steps)
  if pipeline and not pipeline.gathers_once:
    uses = uses * pipeline.iterations / pipeline.repeats
  if pipeline and pipeline.repeats > 1:  # a stage's layers are not those that it stores
    restacked_bytes = shard.itemsize * shard.restacked
    moves = 1 + accumulation_steps if weight.trainable else 1
    yield Flow(ALL_TO_ALL, ("stage",), "weights", whole_bytes=2 * moves * restacked_bytes, launches=4)

  # The embedding and the head are gathered once; a layer's weights again for the backward pass.
  gathers = 2 * uses if weight.stack else uses
  yield Flow(ALL_GATHER, shard.storage_axes, "weights", whole_bytes=gathers * gathered_bytes, launches=gathers * layers)
  if not weight.trainable:
    return

  summed_bytes = compute_itemsize(spec) * shard.gathered
  yield Flow(REDUCE_SCATTER, shard.storage_axes, "gradients", whole_bytes=uses * summed_bytes, launches=uses * layers)
  if accumulation_steps == 1:
    gradient_bytes = compute_itemsize(spec) * shard.stored
    yield Flow(ALL_REDUCE, shard.replica_axes, "gradients", whole_bytes=gradient_bytes, launches=layers)
  else:  # each replica adds up its own accumulation steps first
    yield Flow(ALL_REDUCE, shard.replica_axes, "gradients", whole_bytes=FLOAT32_BYTES * shard.stored, launches=1)
  if spec.config.mesh.shard_optimizer_over_data and shard.stored_with_zero1 < shard.stored:
    yield Flow(ALL_GATHER, ("data",), "weights", whole_bytes=stored_bytes, launches=1)


def _repeated(kind: str, axes: Axes, purpose: Purpose, width: float, times: int) -> Flow:
  """A flow within one layer, with elements for each token in place of bytes."""
  return Flow(kind, axes, purpose, whole_bytes=times * width, launches=times)


def _attention_flows(spec: RunSpec, workload: DeviceWorkload, stack: StackWorkload) -> Iterator[Flow]:
  """Over the axes that split heads.

  A branch gathers its input and scatters its result; the backward pass does the reverse. Its weights' gradients need
  the input again, and recomputation stops short of a layer's last sum.
  """
  remat = spec.remat
  emb_dim = spec.config.model.emb_dim
  has_latent_queries = bool(stack.width("mla_q"))
  gathers = 1 if has_latent_queries else 3
  sums = 1 if has_latent_queries else 2
  if remat.recomputes("out_proj"):
    sums += 1
  yield _repeated(ALL_GATHER, stack.head_axes, "activations", emb_dim, gathers * stack.period)
  yield _repeated(REDUCE_SCATTER, stack.head_axes, "activations", emb_dim, sums * stack.period)

  latents = stack.width("mla_q", "mla_kv")
  yield _repeated(ALL_REDUCE, stack.head_axes, "activations", latents, 3 if remat.recomputes("mla_kv") else 2)

  # The `sequence` axis trades tokens for heads before attention, and back after it.
  trading_axes = within(spec.layout.requested_axes(QUERIES)[2], workload.token_axes)
  traded = stack.width("query_proj", "key_proj", "value_proj", "context")
  yield _repeated(ALL_TO_ALL, trading_axes, "activations", traded, 3 if remat.enabled else 2)


def _delta_net_flows(spec: RunSpec, stack: StackWorkload, passes: int) -> Iterator[Flow]:
  """The axes that split the length trade tokens for heads before the rule, and back after it."""
  layout = spec.layout
  length_axes = layout.requested_axes(HIDDEN)[1]
  for heads in stack.delta_heads:
    axes = heads.axes(layout)
    width = 2 * (heads.key_count * heads.key_dim + heads.count * heads.value_dim)
    here = width / layout.size(without(axes, length_axes))
    yield _repeated(ALL_TO_ALL, within(axes, length_axes), "activations", here, passes)

    gathering = without(length_axes, axes)  # those that find no heads to split
    yield _repeated(ALL_GATHER, gathering, "activations", here * layout.size(gathering), passes)


def _mlp_axes(stack: StackWorkload) -> Axes:
  outputs = (shard for shard in stack.shards if shard.weight.uses and shard.weight.produces == "mlpwo")
  return next((shard.matmul_axes for shard in outputs), ())


def _token_exchanges(spec: RunSpec, stack: StackWorkload, times: int) -> Flow:
  """So many for each block of a layer whose experts are on other devices."""
  blocks = {block for shard in stack.shards if shard.expert_axes for block in shard.weight.blocks}
  width = spec.config.experts.num_experts_per_tok * spec.config.model.emb_dim
  return _repeated(ALL_TO_ALL, stack.expert_axes, "tokens", width, times * max(len(blocks) // stack.depth, 1))


def _mlp_flows(spec: RunSpec, stack: StackWorkload) -> Iterator[Flow]:
  emb_dim = spec.config.model.emb_dim
  axes = _mlp_axes(stack)
  yield _repeated(ALL_GATHER, axes, "activations", emb_dim, 3 * stack.period)
  yield _repeated(REDUCE_SCATTER, axes, "activations", emb_dim, 2 * stack.period)

  # Tokens go to their experts and back, and so do their gradients. They go out a third time to be recomputed.
  yield _token_exchanges(spec, stack, 5)


def _users_flows(spec: RunSpec, stack: StackWorkload) -> Iterator[Flow]:
  """A user's matrix that is split by its inputs sums its results, and one split by its outputs their gradients."""
  for shard in stack.shards:
    weight = shard.weight
    if shard.matmul_axes and weight.role == "matrix" and not weight.produces:
      dims = weight.dividing_axes(spec.layout)
      of_inputs = within(shard.matmul_axes, joined([dims[dim] for dim in weight.input_dims]))
      inputs, outputs = shard.sides
      copies = 1 if weight.stacked_on is not None else 1 / stack.depth  # each unscanned layer has its own record
      yield _repeated(ALL_REDUCE, of_inputs, "activations", copies * outputs, 2 if spec.remat.enabled else 1)
      yield _repeated(ALL_REDUCE, without(shard.matmul_axes, of_inputs), "activations", copies * inputs, 1)


def _context_flows(spec: RunSpec, stack: StackWorkload) -> Iterator[Flow]:
  """Each part of a sequence needs the keys and values of the others, and returns their gradients."""
  axes = spec.layout.requested_axes(QUERIES)[1]
  width = stack.width("key_proj", "value_proj") * spec.layout.size(axes)
  if spec.config.regularization.use_qk_clip:
    yield _repeated(PERMUTE, axes, "keys", stack.width("key_proj") * spec.layout.size(axes), 1)
  if spec.config.mesh.context_parallel_strategy == "ring":
    yield _repeated(PERMUTE, axes, "keys", width, 3 if spec.remat.recomputes("context") else 2)
    yield _repeated(PERMUTE, axes, "keys", width, 1)
  else:
    yield _repeated(ALL_GATHER, axes, "keys", width, 2)
    yield _repeated(REDUCE_SCATTER, axes, "keys", width, 1)


@for_each_mesh(lambda spec: spec.remat)
def _flows_by_stack(spec: RunSpec, workload: DeviceWorkload) -> dict[str, list[Flow]]:
  """Of one layer, with elements for each token in place of bytes."""

  def of_layer(stack: StackWorkload) -> Iterator[Flow]:
    yield from _attention_flows(spec, workload, stack)
    yield from _delta_net_flows(spec, stack, 3 if spec.remat.enabled else 2)
    yield from _mlp_flows(spec, stack)
    yield from _users_flows(spec, stack)
    yield from _context_flows(spec, stack)

  return {stack.name: [flow for flow in of_layer(stack) if flow.axes] for stack in workload.stacks}


def _activation_flows(spec: RunSpec, workload: DeviceWorkload) -> Iterator[Flow]:
  accumulation_steps = spec.config.run.gradient_accumulation_steps
  # The bytes of a step that one element for each token comes to.
  unit = accumulation_steps * workload.tokens(spec) * compute_itemsize(spec) / workload.stages

  for stack in workload.stacks:
    scale = stack.depth * unit
    layer_runs = accumulation_steps * stack.depth
    if pipeline := workload.pipeline_of(spec, stack.name):
      scale /= 1 - pipeline.bubble
      layer_runs = accumulation_steps * pipeline.iterations * pipeline.per_stage
    for flow in _flows_by_stack(spec, workload)[stack.name]:
      yield flow._replace(whole_bytes=flow.whole_bytes * scale, launches=flow.launches * layer_runs)

  # The hidden states cross the axes that split the vocabulary twice: at the embedding and at the head.
  vocab_axes = workload.table.matmul_axes
  hidden_bytes = unit * workload.emb_dim
  crossings = 2 * spec.predicted_tokens
  for kind in (ALL_GATHER, REDUCE_SCATTER):
    yield Flow(
      kind, vocab_axes, "activations", whole_bytes=crossings * hidden_bytes, launches=crossings * accumulation_steps
    )

  if pipeline := spec.pipeline:
    microbatch = unit * workload.stages / pipeline.microbatches * workload.stacks[-1].width(LAYER_INPUT)
    handovers = 2 * pipeline.iterations
    yield Flow(
      PERMUTE, ("stage",), "stages", whole_bytes=handovers * microbatch, launches=accumulation_steps * handovers
    )


def _forward_flows(spec: RunSpec, stack: StackWorkload) -> Iterator[Flow]:
  """Of one layer that has no backward pass, with elements for each token in place of bytes."""
  emb_dim = spec.config.model.emb_dim
  for axes in (stack.head_axes, _mlp_axes(stack)):
    yield _repeated(ALL_GATHER, axes, "activations", emb_dim, stack.period)
    yield _repeated(REDUCE_SCATTER, axes, "activations", emb_dim, stack.period)
  yield _token_exchanges(spec, stack, 2)
  yield from _delta_net_flows(spec, stack, 1)

  context_axes = spec.layout.requested_axes(QUERIES)[1]
  kind = PERMUTE if spec.config.mesh.context_parallel_strategy == "ring" else ALL_GATHER
  yield _repeated(kind, context_axes, "keys", stack.width("key_proj", "value_proj") * spec.layout.size(context_axes), 1)


def _second_models_flows(spec: RunSpec, workload: DeviceWorkload) -> Iterator[Flow]:
  """Those of the reference's or the teacher's forward pass."""
  second = workload.second
  if second is None:
    return
  accumulation_steps = spec.config.run.gradient_accumulation_steps
  layers_here = {stack.name: stack.depth / workload.stages for stack in second.stacks}
  pipeline = spec.pipeline
  for shard, count in _travelling_together(second.spec, second):
    weight = shard.weight
    uses = float(accumulation_steps)
    if pipeline and weight.stack and not pipeline.gathers_once:
      uses *= pipeline.iterations / pipeline.repeats
    launches = uses * count * (1 if weight.stacked_on is None else layers_here[weight.stack])
    yield Flow(ALL_GATHER, shard.storage_axes, "weights", uses * shard.travelling_itemsize * shard.gathered, launches)

  unit = accumulation_steps * workload.tokens(spec) * compute_itemsize(spec)
  for stack in second.stacks:
    layers = layers_here[stack.name]
    for flow in _forward_flows(second.spec, stack):
      launches = flow.launches * layers * accumulation_steps
      yield flow._replace(whole_bytes=flow.whole_bytes * layers * unit, launches=launches)


def _merged(spec: RunSpec, each: Iterable[Flow]) -> list[Flow]:
  """One flow for each kind, set of axes and purpose."""
  whole_bytes: dict[tuple[str, Axes, Purpose], float] = defaultdict(float)
  launches: dict[tuple[str, Axes, Purpose], float] = defaultdict(float)
  for flow in each:
    if flow.axes and flow.whole_bytes:
      key = (flow.kind, _in_mesh_order(spec.config.mesh.mesh_axes, flow.axes), flow.purpose)
      whole_bytes[key] += flow.whole_bytes
      launches[key] += flow.launches
  return [Flow(*key, whole_bytes=whole_bytes[key], launches=launches[key]) for key in whole_bytes]


@for_each_mesh(lambda spec: None)
def _travelling_together(spec: RunSpec, workload: DeviceWorkload) -> list[tuple[WeightShard, int]]:
  """The shards that take the same ways at the same times as one, with their number."""
  groups = defaultdict[object, list[WeightShard]](list)
  for shard in workload.shards:
    weight = shard.weight
    is_split_by_zero1 = shard.stored_with_zero1 < shard.stored
    ways = (shard.storage_axes, shard.replica_axes, is_split_by_zero1)
    groups[weight.stack, weight.trainable, shard.itemsize, *ways].append(shard)

  def summed(shards: list[WeightShard]) -> WeightShard:
    return replace(
      shards[0],
      stored=sum(shard.stored for shard in shards),
      stored_with_zero1=sum(shard.stored_with_zero1 for shard in shards),
      gathered=sum(shard.gathered for shard in shards),
      restacked=sum(shard.restacked for shard in shards),
    )

  return [(summed(shards), len(shards)) for shards in groups.values()]


@for_each_mesh(
  lambda spec: (spec.config.run.gradient_accumulation_steps, spec.config.mesh.shard_optimizer_over_data, spec.pipeline)
)
def _weight_flows(spec: RunSpec, workload: DeviceWorkload) -> list[Flow]:
  layers_here = {stack.name: stack.depth / workload.stages for stack in workload.stacks}
  each: list[Flow] = []
  for shard, count in _travelling_together(spec, workload):
    stack = shard.weight.stack
    layers = 1 if shard.weight.stacked_on is None else layers_here.get(stack, 1)
    for flow in _flows_of_weight(spec, shard, layers, workload.pipeline_of(spec, stack)):
      if flow.axes:
        each.append(flow._replace(launches=count * flow.launches))

  # Each look-up of multi-token prediction scatters a gradient of the embedding.
  of_look_up = [flow for flow in _flows_of_weight(spec, workload.embedding, 1, None) if flow.kind == REDUCE_SCATTER]
  each += of_look_up * (spec.predicted_tokens - 1)

  for kind, axes, whole_bytes, launches in orthogonalization(spec, workload).transfers:
    each.append(Flow(kind, axes, "momentum", whole_bytes, launches))
  return _merged(spec, each)


def flows(spec: RunSpec, workload: DeviceWorkload | None = None) -> list[Flow]:
  """One device's traffic in one step, with a flow for each kind, set of axes and purpose."""
  workload = workload or DeviceWorkload(spec)
  own = _weight_flows(spec, workload) + _merged(spec, _activation_flows(spec, workload))
  return _merged(spec, [*own, *_second_models_flows(spec, workload)]) if workload.second else own


def result_bytes(spec: RunSpec, flow: Flow) -> int:
  """The bytes of a flow's results, which is how a compiled program's collectives are counted."""
  return round(flow.whole_bytes / (spec.layout.size(flow.axes) if flow.kind == REDUCE_SCATTER else 1))


def compiled_bytes(spec: RunSpec, flow: Flow) -> int:
  """The bytes of the results of what the target's compiler makes of a flow.

  The TPU compiler makes a ring of permutes of an activation's reduce-scatter, to overlap it with its matmul. Without
  SparseCores it makes an all-reduce of a gradient's. Either way, the results add up to the whole array.
  """
  chip = spec.target.chip
  is_whole = chip and spec.target.platform == "tpu" and (flow.purpose == "activations" or not scatters(chip.name))
  return round(flow.whole_bytes) if is_whole else result_bytes(spec, flow)


def estimated_traffic(spec: RunSpec) -> list[Traffic]:
  """The flows as the report lists them, the largest first."""
  items = [
    Traffic(
      kind=flow.kind,
      axes=list(flow.axes),
      bytes=result_bytes(spec, flow),
      count=1,
      crosses_slices=any(spec.dcn[axis] > 1 for axis in flow.axes),
      layer=flow.purpose,
    )
    for flow in flows(spec)
  ]
  return sorted(items, key=lambda item: -item.bytes)
