"""Runs a stack's layers as a pipeline: each stage has some of them, and microbatches pass from stage to stage.

Stage s has layers (r * stages + s) * per_stage + j, for each repeat r. Microbatches go round in groups of `stages`, so
what leaves the last stage enters the first at once, and nothing waits in between.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.layers.remat import Remat
from MaxText.sharding.layout import HIDDEN, RESIDUAL, Layout, over_axis
from MaxText.sharding.rules import Axes, without

STAGE = ("stage",)
Apply = Callable[..., tuple[jax.Array, Any]]  # one layer's weights, x and context to x and its statistics


@dataclass(frozen=True)
class Pipeline:
  stages: int
  per_stage: int
  repeats: int
  microbatches: int
  gathers_once: bool = False
  scans_iterations: bool = True
  scans_layers: bool = False
  remats_iterations: bool = True
  remats_layers: bool = False

  @property
  def layers(self) -> int:
    return self.stages * self.per_stage * self.repeats

  @property
  def iterations(self) -> int:
    return self.microbatches * self.repeats + self.stages - 1

  @property
  def bubble(self) -> float:
    """The share of the time in which a stage has no work."""
    return (self.stages - 1) / self.iterations

  def schedule(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each iteration and stage: its microbatch, its repeat, and whether it has any work."""
    work = np.arange(self.iterations)[:, None] - np.arange(self.stages)
    item = np.clip(work, 0, self.microbatches * self.repeats - 1)
    microbatch = item // (self.stages * self.repeats) * self.stages + item % self.stages
    return microbatch, item // self.stages % self.repeats, item == work


def _by_stage(pipeline: Pipeline, layout: Layout, stacked: jax.Array, dims: Sequence[Axes]) -> jax.Array:
  """[layers, ...] to [stages, repeats, per_stage, ...]. Checkpoints keep the layers in their own order."""
  spread, is_in_place = (
    layout.spread(dims, stacked.shape[1:], "stage"),
    len(stacked) == pipeline.stages * pipeline.per_stage,
  )
  # By way of another dimension, layers change stage in two all-to-alls, and are never all on one.
  stacked = stacked if is_in_place else layout.constrain_to(stacked, (), *spread)
  parts = stacked[: pipeline.layers].reshape(pipeline.repeats, pipeline.stages, -1, *stacked.shape[1:]).swapaxes(0, 1)
  parts = layout.constrain_to(
    parts if is_in_place else layout.constrain_to(parts, (), (), (), *spread), STAGE, (), (), *dims
  )
  batch, length, _ = layout.requested_axes(RESIDUAL)
  return (
    layout.constrain_to(parts, STAGE, (), (), *(without(axes, batch + length) for axes in dims))
    if pipeline.gathers_once
    else parts
  )


def _cut(x: jax.Array, count: int) -> jax.Array:
  """[rows, ...] to [count, rows / count, ...], so that each part has rows from every device."""
  return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)


def _join(x: jax.Array) -> jax.Array:
  return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])


def run(
  pipeline: Pipeline,
  layout: Layout,
  remat: Remat,
  apply: Apply,
  weights: Sequence[tuple[jax.Array, Sequence[Axes]]],  # each [layers, ...], with one layer's axes
  x: jax.Array,
  *context: jax.Array,
) -> tuple[jax.Array, Any]:
  """The residual stream, and each layer's statistics summed over the microbatches."""
  held = [_by_stage(pipeline, layout, *weight) for weight in weights]
  inputs = _cut(x, pipeline.microbatches)
  rows, tokens = layout.dividing_axes(RESIDUAL, inputs.shape[1:]), layout.dividing_axes(HIDDEN[:2], inputs.shape[1:3])
  inputs, context = (
    layout.constrain_to(inputs, (), *rows),
    tuple(layout.constrain_to(_cut(field, len(inputs)), (), *tokens) for field in context),
  )

  def layer(x: jax.Array, own: Any, *context: jax.Array) -> Any:
    return (remat(apply, in_loop=False) if pipeline.remats_layers else apply)(own, x, *context)

  def stage(held: Any, repeat: jax.Array, x: jax.Array, *context: jax.Array) -> Any:
    own = [weight[0] if pipeline.repeats == 1 else weight[repeat] for weight in held]
    return jax.lax.scan(lambda x, own: layer(x, own, *context), x, own, unroll=not pipeline.scans_layers)

  def work(x: jax.Array, microbatch: jax.Array, repeat: jax.Array) -> Any:
    return over_axis("stage", stage, layout)(
      held, repeat, x, *(layout.constrain_to(field[microbatch], STAGE, *tokens) for field in context)
    )

  # Without recomputation, each iteration would keep its own copy of the weights that it picked.
  work = remat(work, in_loop=pipeline.scans_iterations) if pipeline.remats_iterations and remat.enabled else work
  if pipeline.repeats > 1 and not (pipeline.remats_iterations and remat.enabled):
    work = jax.checkpoint(work, policy=jax.checkpoint_policies.dots_saveable)

  def iteration(state: jax.Array, now: Any) -> tuple[jax.Array, Any]:
    microbatch, repeat = now
    is_new = ((np.arange(pipeline.stages) == 0) & (repeat == 0))[:, None, None, None]
    state = layout.constrain_to(jnp.where(is_new, inputs[microbatch[0]][None], jnp.roll(state, 1, 0)), STAGE, *rows)
    state, statistics = work(state, microbatch, repeat)
    return layout.constrain_to(state, STAGE, *rows), (state, statistics)

  microbatches, repeats, is_busy = pipeline.schedule()
  start = jnp.zeros((pipeline.stages, *inputs.shape[1:]), x.dtype)
  _, (states, statistics) = jax.lax.scan(
    iteration, start, (microbatches, repeats), unroll=not pipeline.scans_iterations
  )
  finished = layout.constrain_to(
    states[np.flatnonzero(is_busy[:, -1] & (repeats[:, -1] == pipeline.repeats - 1))], (), STAGE, *rows
  )
  counts = np.float32(
    is_busy[..., None] & (repeats[..., None] == np.arange(pipeline.repeats))
  )  # [iteration, stage, repeat]

  def summed(values: jax.Array) -> jax.Array:
    sums = layout.constrain_to(
      jnp.einsum("tsr,tsj...->rsj...", counts, layout.constrain_to(values), precision="highest")
    )
    return sums.reshape(-1, *values.shape[3:])

  by_layer = jax.tree.map(summed, statistics)
  return layout.constrain(_join(layout.constrain_to(finished[:, -1], (), *rows)), RESIDUAL), by_layer


def beside(layout: Layout, layers: Callable[..., Any], x: jax.Array, *context: jax.Array) -> tuple[jax.Array, Any]:
  """Runs layers outside the pipeline, with the stages sharing out the rows."""
  stages = layout.sizes.get("stage", 1)
  if stages == 1 or len(x) % (stages * layout.size(layout.dividing_axes(RESIDUAL, x.shape)[0])):
    return layers(x, *context)
  x, statistics = over_axis("stage", layers, layout)(*(_cut(field, stages) for field in (x, *context)))
  whole = layout.constrain_to(x, (), *layout.dividing_axes(RESIDUAL, x.shape[1:]))
  return layout.constrain(_join(whole), RESIDUAL), jax.tree.map(lambda s: s.sum(0), statistics)
