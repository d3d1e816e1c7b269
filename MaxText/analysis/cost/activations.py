"""The bytes of activations on one device: the traced arrays, and the workspaces of the kernels that the trace hides."""

from typing import NamedTuple

import numpy as np

from MaxText.analysis.cost.workload import FLOAT32_BYTES, DeviceWorkload, StackWorkload, compute_itemsize, for_each_mesh
from MaxText.model.kernels.attention.choice import expected_form, workspace
from MaxText.model.kernels.choice import LOSS_PIECE_TOKENS
from MaxText.model.layers.pipeline import Pipeline
from MaxText.model.layers.remat import LAYER_INPUT
from MaxText.sharding.layout import QUERIES
from MaxText.training.setup.attention_kernel import may_use_cudnn
from MaxText.training.setup.run_spec import RunSpec

_Moments = list[list[float]]  # for each that may be the largest: the bytes for each token, and those for any batch


class _Sizes(NamedTuple):
  """The memory of a `PartCosts`, on one mesh."""

  stack: str
  saved: _Moments
  saved_input: _Moments
  offloaded: _Moments
  recomputed: _Moments
  working: _Moments
  in_attention: _Moments
  forward_only: _Moments
  around_stacks: _Moments


class Layer(NamedTuple):
  """The most that is held within a layer's backward pass, or within that of a pipeline's stage."""

  stack: str
  traced: float
  in_attention: float  # while the attention kernel needs its workspace
  recomputed: float  # the part of it that the recomputation leaves
  gathered_input: float  # one matmul's input, if it has to be gathered from the devices that split it


class Activations(NamedTuple):
  saved: float  # from the forward pass to the backward pass
  offloaded: float  # the same, on the host
  layers: list[Layer]
  outside_stacks: float  # the most that the rest of the model and a user's objective hold
  workspace: float  # of attention's backward call


@for_each_mesh(lambda spec: spec.remat)
def _sizes(spec: RunSpec, workload: DeviceWorkload) -> list[_Sizes]:
  def on_a_device(traced: np.ndarray) -> _Moments:
    return (traced @ workload.shares).reshape(-1, 2).tolist()

  names = _Sizes._fields[1:]
  return [_Sizes(part.stack, *(on_a_device(getattr(part, name)) for name in names)) for part in workload.parts(spec)]


def _most(moments: _Moments, tokens: float) -> float:
  return max([per_token * tokens + fixed for per_token, fixed in moments])


def _tokens_in_a_layer(spec: RunSpec, workload: DeviceWorkload) -> float:
  tokens = workload.tokens(spec)
  return tokens / spec.pipeline.microbatches if spec.pipeline else tokens


@for_each_mesh(lambda spec: (spec.config.run.per_device_batch_size, spec.pipeline))
def _attention_workspace(spec: RunSpec, workload: DeviceWorkload) -> float:
  """cuDNN's, and under context parallelism the whole sequence's keys and values with their gradients."""
  if not spec.info.attention_heads:
    return 0
  form = expected_form(spec.attention_shape) if may_use_cudnn(spec.config, spec.target.platform) else None
  size = workspace(form, spec.attention_shape) if form else 0.0

  shards = spec.layout.size(spec.layout.requested_axes(QUERIES)[1])
  if shards > 1 and spec.config.mesh.context_parallel_strategy != "ring":
    widths = [stack.width("key_proj", "value_proj") / max(len(stack.heads), 1) for stack in workload.stacks]
    size += 2 * shards * max(widths, default=0) * _tokens_in_a_layer(spec, workload) * compute_itemsize(spec)
  return size


def _recomputes_one_by_one(pipeline: Pipeline, stack: StackWorkload) -> bool:
  """Or else a stage recomputes all of its layers before the first backward pass."""
  return pipeline.remats_layers or stack.period > 1


