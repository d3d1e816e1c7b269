"""A run of identical layers. This class alone knows about scanning, recomputation and pipelines."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.layers import pipeline
from MaxText.model.layers.context import Statistics
from MaxText.model.layers.pipeline import Pipeline
from MaxText.model.layers.remat import Remat
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import Layout

MakeLayer = Callable[[nnx.Rngs], nnx.Module]
CallLayer = Callable[..., tuple[jax.Array, Statistics]]  # of a layer, x and context


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _layer_of(stacked: jax.Array, index: jax.Array, scanned: jax.Array, axis: int) -> jax.Array:
  """One layer's weight, read in place from `stacked`. Its gradient goes to `scanned`, scan's own slice of it.

  Reading `scanned` would copy every weight, to bring the layers to the front. Differentiating the read from `stacked`
  would add up a whole stack of gradients in every layer. That stack has the dtype of `scanned`.
  """
  return jax.lax.dynamic_index_in_dim(stacked, index, axis, keepdims=False).astype(scanned.dtype)


_layer_of.defjvp(lambda axis, primals, tangents: (_layer_of(*primals, axis), tangents[2]))


@dataclass(frozen=True)
class Stack:
  """Its weights belong to an owner, as `name` if scanned and as `name_0`, `name_1`, ... if not."""

  name: str
  depth: int
  scan: bool
  scan_axis: int
  remat: Remat
  call: CallLayer
  layout: Layout
  pipeline: Pipeline | None = None  # for its first layers
  unrolled: bool = False  # scanned weights, but no loop

  def build(self, owner: nnx.Module, make: MakeLayer, rngs: nnx.Rngs) -> None:
    """Gives the owner its layers, with the same initial values whether scanned or not."""
    keys = jax.random.split(rngs.params(), self.depth)
    if not self.scan:
      make_once = jax.jit(lambda key: make(nnx.Rngs(key)))  # traced for the first layer only
      for index in range(self.depth):
        setattr(owner, f"{self.name}_{index}", make_once(keys[index]))
      return
    layers = jax.vmap(lambda key: make(nnx.Rngs(key)))(keys)
    for _, weight in nnx.to_flat_state(nnx.state(layers, nnx.Param)):
      axis = min(self.scan_axis, weight.ndim - 1)  # a scalar has no dimension to follow
      weight.set_value(jnp.moveaxis(weight[...], 0, axis))
      weight.set_metadata(stacked_on=(axis, self.name))
    setattr(owner, self.name, layers)

  def layers(self, owner: nnx.Module) -> list[Any]:
    """Each layer on its own. Scanned weights are copied."""
    if not self.scan:
      return [getattr(owner, f"{self.name}_{index}") for index in range(self.depth)]
    stacked, structure = jax.tree.flatten(getattr(owner, self.name))
    parts = [jnp.unstack(weight, axis=min(self.scan_axis, weight.ndim - 1)) for weight in stacked]
    return [jax.tree.unflatten(structure, [part[index] for part in parts]) for index in range(self.depth)]

  def _apply(self, layer: Any, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, Statistics]:
    return self.call(layer, checkpoint_name(x, "decoder_layer_input"), *context)

  def _in_turn(self, owner: nnx.Module, first: int, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, Statistics]:
    if not self.scan or self.unrolled:
      run, each = self.remat(lambda *arguments: self._apply(*arguments), in_loop=False), []
      for index, layer in list(enumerate(self.layers(owner)))[first:]:
        with scope(self.name if self.scan else f"{self.name}_{index}"):
          x, statistics = run(layer, x, *context)
        each.append(statistics)
      return x, jax.tree.map(lambda *parts: jnp.stack(parts), *each)

    stacked, structure = jax.tree.flatten(getattr(owner, self.name))
    axes = [min(self.scan_axis, weight.ndim - 1) for weight in stacked]
    if first:
      stacked = [jax.lax.slice_in_dim(weight, first, None, axis=axis) for weight, axis in zip(stacked, axes)]
    in_place, depth = jax.lax.stop_gradient(stacked), self.depth - first
    variables = jax.tree.leaves(getattr(owner, self.name), lambda node: isinstance(node, nnx.Variable))
    dtypes = [variable.get_metadata().get("used_as") or variable.dtype for variable in variables]

    def step(x: jax.Array, inputs: Any) -> tuple[jax.Array, Statistics]:
      index, scanned = inputs
      weights = [_layer_of(whole, index, part, axis) for whole, part, axis in zip(in_place, scanned, axes)]
      return self._apply(jax.tree.unflatten(structure, weights), x, *context)

    layers_first = [
      jnp.moveaxis(w, axis, 0).astype(dtype) for w, axis, dtype in zip(stacked, axes, dtypes, strict=True)
    ]
    with scope(self.name):  # the compiler removes a loop of one pass
      return jax.lax.scan(self.remat(step, in_loop=depth > 1), x, (jnp.arange(depth), layers_first))

  def _piped(
    self, owner: nnx.Module, plan: Pipeline, x: jax.Array, *context: jax.Array
  ) -> tuple[jax.Array, Statistics]:
    layers = [getattr(owner, self.name)] if self.scan else self.layers(owner)[: plan.layers]
    structure, weights = jax.tree.structure(layers[0]), []
    for parts in zip(*(jax.tree.leaves(layer, lambda node: isinstance(node, nnx.Param)) for layer in layers)):
      values = [part[...] for part in parts]
      stacked = jnp.moveaxis(values[0], min(self.scan_axis, values[0].ndim - 1), 0) if self.scan else jnp.stack(values)
      names = parts[0].get_metadata().get("logical_axes", [None] * (stacked.ndim - 1))
      weights.append((stacked, self.layout.dividing_axes(names, stacked.shape[1:])))

    def apply(own: Any, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, Statistics]:
      return self._apply(jax.tree.unflatten(structure, own), x, *context)

    with scope(self.name):
      return pipeline.run(plan, self.layout, self.remat, apply, weights, x, *context)

  def __call__(self, owner: nnx.Module, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, Statistics]:
    """Runs the layers in order. Returns the residual stream, and their statistics as [layers, ...]."""
    parts, first = [], 0
    if self.pipeline and len(x) % self.pipeline.microbatches == 0:
      (x, statistics), first = self._piped(owner, self.pipeline, x, *context), self.pipeline.layers
      parts.append(statistics)
    if first < self.depth:
      x, statistics = pipeline.beside(self.layout, functools.partial(self._in_turn, owner, first), x, *context)
      parts.append(statistics)
    return x, jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
