"""The pipeline that a config asks for, and where its layers are stored."""

from collections.abc import Sequence
from dataclasses import replace

from MaxText.config import Config
from MaxText.model.abilities import StackInfo
from MaxText.model.layers.pipeline import STAGE, Pipeline
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import WeightInfo
from MaxText.system.errors import UsageError


def _in_patterns(blocks: int, period: int, cited: str) -> int:
  """The keys count blocks, but a pipeline moves whole patterns of them."""
  if blocks % period:
    raise UsageError(f"{cited} cuts through the model's pattern of {period} layers. Make it a multiple of {period}.")
  return blocks // period


def plan_pipeline(config: Config, stages: int, stack: StackInfo, rows: int, ways: int) -> Pipeline:
  """`stack` is the model's last run of like layers, and `ways` how many devices share a microbatch's rows."""
  keys = config.pipeline
  cite = config.cite
  period = stack.period
  layers = stack.depth
  if keys.pipeline_parallel_layers >= 0:
    layers = _in_patterns(keys.pipeline_parallel_layers, period, cite("pipeline_parallel_layers"))
  microbatches = stages if keys.num_pipeline_microbatches < 0 else keys.num_pipeline_microbatches

  per_stage = 1
  repeats = keys.num_pipeline_repeats
  if not config.is_auto("num_layers_per_pipeline_stage"):
    per_stage = _in_patterns(keys.num_layers_per_pipeline_stage, period, cite("num_layers_per_pipeline_stage"))
  elif repeats > 0 or microbatches % stages:
    per_stage = max(layers // (stages * max(repeats, 1)), 1)
  if repeats < 0:
    repeats = max(layers // (stages * per_stage), 1)

  kind = "like layers" if period == 1 else f"layers in whole patterns of {period}"
  if layers > stack.depth:
    raise UsageError(
      f"{cite('pipeline_parallel_layers')} is more than the {stack.depth * period} {kind} that the model ends with."
    )
  if period > 1 and stages > layers:
    raise UsageError(
      f"Each of the {stages} stages takes whole patterns of {period} layers, and there are only {layers} of those. "
      "Lower the stages."
    )
  if stages * per_stage * repeats > layers:
    raise UsageError(
      f"{stages} stages x {per_stage * period} layers x {repeats} repeats need "
      f"{stages * per_stage * repeats * period} {kind}, but there are {layers * period}. Lower the stages, "
      f"{cite('num_layers_per_pipeline_stage')} or {cite('num_pipeline_repeats')}."
    )
  if repeats > 1 and microbatches % stages:
    raise UsageError(
      f"With {repeats} repeats, {cite('num_pipeline_microbatches')} must be a multiple of the {stages} stages."
    )
  if rows % (microbatches * ways):
    raise UsageError(
      f"{cite('per_device_batch_size')} makes {rows} rows, which {microbatches} microbatches over {ways} devices "
      f"cannot share. Make them a multiple of {microbatches * ways}, or change {cite('num_pipeline_microbatches')}."
    )
  return Pipeline(
    stages=stages,
    per_stage=per_stage,
    repeats=repeats,
    microbatches=microbatches,
    gathers_once=keys.pipeline_fsdp_ag_once,
    scans_iterations=keys.scan_pipeline_iterations,
    scans_layers=keys.scan_layers_per_stage,
    remats_iterations=keys.set_remat_policy_on_pipeline_iterations,
    remats_layers=keys.set_remat_policy_on_layers_per_stage,
  )


def stored_over_stages(weights: Sequence[WeightInfo], layout: Layout) -> list[WeightInfo]:
  """A layer that no rule gives to a stage is cut up among them all, so that the stages still share the memory."""

  def stored(weight: WeightInfo) -> WeightInfo:
    dims = weight.dividing_axes(layout)
    at = weight.stacked_on
    if not weight.stack or "stage" in sum(dims, ()):
      return weight
    if at is not None and weight.shape[at] % layout.size(STAGE) == 0:
      return replace(weight, filled=(*dims[:at], dims[at] + STAGE, *dims[at + 1 :]))
    shape = [1 if dim == at else length for dim, length in enumerate(weight.shape)]
    return replace(weight, filled=layout.spread(dims, shape, "stage"))

  return [stored(weight) for weight in weights] if layout.sizes.get("stage", 1) > 1 else list(weights)
