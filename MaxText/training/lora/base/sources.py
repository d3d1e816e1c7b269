"""A base's weights one layer at a time, from a Hugging Face model, a checkpoint or memory.

So a base that is to be quantized is never whole on the devices in its own type.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from MaxText.checkpoint import chunks, restore
from MaxText.checkpoint.checksums import by_path, partial_checksum
from MaxText.checkpoint.chunks import Index
from MaxText.config import Config
from MaxText.config.loader import with_settings
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import Params, WeightInfo, abstract_params, describe
from MaxText.training.hf_import import make_importer
from MaxText.training.resume import ResumePoint
from MaxText.training.setup.run_spec import abstract_model
from MaxText.training.stacking import stacked_as_stored

_QUANTIZATION_KEYS = ("lora.lora_weight_qtype", "lora.lora_tile_size")


class Source(NamedTuple):
  weights: Sequence[WeightInfo]  # as it stacks and quantizes them
  layers_of: Callable[[WeightInfo, Layout], Iterator[jax.Array]]  # one array for each layer that a weight holds


def layer_count(weight: WeightInfo) -> int:
  return 1 if weight.stacked_on is None else weight.shape[weight.stacked_on]


def _one_layer(weight: WeightInfo, layout: Layout) -> jax.ShapeDtypeStruct:
  names, _ = weight.in_its_layer(layout)
  shape = tuple(length for dim, length in enumerate(weight.shape) if dim != weight.stacked_on)
  if layout.mesh is None:
    return jax.ShapeDtypeStruct(shape, weight.dtype, sharding=jax.sharding.SingleDeviceSharding(jax.devices()[0]))
  return jax.ShapeDtypeStruct(shape, weight.dtype, sharding=layout.sharding(*layout.dividing_axes(names, shape)))


def _with_layers(weight: WeightInfo, in_layer: Index, layers: slice) -> Index:
  at = weight.stacked_on
  return in_layer if at is None else (*in_layer[:at], layers, *in_layer[at:])


def layer_of(weight: WeightInfo, stacked: np.ndarray, layer: int) -> np.ndarray:
  return stacked if weight.stacked_on is None else stacked.take(layer, weight.stacked_on)


def _base_weights(config: Config) -> list[WeightInfo]:
  return [weight for weight in describe(abstract_model(config)) if not weight.is_added]


def unquantized(config: Config) -> Config:
  return with_settings(config, {"lora.lora_weight_qtype": ""}, "as stored")


def _hugging_face(config: Config, name: str) -> Source:
  config = with_settings(unquantized(config), {"hf_model_path": name}, "the adapters' base")
  weights = [replace(weight, dtype=np.dtype("float32")) for weight in _base_weights(config)]
  importer = make_importer(config, weights)

  def read(weight: WeightInfo, layer: int, index: Index) -> np.ndarray:
    return layer_of(weight, importer.read(weight, _with_layers(weight, index, slice(layer, layer + 1))), 0)

  def layers_of(weight: WeightInfo, layout: Layout) -> Iterator[jax.Array]:
    like = _one_layer(weight, layout)
    for layer in range(layer_count(weight)):
      yield jax.make_array_from_callback(like.shape, like.sharding, functools.partial(read, weight, layer))

  return Source(weights, layers_of)


def _stored_layers(
  items: epath.Path, checksums: dict[str, str], weight: WeightInfo, layout: Layout
) -> Iterator[jax.Array]:
  """A stored chunk may span all layers, so the host holds this process's shards of the whole weight."""
  path = f"params/{weight.path}"
  like = _one_layer(weight, layout)
  shards: dict[str, np.ndarray] = {}

  def read(layer: int, index: Index) -> np.ndarray:
    if str(index) not in shards:
      shards[str(index)] = chunks.read_part(items, path, _with_layers(weight, index, slice(None)))
    return layer_of(weight, shards[str(index)], layer)

  total = 0
  for layer in range(layer_count(weight)):
    array = jax.make_array_from_callback(like.shape, like.sharding, functools.partial(read, layer))
    if path in checksums:
      block = array if weight.stacked_on is None else jnp.expand_dims(array, weight.stacked_on)
      total += partial_checksum(block, [layer if dim == weight.stacked_on else 0 for dim in range(block.ndim)])
    yield array
  chunks.verify_parts(items, path, checksums, array.dtype.name, total)


def _has_codes(tree: Params) -> bool:
  return any(jnp.issubdtype(leaf.dtype, jnp.integer) for leaf in jax.tree.leaves(tree))


def _checkpoint(config: Config, point: ResumePoint) -> Source:
  assert point.items
  config = stacked_as_stored(unquantized(config), abstract_model(config), point)
  if point.metadata and _has_codes(restore.stored_tree(point.items).get("params", {})):  # a base that a run kept
    config = with_settings(config, {key: point.metadata.config[key] for key in _QUANTIZATION_KEYS}, "as stored")

  weights = _base_weights(config)
  restore.check_fits(point.items, {"params": abstract_params(weights)})
  checksums = point.metadata.checksums if point.metadata else {}
  return Source(weights, functools.partial(_stored_layers, point.items, checksums))


def in_memory(config: Config, params: Params) -> Source:
  """These weights must be stacked as the config's are, and quantized so or not at all."""
  arrays = by_path(params)

  def layers_of(weight: WeightInfo, layout: Layout) -> Iterator[jax.Array]:
    whole = arrays[weight.path]
    for layer in range(layer_count(weight)):
      array = whole if weight.stacked_on is None else jnp.take(whole, layer, weight.stacked_on)
      yield jax.device_put(array, _one_layer(weight, layout).sharding)

  return Source(_base_weights(config if _has_codes(params) else unquantized(config)), layers_of)


def open_source(config: Config, base: ResumePoint) -> Source:
  """Refuses weights that do not fit the config's model, before any is read."""
  if base.given_weights:
    return in_memory(config, base.given_weights)
  return _checkpoint(config, base) if base.items else _hugging_face(config, base.hf_model)
