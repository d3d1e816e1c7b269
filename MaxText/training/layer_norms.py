"""`log_layer_norms`: the norms of each layer's gradient and update."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from MaxText.sharding.weights import Params, WeightInfo, leaves_with_weights

METRIC = "__layer_norms"  # [2, layers]: of the gradients and of the updates, in the order of `layer_names`


def _layers_of(weight: WeightInfo) -> list[str]:
  """The layer that holds a weight, or all that do if they are scanned."""
  if weight.blocks:
    return [f"layer_{block}" for block in weight.blocks]
  if weight.role in ("embedding", "positions"):
    return ["embedding"]
  if weight.role == "head" or weight.makes_logits:
    return ["head"]

  # Any other module counts as a layer, and so does an element of a user's list of modules.
  names = list(itertools.takewhile(lambda key: not isinstance(key, int), weight.keys))
  keys = weight.keys[: len(names) + 1] if len(names) < len(weight.keys) else weight.keys[:-1] or weight.keys
  below_the_decoder = keys[1:] if keys[0] == "decoder" else keys
  return ["_".join(map(str, below_the_decoder or keys))]


def layer_names(trainable: Sequence[WeightInfo]) -> list[str]:
  """From the embedding to the head."""
  places: dict[str, tuple[int, int]] = {}
  for weight in trainable:
    for name, block in itertools.zip_longest(_layers_of(weight), weight.blocks):
      part = {"embedding": 0, "head": 3}.get(name, 2 if block is None else 1)
      places[name] = (part, block or 0)
  return sorted(places, key=places.__getitem__)


def _norms(tree: Params, trainable: Sequence[WeightInfo]) -> jax.Array:
  """[layers]. Weights that lie in the same layers are summed first, so a scanned stack is one vector."""
  sums = defaultdict[tuple[str, ...], jax.Array | float](float)
  for _, array, weight in leaves_with_weights(tree, trainable):
    assert weight
    within_a_layer = [dim for dim in range(array.ndim) if dim != weight.stacked_on or not weight.blocks]
    sums[tuple(_layers_of(weight))] += jnp.sum(array**2, within_a_layer).reshape(-1)

  names = layer_names(trainable)
  places = jnp.array([names.index(name) for layers in sums for name in layers])
  return jnp.sqrt(jnp.zeros(len(names)).at[places].add(jnp.concatenate(list(sums.values()))))


def layer_norms(trainable: Sequence[WeightInfo], grads: Params, old: Params, new: Params) -> jax.Array:
  """An update is what the stored weights have moved by, after any rounding."""
  moved = jax.tree.map(lambda before, after: after.astype(jnp.float32) - before.astype(jnp.float32), old, new)
  return jnp.stack([_norms(grads, trainable), _norms(moved, trainable)])
