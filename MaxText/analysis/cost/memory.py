"""A step's peak memory on one device, without compiling it. docs/planning.md gives the model and its fit."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from MaxText.analysis.cost.workload import LAYER_INPUT, MLP_INPUTS, DeviceWorkload, StackWorkload, has_experts
from MaxText.model.kernels.attention.choice import expected_form, workspace
from MaxText.model.kernels.attention.table import KERNELS
from MaxText.model.kernels.choice import LOSS_PIECE_TOKENS
from MaxText.model.kernels.exchange import SLACK
from MaxText.sharding.layout import QUERIES
from MaxText.training.setup.attention_kernel import may_use_cudnn
from MaxText.training.setup.run_spec import RunSpec


class LiveBuffers(NamedTuple):
  """A number for each kind of array that is held at the peak of a layer's backward pass."""

  hidden: float
  routed_hidden: float
  routed_rows: float
  attention: float
  residual: float
  weights: float
  expert_weights: float


# How many of each, by least squares against the TPU compiler: python -m end_to_end.fit_planner
ALIVE = LiveBuffers(
  hidden=3.8, routed_hidden=1.2, routed_rows=5.5, attention=0, residual=4.1, weights=1, expert_weights=1.5
)
# Times the named tensors, for what norms, rotations and activations leave.
_WITHOUT_REMAT = {"cpu": 2.5, "tpu": 2.5, "gpu": 4}
_SCORE_BYTES = 6  # of plain attention: each score in float32, and its probability in bfloat16
FLOAT32_BYTES = 4


class Footprint(NamedTuple):
  """Bytes of one device."""

  state: float  # weights and optimizer state
  peak: float
  offloaded: float  # activations, in each accumulation step
  on_host: float
  parts: dict[str, float]  # of the peak, by what they hold


@functools.cache  # a search asks for each weight of each plan
def _itemsize(dtype: str) -> int:
  return np.dtype(dtype).itemsize


def compute_itemsize(spec: RunSpec) -> int:
  return _itemsize(spec.config.compute.dtype)


def weight_itemsize(spec: RunSpec) -> int:
  return _itemsize(spec.config.compute.weight_dtype)


def _tokens_in_a_layer(spec: RunSpec, workload: DeviceWorkload) -> float:
  """The tokens that a layer works on at once."""
  tokens = workload.tokens(spec)
  return tokens / spec.pipeline.microbatches if spec.pipeline else tokens


def _optimizer_state(spec: RunSpec, workload: DeviceWorkload) -> float:
  if spec.config.mesh.shard_optimizer_over_data:
    return sum(shard.stored_with_zero1 * shard.optimizer_bytes_per_element for shard in workload.shards)
  return sum(shard.stored * shard.optimizer_bytes_per_element for shard in workload.shards)


def _gradients(spec: RunSpec, workload: DeviceWorkload) -> float:
  trained = [shard for shard in workload.shards if shard.weight.trainable]
  elements = sum(shard.stored for shard in trained)
  if not spec.pipeline:
    return compute_itemsize(spec) * elements
  # The pipeline's loop carries a sum of its layers' gradients, beside those of one iteration.
  return weight_itemsize(spec) * (elements + sum(shard.stored for shard in trained if shard.weight.stack))


def _cast_weights(spec: RunSpec, workload: DeviceWorkload) -> float:
  """The copy of all layers' weights that is made before their loop."""
  elements = sum(shard.stored for shard in workload.shards if shard.weight.stack)
  if spec.pipeline:
    return weight_itemsize(spec) * elements if spec.pipeline.repeats > 1 else 0
  return compute_itemsize(spec) * elements if compute_itemsize(spec) != weight_itemsize(spec) else 0


def _kept_width(workload: DeviceWorkload, names: Iterable[str]) -> float:
  """The elements of these tensors for each token, over one stage's layers."""
  in_order = sorted(names)  # so that the sum is rounded alike in every process
  return sum(stack.depth * stack.kept_width(name) for stack in workload.stacks for name in in_order) / workload.stages


def _cudnn_bytes(spec: RunSpec, workload: DeviceWorkload) -> tuple[float, float]:
  """A backward call's workspace, and the statistics that a stage's layers keep on the device for each token."""
  if not workload.stacks or not may_use_cudnn(spec.config, spec.target.platform):
    return 0, 0
  form = expected_form(spec.attention_shape)
  if form is None:
    return 0, 0

  statistics = 0.0
  if not spec.remat.enabled or "context" in spec.remat.on_device:
    heads = sum(
      stack.depth * block.count / spec.layout.size(stack.head_axes)
      for stack in workload.stacks
      for block in stack.heads
    )
    statistics = FLOAT32_BYTES * form.sequences * heads / workload.stages
  return workspace(form, spec.attention_shape), statistics


def _saved_activations(spec: RunSpec, workload: DeviceWorkload, statistics: float) -> tuple[float, float]:
  """What the forward pass leaves for the backward pass: on the device, and on the host."""
  remat = spec.remat
  if remat.enabled:
    width = _kept_width(workload, {*remat.on_device, LAYER_INPUT} - set(remat.on_host))
  else:
    everything = {name for stack in workload.stacks for name in stack.widths}
    width = _kept_width(workload, everything) * _WITHOUT_REMAT[spec.target.platform]

  tokens = workload.tokens(spec)
  itemsize = compute_itemsize(spec)
  on_device = itemsize * tokens * width + tokens * statistics
  on_host = itemsize * tokens * _kept_width(workload, remat.on_host)
  if not spec.pipeline:
    return on_device, on_host

  # The bubble's iterations keep as much as the others, and each keeps its result too.
  with_bubble = 1 / (1 - spec.pipeline.bubble)
  iterations = spec.pipeline.iterations
  results = itemsize * _tokens_in_a_layer(spec, workload) * iterations * workload.stacks[-1].width(LAYER_INPUT)
  return on_device * with_bubble + results, on_host * with_bubble


