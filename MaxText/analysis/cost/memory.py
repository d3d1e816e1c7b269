"""A step's peak memory on one device, without compiling it. docs/planning.md gives the model and its fit."""

from typing import NamedTuple

import numpy as np

from MaxText.analysis.cost.workload import DeviceWorkload, StackWorkload
from MaxText.model.kernels.attention.choice import expected_form, workspace
from MaxText.model.kernels.choice import LOSS_PIECE_TOKENS
from MaxText.model.kernels.exchange import SLACK
from MaxText.model.layers.remat import Remat
from MaxText.sharding.layout import QUERIES
from MaxText.training.optimizers import state_bytes_per_element
from MaxText.training.setup.attention_kernel import may_use_cudnn
from MaxText.training.setup.run_spec import RunSpec


class LiveBuffers(NamedTuple):
  """How many arrays of each size are held at the peak of a layer's backward pass."""

  hidden: float
  routed_hidden: float
  routed_rows: float
  attention: float
  residual: float
  weights: float
  expert_weights: float


# By least squares against the TPU compiler: python -m end_to_end.fit_planner
ALIVE = LiveBuffers(
  hidden=3.8, routed_hidden=1.2, routed_rows=5.5, attention=0, residual=4.1, weights=1, expert_weights=1.5
)
# Times the named tensors, for what norms, rotations and activations leave.
_WITHOUT_REMAT = {"cpu": 2.5, "tpu": 2.5, "gpu": 4}
_SCORE_BYTES = 6  # of plain attention: each score in float32, and its probability in bfloat16


class Footprint(NamedTuple):
  state: float  # weights and optimizer
  peak: float
  offloaded: float  # activations, in each pass
  on_host: float
  parts: dict[str, float]  # of the peak, by what they hold


def _layer_arrays(spec: RunSpec, share: DeviceWorkload, layers: StackWorkload, tokens: float) -> LiveBuffers:
  """The elements of one of each."""
  emb, widths, layout = spec.config.model.emb_dim, layers.widths, spec.layout
  slack = SLACK if layers.owners else 1
  rows = spec.config.experts.num_experts_per_tok * emb * slack if layers.routed else 0
  gathers = (
    layout.size(layout.requested_axes(QUERIES)[1]) if spec.config.mesh.context_parallel_strategy != "ring" else 1
  )
  keys_and_values = (widths.get("key_proj", 0) + widths.get("value_proj", 0)) * gathers
  depth = layers.depth / (share.stages if "stage" in spec.layout.sizes else 1)
  dense, experts = (
    sum(part.gathered for part in layers.parts if part.stored and ("exp" in part.weight.logical_axes) == are) / depth
    for are in (False, True)
  )
  blocks = max(len(layers.heads), 1)  # in a layer that has several, their backward passes come one after another
  return LiveBuffers(
    hidden=tokens * (widths.get("mlpwi_0", 0) + widths.get("mlpwi_1", 0) - layers.routed) / blocks,
    routed_hidden=tokens * layers.routed * slack,
    routed_rows=tokens * rows,
    attention=tokens * (widths.get("query_proj", 0) + widths.get("context", 0) + keys_and_values),
    residual=tokens * emb,
    weights=dense,
    expert_weights=experts,
  )


def _kept(share: DeviceWorkload, remat: Remat, platform: str) -> tuple[float, float]:
  """Elements for each token over a stage's layers: on the device, and on the host."""
  everything = {name for layers in share.stacks for name in layers.widths}
  on_device = {*remat.on_device, "decoder_layer_input"} - set(remat.on_host) if remat.enabled else everything
  device, host = (
    sum(layers.depth * layers.keeps(name) for layers in share.stacks for name in sorted(names)) / share.stages
    for names in (on_device, remat.on_host)
  )
  return device * (1 if remat.enabled else _WITHOUT_REMAT[platform]), host


def _for_cudnn(spec: RunSpec, share: DeviceWorkload) -> tuple[float, float]:
  """Bytes: a backward call's workspace, and the statistics that a stage's layers keep on the device for each token."""
  form = expected_form(spec.attention_shape) if may_use_cudnn(spec.config, spec.target.platform) else None
  if form is None:
    return 0, 0
  heads = sum(run.depth * one.count / spec.layout.size(run.head_axes) for run in share.stacks for one in run.heads)
  are_kept = not spec.remat.enabled or "context" in spec.remat.on_device
  return workspace(form, spec.attention_shape), 4 * form.sequences * heads / share.stages * are_kept


def footprint(spec: RunSpec, share: DeviceWorkload, alive: LiveBuffers | None = None) -> Footprint:
  config, tokens, pipeline = spec.config, share.tokens(spec), spec.pipeline
  narrow, wide = np.dtype(config.compute.dtype).itemsize, np.dtype(config.compute.weight_dtype).itemsize
  shards, stacked = (sum(part.shard for part in share.parts if part.stack or every) for every in (True, False))
  moments = sum(part.moment_shard for part in share.parts) if config.mesh.shard_optimizer_over_data else shards
  moments *= state_bytes_per_element(config)
  state = shards * wide + moments * (not spec.offloads_optimizer)
  summed = 4 * shards * (config.run.gradient_accumulation_steps > 1)
  gradients, casts = narrow * shards, narrow * stacked * (narrow != wide)

  kept, offloaded = (narrow * tokens * elements for elements in _kept(share, spec.remat, spec.target.platform))
  cudnn_workspace, statistics = _for_cudnn(spec, share)
  kept += tokens * statistics
  in_layer = tokens
  if pipeline:  # the bubble's iterations keep as much as the others, and each keeps its result too
    in_layer, more = tokens / pipeline.microbatches, 1 / (1 - pipeline.bubble)
    kept = kept * more + narrow * in_layer * pipeline.iterations * share.stacks[-1].widths["decoder_layer_input"]
    offloaded, gradients, casts = (
      offloaded * more,
      wide * shards + wide * stacked,
      wide * stacked * (pipeline.repeats > 1),
    )
  layer = narrow * max(np.dot(alive or ALIVE, _layer_arrays(spec, share, run, in_layer)) for run in share.stacks)
  layer += cudnn_workspace
  if config.compute.attention == "dot_product":
    heads = max((one.count / spec.layout.size(run.head_axes) for run in share.stacks for one in run.heads), default=0)
    held = 1 if spec.remat.enabled else config.model.num_layers
    layer += _SCORE_BYTES * held * heads * in_layer * config.data.max_target_length

  table = max(share.ends, key=lambda part: part.gathered)
  pieces = max(config.compute.num_vocab_tiling, tokens / share.stages / LOSS_PIECE_TOKENS)
  logits = 4 * tokens / share.stages / pieces * table.gathered / config.model.emb_dim
  loss = (4 + narrow) * table.gathered + logits + 3 * narrow * tokens / share.stages * config.model.emb_dim
  forward = {"weights cast for compute": casts, "saved activations": kept}
  phases = (
    forward | {"loss": loss},
    forward | {"gradients": gradients, "a layer's backward pass": layer},
    {"gradients": gradients, "the embedding's gradient": (4 + narrow) * table.gathered},
    {"gradients": gradients, "optimizer state, fetched": moments * spec.offloads_optimizer},
  )
  parts = {"weights": shards * wide, "optimizer state": state - shards * wide, "accumulated gradients": summed}
  parts |= max(phases, key=lambda phase: sum(phase.values()))
  return Footprint(state, sum(parts.values()), offloaded, offloaded + moments * spec.offloads_optimizer, parts)
