"""A run of identical layers. This class alone knows about scanning, recomputation and pipelines."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.layers import dropout, max_logits, pipeline
from MaxText.model.layers.attention import SelfAttention
from MaxText.model.layers.pattern import Pattern, block_name, blocks_of, in_turn, taken_apart
from MaxText.model.layers.pipeline import Pipeline
from MaxText.model.layers.remat import LAYER_INPUT, Remat
from MaxText.model.protocol import StepAux
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import REMAINDER

MakeLayer = Callable[[nnx.Rngs], nnx.Module]
CallLayer = Callable[..., tuple[jax.Array, StepAux]]  # of a layer, x, positions and segment_ids
_Sums = dict[str, jax.Array]  # a StepAux as one flat tree: `loss`, and the metrics


class StackSpec(NamedTuple):
  """A run of identical layers, as a family asks for it."""

  name: str  # in the weights' paths
  depth: int
  make: MakeLayer
  has_aux_loss: bool = False  # whether the layers count in the mean of the auxiliary losses
  call: CallLayer = operator.call
  period: int = 0  # if its layers are Patterns that are stored as MaxText's are: the blocks in each

  @property
  def is_remainder(self) -> bool:
    """Whether it has the blocks that a pattern leaves over, as one layer."""
    return self.name.endswith(REMAINDER)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _layer_of(stacked: jax.Array, index: jax.Array, scanned: jax.Array, axis: int) -> jax.Array:
  """One layer's weight, read in place from `stacked`. Its gradient goes to `scanned`, scan's own slice of it.

  Reading `scanned` would copy every weight, to bring the layers to the front. Differentiating the read from `stacked`
  would add up a whole stack of gradients in every layer. That stack has the dtype of `scanned`.
  """
  return jax.lax.dynamic_index_in_dim(stacked, index, axis, keepdims=False).astype(scanned.dtype)


_layer_of.defjvp(lambda axis, primals, tangents: (_layer_of(*primals, axis), tangents[2]))


def _variables(layer: Any) -> list[nnx.Variable]:
  return jax.tree.leaves(layer, lambda node: isinstance(node, nnx.Variable))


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

  @property
  def attributes(self) -> list[str]:
    """The owner's attributes that hold the layers."""
    return [self.name] if self.scan else [f"{self.name}_{index}" for index in range(self.depth)]

  def layer(self, owner: nnx.Module, index: int = 0) -> Any:
    """One layer, or at index 0 all that are scanned."""
    return getattr(owner, self.attributes[index])

  def place_of(self, attribute: str) -> tuple[int | None, str]:
    """The index of the layer that the attribute holds, unless scanned; and a block's name, if it holds only that."""
    return None if self.scan else self.attributes.index(attribute), ""

  def _store(self, owner: nnx.Module, index: int, layer: Any) -> None:
    setattr(owner, self.attributes[index], layer)

  def _scope(self, index: int) -> str:
    return self.name if self.scan else self.attributes[index]

  def build(self, owner: nnx.Module, make: MakeLayer, rngs: nnx.Rngs) -> None:
    """Gives the owner its layers, with the same initial values whether scanned or not."""
    # A training step sets these, for dropout and for QK-Clip.
    owner.microbatch_masks = None  # type: ignore[attr-defined]
    owner.records_scores = False  # type: ignore[attr-defined]

    def make_layer(key: jax.Array) -> nnx.Module:
      layer = make(nnx.Rngs(key))
      for path, module in nnx.iter_modules(layer):
        if getattr(module, "layer_path", None) == "":  # it names its metrics or its cache by this
          module.layer_path = "/".join([self.name, *map(str, path)])  # type: ignore[attr-defined]
      return layer

    keys = jax.random.split(rngs.params(), self.depth)
    if not self.scan:
      make_once = jax.jit(make_layer)  # traced for the first layer only
      for index in range(self.depth):
        self._store(owner, index, make_once(keys[index]))
      return

    layers = jax.vmap(make_layer)(keys)
    for _, weight in nnx.to_flat_state(nnx.state(layers, nnx.Param)):
      axis = self._layer_axis(weight)
      weight.set_value(jnp.moveaxis(weight[...], 0, axis))
      weight.set_metadata(stacked_on=(axis, self.name))
    setattr(owner, self.name, layers)

  def __call__(
    self, owner: nnx.Module, x: jax.Array, positions: jax.Array, segment_ids: jax.Array
  ) -> tuple[jax.Array, StepAux]:
    """Runs the layers in order on x [batch, length, embed]. Each array of the StepAux is [layers, ...]."""
    context = (positions, segment_ids, *self.dropout_keys(owner, x))
    parts = []
    done = 0
    if self.pipeline and len(x) % self.pipeline.microbatches == 0:
      x, sums = self._piped(owner, self.pipeline, x, *context)
      parts.append(sums)
      done = self.pipeline.layers

    if done < self.depth:
      run = self._scanned if self.scan and not self.unrolled else self._unrolled
      x, sums = pipeline.beside(self.layout, functools.partial(run, owner, done), x, *context)
      parts.append(sums)

    metrics = jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *parts)
    return x, StepAux(metrics.pop("loss"), metrics)

  def layers(self, owner: nnx.Module) -> list[Any]:
    """Each layer on its own. Scanned weights are copied."""
    if not self.scan:
      return [self.layer(owner, index) for index in range(self.depth)]
    stacked, structure = jax.tree.flatten(getattr(owner, self.name))
    slices = [jnp.unstack(weight, axis=self._layer_axis(weight)) for weight in stacked]
    return [jax.tree.unflatten(structure, [each[index] for each in slices]) for index in range(self.depth)]

  def layer_at(self, layers: nnx.Module, index: jax.Array) -> Any:
    """One of the scanned `layers`, read in place."""
    return jax.tree.map(lambda each: jax.lax.dynamic_index_in_dim(each, index, self._layer_axis(each), False), layers)

  def dropout_keys(self, owner: Any, x: jax.Array) -> tuple[jax.Array, ...]:
    """Those of the tokens of x, [batch, length], or nothing without dropout."""
    masks = owner.microbatch_masks
    return (masks.in_stored_order(x.shape[:2], self.layout).keys,) if masks else ()

  def call_layer(
    self, owner: Any, layer: Any, index: Any, x: jax.Array, *context: jax.Array
  ) -> tuple[jax.Array, StepAux]:
    """Runs one layer. `context` has the positions, the segment ids and any `dropout_keys`, which need the `index`."""
    positions, segment_ids, *keys = context
    if keys or owner.records_scores:
      layer = nnx.clone(layer)
    if keys:
      masks = replace(owner.microbatch_masks, keys=dropout.folded(keys[0], index))
      dropout.give_to_layer(layer, masks.below(self.name))

    recorder = max_logits.Recorder()
    if owner.records_scores:
      for _, module in nnx.iter_modules(layer):
        if isinstance(module, SelfAttention):
          module.recorder = recorder

    x, aux = self.call(layer, checkpoint_name(x, LAYER_INPUT), positions, segment_ids)
    return x, StepAux(aux.loss, {**aux.metrics, **recorder.metrics})

  def _layer_axis(self, stacked: Any) -> int:
    return min(self.scan_axis, stacked.ndim - 1)  # a scalar has no dimension to follow

  def _apply(self, owner: Any, layer: Any, index: Any, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, _Sums]:
    """Each block of a pattern is recomputed by itself. The `remat` around the whole layer keeps their inputs."""
    blocks = [functools.partial(self.call_layer, owner, block, index) for block in taken_apart(layer)]
    if len(blocks) == 1:
      x, aux = blocks[0](x, *context)
    else:  # in a loop too, only a barrier makes a block's recomputation wait for its gradient
      x, aux = in_turn([self.remat(block, in_loop=False) for block in blocks], x, *context)
    return x, {"loss": jnp.asarray(aux.loss, jnp.float32), **aux.metrics}

  def _unrolled(self, owner: Any, first: int, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, _Sums]:
    # A new function each time, since JAX would reuse the trace of an earlier call, without its scopes.
    apply = self.remat(lambda *arguments: self._apply(owner, *arguments), in_loop=False)
    each = []
    for index, layer in enumerate(self.layers(owner)[first:], first):
      with scope(self._scope(index)):
        x, sums = apply(layer, index if owner.microbatch_masks else None, x, *context)
      each.append(sums)
    return x, jax.tree.map(lambda *arrays: jnp.stack(arrays), *each)

  def _scanned(self, owner: Any, first: int, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, _Sums]:
    layers = getattr(owner, self.name)
    stacked, structure = jax.tree.flatten(layers)
    axes = [self._layer_axis(weight) for weight in stacked]
    dtypes = [variable.get_metadata().get("used_as") or variable.dtype for variable in _variables(layers)]
    if first:
      stacked = [jax.lax.slice_in_dim(weight, first, None, axis=axis) for weight, axis in zip(stacked, axes)]
    in_place = jax.lax.stop_gradient(stacked)
    depth = self.depth - first

    def step(x: jax.Array, inputs: Any) -> tuple[jax.Array, _Sums]:
      index, scanned = inputs
      weights = [_layer_of(whole, index, part, axis) for whole, part, axis in zip(in_place, scanned, axes)]
      layer = jax.tree.unflatten(structure, weights)
      return self._apply(owner, layer, first + index if owner.microbatch_masks else None, x, *context)

    layers_first = [
      jnp.moveaxis(weight, axis, 0).astype(dtype) for weight, axis, dtype in zip(stacked, axes, dtypes, strict=True)
    ]
    with scope(self.name):  # the compiler removes a loop of one pass
      return jax.lax.scan(self.remat(step, in_loop=depth > 1), x, (jnp.arange(depth), layers_first))

  def _piped(self, owner: Any, stages: Pipeline, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, _Sums]:
    layers = [self.layer(owner, index) for index in range(1 if self.scan else stages.layers)]
    structure = jax.tree.structure(layers[0])
    weights = []
    for variables in zip(*map(_variables, layers)):
      values = [variable[...] for variable in variables]
      stacked = jnp.moveaxis(values[0], self._layer_axis(values[0]), 0) if self.scan else jnp.stack(values)
      names = variables[0].get_metadata().get("logical_axes", [None] * (stacked.ndim - 1))
      weights.append((stacked, self.layout.dividing_axes(names, stacked.shape[1:])))
    if owner.microbatch_masks:  # each layer's index goes to its stage as a weight does
      weights.append((jnp.arange(stages.layers), ()))

    is_recomputed = stages.remats_iterations or stages.remats_layers
    in_stage = self if is_recomputed else replace(self, remat=Remat(enabled=False))

    def apply(own: Any, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, _Sums]:
      *own, index = own if owner.microbatch_masks else (*own, None)
      return in_stage._apply(owner, jax.tree.unflatten(structure, own), index, x, *context)

    with scope(self.name):
      return pipeline.run(stages, self.layout, self.remat, apply, weights, x, *context)


