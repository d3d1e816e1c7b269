"""A run of identical layers. This class alone knows about scanning and recomputation."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.layers.remat import Remat
from MaxText.sharding.activations import scope

MakeLayer = Callable[[nnx.Rngs], nnx.Module]
CallLayer = Callable[..., tuple[jax.Array, jax.Array]]  # layer, x and context to x and an auxiliary loss


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _layer_of(stacked: jax.Array, index: jax.Array, scanned: jax.Array, axis: int) -> jax.Array:
  """One layer's weight, read in place from `stacked`. Its gradient goes to `scanned`, scan's own slice of it.

  Reading `scanned` would copy every weight, to bring the layers to the front. Differentiating the read from `stacked`
  would add up a whole stack of gradients in every layer.
  """
  return jax.lax.dynamic_index_in_dim(stacked, index, axis, keepdims=False)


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
    stacked = getattr(owner, self.name)
    return [
      jax.tree.map(lambda w, index=index: jnp.take(w, index, min(self.scan_axis, w.ndim - 1)), stacked)
      for index in range(self.depth)
    ]

  def __call__(self, owner: nnx.Module, x: jax.Array, *context: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Runs the layers in order. Returns the residual stream and the sum of their auxiliary losses."""

    def apply(layer: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
      return self.call(layer, checkpoint_name(x, "decoder_layer_input"), *context)

    if not self.scan:
      run, total = self.remat(apply, in_loop=False), jnp.zeros(())
      for index in range(self.depth):
        with scope(name := f"{self.name}_{index}"):
          x, loss = run(getattr(owner, name), x)
        total += loss
      return x, total

    stacked, structure = jax.tree.flatten(getattr(owner, self.name))
    axes = [min(self.scan_axis, weight.ndim - 1) for weight in stacked]
    in_place = jax.lax.stop_gradient(stacked)

    def step(x: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
      index, scanned = inputs
      weights = [_layer_of(whole, index, part, axis) for whole, part, axis in zip(in_place, scanned, axes)]
      return apply(jax.tree.unflatten(structure, weights), x)

    layers_first = [jnp.moveaxis(weight, axis, 0) for weight, axis in zip(stacked, axes)]
    with scope(self.name):  # the compiler removes a loop of one pass
      x, losses = jax.lax.scan(self.remat(step, in_loop=self.depth > 1), x, (jnp.arange(self.depth), layers_first))
    return x, losses.sum()
