"""The least traffic that a plan needs, worked out without compiling, and the least time that it takes."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from MaxText.program.plan import Plan
from MaxText.report.schema import Traffic
from MaxText.sharding.layout import HIDDEN, QUERIES
from MaxText.sharding.rules import Axes, within, without


class Flow(NamedTuple):
  kind: str
  axes: Axes
  purpose: str  # weights, gradients, activations or tokens
  whole_bytes: float  # on one device in one step: what is gathered, summed or exchanged


def _weight_flows(plan: Plan, batch: Axes) -> Iterator[Flow]:
  layout, passes = plan.layout, plan.config.run.gradient_accumulation_steps
  itemsize = np.dtype(plan.config.compute.dtype).itemsize
  for weight in plan.weights:
    dims = weight.axes(layout)
    stored = within(sum((axes for name, axes in zip(weight.logical_axes, dims) if name != "exp"), ()), batch)
    shard = weight.size * itemsize / layout.size(sum(dims, ()))
    # The embedding and the output projection are gathered once; a layer's weights again for the backward pass.
    gathers = 1 if "vocab" in weight.logical_axes else 2
    yield Flow("all-gather", stored, "weights", gathers * passes * shard * layout.size(stored))
    yield Flow("reduce-scatter", stored, "gradients", passes * shard * layout.size(stored))
    yield Flow("all-reduce", without(batch, sum(dims, ())), "gradients", shard)


def _activation_flows(plan: Plan, batch: Axes) -> Iterator[Flow]:
  config, layout, model = plan.config, plan.layout, plan.config.model
  tokens = plan.global_batch * config.data.max_target_length / layout.size(batch)
  tokens /= layout.sizes.get("stage", 1)  # each passes a stage's share of the layers
  residual = tokens * model.emb_dim * np.dtype(config.compute.dtype).itemsize
  again, blocks = config.remat.remat_policy == "full", len(plan.model.decoder.attention_heads()) or model.num_layers
  for names, resummed in ((QUERIES, again), (HIDDEN, False)):  # recomputation stops short of a layer's last sum
    axes = without(layout.wanted(names)[2], batch)
    yield Flow("all-gather", axes, "activations", (2 + again) * blocks * residual)
    yield Flow("reduce-scatter", axes, "activations", (2 + resummed) * blocks * residual)
  for weight in (weight for weight in plan.weights if weight.keys[-1] == "wo" and "exp" in weight.logical_axes):
    layers = 1 if weight.stacked_on is None else weight.shape[weight.stacked_on]
    owners, copies = weight.axes(layout)[weight.logical_axes.index("exp")], config.experts.num_experts_per_tok
    yield Flow("all-to-all", owners, "tokens", (4 + again) * layers * copies * residual)


def flows(plan: Plan) -> list[Flow]:
  batch, order, totals = (
    sum(plan.layout.wanted(HIDDEN)[:2], ()),
    list(plan.layout.sizes),
    defaultdict[Flow, float](float),
  )
  for flow in (*_weight_flows(plan, batch), *_activation_flows(plan, batch)):
    if flow.axes:
      totals[flow._replace(axes=tuple(sorted(flow.axes, key=order.index)), whole_bytes=0)] += flow.whole_bytes
  return [flow._replace(whole_bytes=total) for flow, total in totals.items()]


def seconds(plan: Plan, flow: Flow) -> tuple[float, float]:
  """Within slices and across them, if every link is busy all the time."""
  chip, sent = plan.target.chip, flow.whole_bytes * (2 if flow.kind == "all-reduce" else 1)
  assert chip
  near, far = (math.prod(sizes[axis] for axis in flow.axes) for sizes in (plan.ici, plan.dcn))
  # The devices of a slice share the slow hop of a gather or a sum.
  across = sent * (1 - 1 / far) / (1 if flow.kind == "all-to-all" else near)
  return sent * (1 - 1 / near) / chip.ici_bytes_per_second, across / chip.dcn_bytes_per_second


def estimated_traffic(plan: Plan) -> list[Traffic]:
  """In result bytes, as a compiled program's collectives are counted."""
  items = [
    Traffic(
      kind=kind,
      axes=list(axes),
      bytes=round(whole / (plan.layout.size(axes) if kind == "reduce-scatter" else 1)),
      count=1,
      crosses_slices=any(plan.dcn[axis] > 1 for axis in axes),
      layer=purpose,
    )
    for kind, axes, purpose, whole in flows(plan)
  ]
  return sorted(items, key=lambda item: -item.bytes)