class SingleLayer(Stack):
  """Its one layer needs no index, and is stored alike whether or not the model's layers are scanned."""

  @property
  def attributes(self) -> list[str]:
    return [self.name]


@dataclass(frozen=True, kw_only=True)
class FlatStack(Stack):
  """Unscanned Patterns. As in MaxText, the owner holds each block by itself, under its number in the model."""

  period: int
  first_block: int

  @property
  def attributes(self) -> list[str]:
    return [attribute for index in range(self.depth) for attribute in self._attributes_of(index)]

  def layer(self, owner: nnx.Module, index: int = 0) -> Pattern:
    return Pattern([getattr(owner, attribute) for attribute in self._attributes_of(index)])

  def place_of(self, attribute: str) -> tuple[int | None, str]:
    index, block = divmod(self.attributes.index(attribute), self.period)
    return index, block_name(block)

  def _attributes_of(self, index: int) -> list[str]:
    first = self.first_block + index * self.period
    return [f"{self.name.removesuffix(REMAINDER)}_{block}" for block in range(first, first + self.period)]

  def _store(self, owner: nnx.Module, index: int, layer: Any) -> None:
    for attribute, block in zip(self._attributes_of(index), blocks_of(layer), strict=True):
      setattr(owner, attribute, block)

  def _scope(self, index: int) -> str:
    """The Patterns share one trace, and so their blocks' scopes are those of scanned ones."""
    return self.name
