"""A step's peak memory on one device, without compiling it. docs/planning.md gives the model and its fit."""

from typing import NamedTuple

from MaxText.analysis.cost.activations import Activations, Layer, activations, evaluation_activations
from MaxText.analysis.cost.workload import FLOAT32_BYTES, DeviceWorkload, compute_itemsize, weight_itemsize
from MaxText.model.kernels.choice import LOSS_PIECE_TOKENS
from MaxText.training.objectives import NextToken
from MaxText.training.setup.run_spec import RunSpec


class LiveBuffers(NamedTuple):
  """What a compiler holds at the peak of a layer's backward pass, as multiples of what the trace and the mesh give."""

  activations: float  # the traced working set
  gathered_inputs: float  # a matmul's input, where the residual stream is split
  weights: float  # a layer's gathered weights: those in use, those on their way, and their gradients
  expert_weights: float  # the same for experts
  stacked_weights: float  # a copy of all layers' weights, in the type or the layout that the loop reads
  stacked_experts: float  # the same for experts


# By least squares against each compiler's peaks: python -m end_to_end.fit_planner memory
ALIVE = {
  "tpu": LiveBuffers(1, 2, 1, 1.5, 0.5, 0.5),
  "gpu": LiveBuffers(1.1, 3, 2.5, 2, 0.35, 1),
}


class Footprint(NamedTuple):
  """Bytes of one device."""

  state: float  # weights and optimizer state
  peak: float
  offloaded: float  # activations, in each accumulation step
  offloaded_state: float
  on_host: float  # both of those, and the copy of the state from which a checkpoint is written
  parts: dict[str, float]  # of the peak, by what they hold


def _gradients(spec: RunSpec, workload: DeviceWorkload) -> float:
  totals = workload.totals
  if not spec.pipeline:
    return compute_itemsize(spec) * totals.trained
  return weight_itemsize(spec) * totals.trained


def _weight_copies(spec: RunSpec, workload: DeviceWorkload, alive: LiveBuffers) -> float:
  """Made of all layers' weights before their loop."""
  totals = workload.totals
  if spec.pipeline:
    return weight_itemsize(spec) * (totals.stacked + totals.stacked_experts) if spec.pipeline.repeats > 1 else 0
  return weight_itemsize(spec) * (alive.stacked_weights * totals.stacked + alive.stacked_experts * totals.stacked_experts)


def _layer_weights(spec: RunSpec, workload: DeviceWorkload, name: str, alive: LiveBuffers) -> float:
  stack = workload.stack(name)
  elements = alive.weights * stack.gathered + alive.expert_weights * stack.gathered_experts
  if pipeline := workload.pipeline_of(spec, name):
    elements += (pipeline.per_stage - 1) * (stack.gathered + stack.gathered_experts)
  return compute_itemsize(spec) * elements


def _backward_pass(
  spec: RunSpec, workload: DeviceWorkload, held: Activations, layer: Layer, alive: LiveBuffers
) -> float:
  arrays = max(alive.activations * layer.traced, alive.activations * layer.in_attention + held.workspace)
  return arrays + alive.gathered_inputs * layer.gathered_input + _layer_weights(spec, workload, layer.stack, alive)


def _table_bytes(spec: RunSpec, workload: DeviceWorkload, is_trained: bool) -> float:
  """The gathered embedding or head, with its gradient in float32 unless it is frozen."""
  return (compute_itemsize(spec) + (FLOAT32_BYTES if is_trained else 0)) * workload.table.gathered


def _loss(spec: RunSpec, workload: DeviceWorkload, tokens: float, is_trained: bool) -> float:
  """The head, and one piece of the fused kernel's logits. A user's objective has its logits in the trace."""
  table = _table_bytes(spec, workload, is_trained)
  if not isinstance(spec.objective, NextToken):
    return table
  pieces = max(spec.config.compute.num_vocab_tiling, tokens / LOSS_PIECE_TOKENS)
  return table + FLOAT32_BYTES * tokens / pieces * workload.table.gathered / workload.emb_dim


def _evaluation(spec: RunSpec, workload: DeviceWorkload) -> float:
  """Beside the state. Without a batch size of its own it needs less than training."""
  run = spec.config.run
  if run.eval_interval <= 0 or not run.eval_per_device_batch_size:
    return 0
  tokens = workload.tokens(spec) * run.eval_per_device_batch_size / run.per_device_batch_size / workload.stages
  return evaluation_activations(spec, workload, tokens) + _loss(spec, workload, tokens, is_trained=False)


def _phases(spec: RunSpec, workload: DeviceWorkload, held: Activations, alive: LiveBuffers) -> list[dict[str, float]]:
  """What a training step holds beside the state, at each moment that may be its peak."""
  totals = workload.totals
  tokens = workload.tokens(spec) / workload.stages
  layer = max((_backward_pass(spec, workload, held, layer, alive) for layer in held.layers), default=0)
  loss = _loss(spec, workload, tokens, workload.head.weight.trainable)
  forward = {"copies of the weights": _weight_copies(spec, workload, alive), "saved activations": held.saved}
  gradients = {"gradients": _gradients(spec, workload)}

  if not spec.stacks:  # nothing is recomputed, so the gathered weights are kept for the backward pass too
    forward["copies of the weights"] = compute_itemsize(spec) * (totals.gathered - workload.table.gathered)
    return [forward | gradients | {"saved activations": held.outside_stacks, "loss": loss}]

  return [
    forward | {"loss": loss + held.outside_stacks},
    forward | gradients | {"a layer's backward pass": layer},
    gradients | {"the embedding's gradient": _table_bytes(spec, workload, workload.embedding.weight.trainable)},
  ]


def _saved_to_host(spec: RunSpec, workload: DeviceWorkload, state: float) -> float:
  """A checkpoint is written from a copy on the hosts, to which replicas each give a part."""
  if not spec.config.checkpoints.enable_checkpointing:
    return 0
  return state * workload.totals.whole / (workload.totals.stored * spec.target.devices)


def footprint(spec: RunSpec, workload: DeviceWorkload, alive: LiveBuffers | None = None) -> Footprint:
  """The peak is the state, and the most that any phase of training or evaluation holds beside it."""
  alive = alive or ALIVE.get(spec.target.platform, ALIVE["gpu"])
  totals = workload.totals
  weights = weight_itemsize(spec) * totals.stored
  is_zero1 = spec.config.mesh.shard_optimizer_over_data
  optimizer = totals.optimizer_bytes_with_zero1 if is_zero1 else totals.optimizer_bytes
  offloaded_state = optimizer if spec.offloads_optimizer else 0
  state = {"weights": weights, "optimizer state": optimizer - offloaded_state}

  held = activations(spec, workload)
  accumulates = spec.config.run.gradient_accumulation_steps > 1
  accumulated = {"accumulated gradients": FLOAT32_BYTES * totals.trained if accumulates else 0}
  phases = [accumulated | phase for phase in _phases(spec, workload, held, alive)]
  phases.append(accumulated | {"gradients": _gradients(spec, workload), "optimizer state, fetched": offloaded_state})
  phases.append({"evaluation": _evaluation(spec, workload)})

  parts = state | max(phases, key=lambda phase: sum(phase.values()))
  return Footprint(
    state=sum(state.values()),
    peak=sum(parts.values()),
    offloaded=held.offloaded,
    offloaded_state=offloaded_state,
    on_host=held.offloaded + offloaded_state + _saved_to_host(spec, workload, weights + totals.optimizer_bytes),
    parts=parts,
  )