def _layer(spec: RunSpec, workload: DeviceWorkload, sizes: _Sizes) -> Layer:
  pipeline = workload.pipeline_of(spec, sizes.stack)
  tokens = _tokens_in_a_layer(spec, workload) if pipeline else workload.tokens(spec) / workload.stages
  is_split = bool(workload.residual_axes)
  gathered_input = tokens * workload.emb_dim * compute_itemsize(spec) if is_split else 0

  earlier = 0.0
  if pipeline and not _recomputes_one_by_one(pipeline, workload.stack(sizes.stack)):
    earlier = (pipeline.per_stage - 1) * (_most(sizes.recomputed, tokens) + 2 * gathered_input)
  return Layer(
    stack=sizes.stack,
    traced=_most(sizes.working, tokens) + earlier,
    in_attention=_most(sizes.in_attention, tokens) + earlier,
    recomputed=_most(sizes.recomputed, tokens),
    gathered_input=gathered_input,
  )


def _kept(spec: RunSpec, workload: DeviceWorkload, sizes: _Sizes) -> tuple[float, float]:
  """What one run of a stack leaves of this block for the backward pass: on the device, and on the host."""
  stack = workload.stack(sizes.stack)
  pipeline = workload.pipeline_of(spec, sizes.stack)
  if not pipeline:
    tokens = workload.tokens(spec) / workload.stages
    return stack.depth * _most(sizes.saved, tokens), stack.depth * _most(sizes.offloaded, tokens)

  # The bubble's iterations keep as much as the others.
  tokens = _tokens_in_a_layer(spec, workload)
  on_device = pipeline.per_stage * _most(sizes.saved, tokens)
  keeps_only_stages_input = spec.remat.recomputes(LAYER_INPUT) and pipeline.remats_iterations and stack.period == 1
  if keeps_only_stages_input:
    on_device -= (pipeline.per_stage - 1) * _most(sizes.saved_input, tokens)

  # Each iteration's result is kept too, and with repeats a mask of its size that says where new microbatches enter.
  elements = tokens * workload.emb_dim / spec.layout.size(workload.residual_axes)
  on_device += elements * (compute_itemsize(spec) + 1) / stack.period
  return pipeline.iterations * on_device, pipeline.iterations * pipeline.per_stage * _most(sizes.offloaded, tokens)


def _of_predictions_ahead(spec: RunSpec, workload: DeviceWorkload) -> float:
  """What multi-token prediction holds during the loss, besides its traced arrays.

  Each look-up has a whole gradient of the embedding, in float32. Under distillation its loss is a kernel of its own,
  which the compiler may run beside the other, with a gradient of the head and a piece of logits.
  """
  if spec.predicted_tokens == 1:
    return 0
  embedding = workload.embedding
  held = (spec.predicted_tokens - 1) * FLOAT32_BYTES * embedding.gathered if embedding.weight.trainable else 0
  if spec.teacher:
    logits = min(workload.tokens(spec), LOSS_PIECE_TOKENS) * workload.head.gathered / workload.emb_dim
    held += (FLOAT32_BYTES + compute_itemsize(spec)) * (workload.head.gathered + logits)
  return held


def activations(spec: RunSpec, workload: DeviceWorkload) -> Activations:
  """Of one accumulation step."""
  outside, *layers = _sizes(spec, workload)
  tokens = workload.tokens(spec) / workload.stages
  kept = [_kept(spec, workload, sizes) for sizes in layers]
  around = _most(outside.around_stacks, tokens)
  shared = sum(_most(sizes.around_stacks, tokens) for sizes in layers)
  attention_workspace = _attention_workspace(spec, workload)

  most_outside = _most(outside.working, tokens)
  if not layers:
    most_outside = max(most_outside, _most(outside.in_attention, tokens) + attention_workspace)
  return Activations(
    saved=sum(on_device for on_device, _ in kept) + around + shared,
    offloaded=sum(on_host for _, on_host in kept),
    layers=[_layer(spec, workload, sizes) for sizes in layers],
    outside_stacks=most_outside - around + _of_predictions_ahead(spec, workload),
    workspace=attention_workspace,
  )


def evaluation_activations(spec: RunSpec, workload: DeviceWorkload, tokens: float) -> float:
  """The most that a forward pass over so many of a device's tokens holds."""
  outside, *layers = _sizes(spec, workload)
  return _most(outside.forward_only, tokens) + max((_most(sizes.forward_only, tokens) for sizes in layers), default=0)
