"""The least traffic that a plan needs, worked out without compiling. docs/parallelism.md derives it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from MaxText.analysis.cost.workload import DeviceWorkload, StackWorkload
from MaxText.sharding.layout import QUERIES
from MaxText.sharding.report_schema import Traffic
from MaxText.sharding.rules import Axes, within
from MaxText.system.hardware.compiler_options import scatters
from MaxText.training.setup.run_spec import RunSpec

GATHER, SCATTER, SUM, EXCHANGE, PASS = "all-gather", "reduce-scatter", "all-reduce", "all-to-all", "collective-permute"


class Flow(NamedTuple):
  kind: str
  axes: Axes
  purpose: str  # weights, gradients, activations, keys or tokens
  whole_bytes: float  # on one device in one step: what is gathered, summed or exchanged
  launches: float  # of collectives, each of which pays the network's latency


def _weight_flows(spec: RunSpec, share: DeviceWorkload) -> Iterator[Flow]:
  config, pipeline, passes = spec.config, spec.pipeline, spec.config.run.gradient_accumulation_steps
  narrow, wide = np.dtype(config.compute.dtype).itemsize, np.dtype(config.compute.weight_dtype).itemsize
  depths = {part.stack: layers.depth / share.stages for layers in share.stacks for part in layers.parts}
  for part in share.parts:
    is_piped = pipeline and part.stack == share.stacks[-1].parts[0].stack
    # The embedding and the output projection are gathered once; a layer's weights again for the backward pass.
    gathers, sums = passes * (2.0 if part.stack else 1.0), float(passes)
    if pipeline and is_piped and not pipeline.gathers_once:
      gathers, sums = (times * pipeline.iterations / pipeline.repeats for times in (gathers, sums))
    if pipeline and is_piped and pipeline.repeats > 1:
      yield Flow(EXCHANGE, ("stage",), "weights", 2 * (1 + passes) * wide * part.shard, 4)
    layers = 1 if part.weight.stacked_on is None else depths[part.stack]
    yield Flow(GATHER, part.stored, "weights", gathers * narrow * part.gathered, gathers * layers)
    yield Flow(SCATTER, part.stored, "gradients", sums * narrow * part.gathered, sums * layers)
    # Replicas add up their own passes first, in float32.
    yield Flow(SUM, part.copies, "gradients", (narrow if passes == 1 else 4) * part.shard, layers if passes == 1 else 1)
    if config.mesh.shard_optimizer_over_data and part.moment_shard < part.shard:
      yield Flow(GATHER, ("data",), "weights", wide * part.shard, 1)


def _layer_flows(spec: RunSpec, share: DeviceWorkload, layers: StackWorkload) -> Iterator[Flow]:
  """In one layer, with elements for each token in place of bytes."""
  remat, emb, widths = spec.remat, spec.config.model.emb_dim, layers.widths

  def flow(kind: str, axes: Axes, purpose: str, width: float, count: int) -> Flow:
    return Flow(kind, axes, purpose, count * width, count)

  # Each branch gathers its input and scatters its result; the backward pass does the reverse. Its weights' gradients
  # need the input again, and recomputation stops short of a layer's last sum.
  attends = layers.head_axes if layers.heads else ()
  latent = widths.get("mla_q", 0) + widths.get("mla_kv", 0)
  resums = remat.recomputes("out_proj")
  yield flow(GATHER, attends, "activations", emb, 1 if widths.get("mla_q") else 3)
  yield flow(SCATTER, attends, "activations", emb, (1 if widths.get("mla_q") else 2) + resums)
  yield flow(SUM, attends, "activations", latent, 2 + remat.recomputes("mla_kv"))
  # The sequence axis trades a row's tokens for heads before attention, and back after it.
  traded = sum(widths.get(name, 0) for name in ("query_proj", "key_proj", "value_proj", "context"))
  yield flow(
    EXCHANGE, within(spec.layout.requested_axes(QUERIES)[2], share.token_axes), "activations", traded, 2 + remat.enabled
  )
  mlp = next((part.parallel for part in layers.parts if part.result == "mlpwo"), ())
  yield flow(GATHER, mlp, "activations", emb, 3)
  yield flow(SCATTER, mlp, "activations", emb, 2)
  # Out and back, and the same for gradients; rows go out a third time to be recomputed.
  yield flow(EXCHANGE, layers.owners, "tokens", spec.config.experts.num_experts_per_tok * emb, 5)
  context = spec.layout.requested_axes(QUERIES)[1]
  row = (widths.get("key_proj", 0) + widths.get("value_proj", 0)) * spec.layout.size(context)
  is_ring = spec.config.mesh.context_parallel_strategy == "ring"
  yield flow(PASS if is_ring else GATHER, context, "keys", row, 2 + (is_ring and remat.recomputes("context")))
  yield flow(PASS if is_ring else SCATTER, context, "keys", row, 1)


def _activation_flows(spec: RunSpec, share: DeviceWorkload) -> Iterator[Flow]:
  config, pipeline, passes = spec.config, spec.pipeline, spec.config.run.gradient_accumulation_steps
  each = passes * share.tokens(spec) * np.dtype(config.compute.dtype).itemsize / share.stages
  for layers in share.stacks:
    piped = pipeline if layers is share.stacks[-1] else None
    times = layers.depth * each / (1 - piped.bubble if piped else 1)
    count = passes * (piped.iterations * piped.per_stage if piped else layers.depth)
    for flow in _layer_flows(spec, share, layers):
      yield flow._replace(whole_bytes=flow.whole_bytes * times, launches=flow.launches * count)
  vocab = max(share.ends, key=lambda part: part.gathered).parallel
  yield Flow(GATHER, vocab, "activations", 2 * each * config.model.emb_dim, 2 * passes)
  yield Flow(SCATTER, vocab, "activations", 2 * each * config.model.emb_dim, 2 * passes)
  if pipeline:
    microbatch = each * share.stages / pipeline.microbatches * share.stacks[-1].widths["decoder_layer_input"]
    yield Flow(PASS, ("stage",), "stages", 2 * pipeline.iterations * microbatch, 2 * passes * pipeline.iterations)


def flows(spec: RunSpec, share: DeviceWorkload | None = None) -> list[Flow]:
  share, totals = share or DeviceWorkload(spec), dict[tuple[str, Axes, str], tuple[float, float]]()
  for kind, axes, purpose, whole, count in (*_weight_flows(spec, share), *_activation_flows(spec, share)):
    if axes and whole:
      earlier = totals.get(key := (kind, within(tuple(spec.ici), axes), purpose), (0, 0))
      totals[key] = earlier[0] + whole, earlier[1] + count
  return [Flow(*key, *sums) for key, sums in totals.items()]


def result_bytes(spec: RunSpec, flow: Flow) -> int:
  """As a compiled program's collectives are counted."""
  return round(flow.whole_bytes / (spec.layout.size(flow.axes) if flow.kind == SCATTER else 1))


def compiled_bytes(spec: RunSpec, flow: Flow) -> int:
  """The TPU compiler makes a ring of permutes of an activation's reduce-scatter, to overlap it with its matmul.
  Without SparseCores it makes an all-reduce of a gradient's. Either way, the results add up to the whole array.
  """
  chip = spec.target.chip
  is_whole = chip and spec.target.platform == "tpu" and (flow.purpose == "activations" or not scatters(chip.name))
  return round(flow.whole_bytes) if is_whole else result_bytes(spec, flow)


def estimated_traffic(spec: RunSpec) -> list[Traffic]:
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