def _buffer_sizes(spec: RunSpec, workload: DeviceWorkload, stack: StackWorkload) -> LiveBuffers:
  """The elements of one array of each kind, in a layer of this stack."""
  config = spec.config
  tokens = _tokens_in_a_layer(spec, workload)
  blocks = max(len(stack.heads), 1)  # in a layer that has several, their backward passes come one after another

  slack = SLACK if stack.expert_axes else 1
  routed_rows = config.experts.num_experts_per_tok * config.model.emb_dim * slack if stack.routed_width else 0

  keys_and_values = stack.width("key_proj", "value_proj")
  if config.mesh.context_parallel_strategy != "ring":  # they are gathered over the whole sequence
    keys_and_values *= spec.layout.size(spec.layout.requested_axes(QUERIES)[1])

  layers_here = stack.depth / workload.stages
  gathered = [shard for shard in stack.shards if shard.storage_axes]
  return LiveBuffers(
    hidden=tokens * (stack.width(*MLP_INPUTS) - stack.routed_width) / blocks,
    routed_hidden=tokens * stack.routed_width * slack,
    routed_rows=tokens * routed_rows,
    attention=tokens * (stack.width("query_proj", "context") + keys_and_values),
    residual=tokens * config.model.emb_dim,
    weights=sum(shard.gathered for shard in gathered if not has_experts(shard.weight)) / layers_here,
    expert_weights=sum(shard.gathered for shard in gathered if has_experts(shard.weight)) / layers_here,
  )


def _attention_scores(spec: RunSpec, workload: DeviceWorkload) -> float:
  """The scores of a kernel that holds them whole."""
  config = spec.config
  kernel = KERNELS.get(config.compute.attention)
  if not (kernel and kernel.holds_scores):
    return 0
  heads = [block.count / spec.layout.size(stack.head_axes) for stack in workload.stacks for block in stack.heads]
  layers = 1 if spec.remat.enabled else config.model.num_layers
  tokens = _tokens_in_a_layer(spec, workload)
  return _SCORE_BYTES * layers * max(heads, default=0) * tokens * config.data.max_target_length


def _backward_pass(spec: RunSpec, workload: DeviceWorkload, alive: LiveBuffers) -> float:
  """The working set of the layer that needs the most."""
  elements = max((np.dot(alive, _buffer_sizes(spec, workload, stack)) for stack in workload.stacks), default=0)
  return compute_itemsize(spec) * elements


def _table_bytes(spec: RunSpec, workload: DeviceWorkload, role: str) -> float:
  """The gathered `embedding` or `head`, with its gradient in float32 unless it is frozen."""
  own = [shard for shard in workload.outside_stacks if shard.weight.role == role]
  is_trained = any(shard.weight.trainable for shard in own or [workload.table])  # a tied head has no weight of its own
  return (compute_itemsize(spec) + (FLOAT32_BYTES if is_trained else 0)) * workload.table.gathered


def _loss(spec: RunSpec, workload: DeviceWorkload) -> float:
  """The head, one piece of the logits, and three arrays of hidden states."""
  tokens = workload.tokens(spec) / workload.stages
  pieces = max(spec.config.compute.num_vocab_tiling, tokens / LOSS_PIECE_TOKENS)
  logits = FLOAT32_BYTES * tokens / pieces * workload.table.gathered / workload.emb_dim
  return _table_bytes(spec, workload, "head") + logits + 3 * compute_itemsize(spec) * tokens * workload.emb_dim


def footprint(spec: RunSpec, workload: DeviceWorkload, alive: LiveBuffers = ALIVE) -> Footprint:
  """The peak is what is held throughout, and the largest of a step's four phases."""
  weights = weight_itemsize(spec) * sum(shard.stored for shard in workload.shards)
  optimizer = _optimizer_state(spec, workload)
  optimizer_on_host = optimizer if spec.offloads_optimizer else 0
  accumulated = 0.0
  if spec.config.run.gradient_accumulation_steps > 1:
    accumulated = FLOAT32_BYTES * sum(shard.stored for shard in workload.shards if shard.weight.trainable)
  held = {"weights": weights, "optimizer state": optimizer - optimizer_on_host, "accumulated gradients": accumulated}

  cudnn_workspace, statistics = _cudnn_bytes(spec, workload)
  saved, offloaded = _saved_activations(spec, workload, statistics)
  layer = _backward_pass(spec, workload, alive) + cudnn_workspace + _attention_scores(spec, workload)
  forward = {"weights cast for compute": _cast_weights(spec, workload), "saved activations": saved}
  gradients = {"gradients": _gradients(spec, workload)}
  phases = (
    forward | {"loss": _loss(spec, workload)},
    forward | gradients | {"a layer's backward pass": layer},
    gradients | {"the embedding's gradient": _table_bytes(spec, workload, "embedding")},
    gradients | {"optimizer state, fetched": optimizer_on_host},
  )

  parts = held | max(phases, key=lambda phase: sum(phase.values()))
  return Footprint(
    state=weights + held["optimizer state"],
    peak=sum(parts.values()),
    offloaded=offloaded,
    on_host=offloaded + optimizer_on_host,
    parts=parts,
  )
