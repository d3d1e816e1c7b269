"""Reads a base, takes its fingerprint on the way, and puts it on the devices as the run holds it."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from MaxText.checkpoint.checksums import partial_checksum
from MaxText.checkpoint.metadata import BaseRecord
from MaxText.model.kernels.quantized import Quantization
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import Params, WeightInfo, as_params
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate
from MaxText.training.lora.base.sources import Source, layer_count


def _by_name(weights: Iterable[WeightInfo]) -> dict[str, list[WeightInfo]]:
  """The weights in the order of their layers, under names that do not depend on the stacking."""
  named = defaultdict(list)
  for weight in sorted(weights, key=lambda weight: weight.blocks.start):
    keys = (weight.stack, *weight.keys_in_layer) if weight.stack else weight.keys
    named["/".join(map(str, keys))].append(weight)
  return named


def tiled_dim(matrix: WeightInfo) -> int:
  """The dimension of one layer's matrix along which a Quantization works."""
  dim = matrix.input_dims[-1]
  return dim - 1 if matrix.stacked_on is not None and matrix.stacked_on < dim else dim


@functools.partial(jax.jit, static_argnums=2)
def _dequantized(codes: jax.Array, scales: jax.Array, dim: int) -> jax.Array:
  return Quantization("int8" if codes.dtype == jnp.int8 else "nf4").dequantize(codes, scales, dim)


def _checksum(array: jax.Array) -> int:
  return partial_checksum(array, [0] * array.ndim)


class BaseReader:
  """The fingerprint is of the values in bfloat16, so it is the same for any mesh, stacking, file format and type."""

  def __init__(self, source: Source, layout: Layout) -> None:
    self._source = source
    self._layout = layout
    self._stored = _by_name(source.weights)
    self.fingerprint: dict[str, str] = {}  # of the frozen weights that were read

  def _stored_layers(self, name: str) -> Iterator[jax.Array]:
    for weight in self._stored[name]:
      yield from self._source.layers_of(weight, self._layout)

  def _matrices(self, name: str) -> Iterator[tuple[jax.Array, list[int]]]:
    """Each layer's values and checksums. Codes are summed as they are, since devices round their values differently."""
    stored = self._stored[name][0]
    if not stored.is_quantized:
      for values in self._stored_layers(name):
        yield values, [_checksum(values.astype(jnp.bfloat16))]
      return
    for codes, scales in zip(self._stored_layers(name), self._stored_layers(f"{name}_scale"), strict=True):
      yield _dequantized(codes, scales, tiled_dim(stored)), [_checksum(codes), _checksum(scales)]

  def layers(self, weights: Iterable[WeightInfo]) -> Iterator[tuple[WeightInfo, int, jax.Array]]:
    """Each of these weights, each of its layers, and that layer's unquantized values. Companions are passed over."""
    for name, group in _by_name(weight for weight in weights if not weight.companion).items():
      places = [(weight, layer) for weight in group for layer in range(layer_count(weight))]
      sums = []
      for (weight, layer), (values, checksums) in zip(places, self._matrices(name), strict=True):
        sums += checksums
        yield weight, layer, values
      if group[0].is_base:
        self.fingerprint[name] = hashlib.sha256(str(sums).encode()).hexdigest()[:16]

  def verify(self, record: BaseRecord, adapters: object, base: object) -> None:
    """Refuses a base other than the recorded one, once it has been read."""
    changed = [name for name, digest in self.fingerprint.items() if record.fingerprint.get(name, digest) != digest]
    if not changed:
      return
    remedy = (
      "Name the base as it was then, with hf_model_path, or with load_parameters_path and lora.lora_restore_path."
    )
    if record.revision:
      remedy += f" `hf download {record.source} --revision {record.revision} --local-dir FOLDER` fetches it."
    raise UsageError(
      f"The adapters in {adapters} were trained on another base than {base} is now. "
      f"These weights differ: {abbreviate(changed, 3)}.\n{remedy}"
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6), donate_argnums=0)
def _with_layer(
  held: list[jax.Array],
  values: jax.Array,
  layer: int,
  stacked_on: int | None,
  quantization: Quantization | None,
  dim: int,
  shardings: tuple[Any, ...],
) -> list[jax.Array]:
  """`held` is a weight, or its codes and their scales. `values` become one of its layers."""
  parts = quantization.quantize(values, dim) if quantization else [values.astype(held[0].dtype)]
  if stacked_on is not None:
    parts = [jax.lax.dynamic_update_index_in_dim(whole, part, layer, stacked_on) for whole, part in zip(held, parts)]
  return list(jax.lax.with_sharding_constraint(tuple(parts), shardings))


def onto_devices(
  reader: BaseReader, weights: Sequence[WeightInfo], abstract: Params, quantization: Quantization | None
) -> Params:
  """These weights, with the types and shardings that they have in `abstract`."""
  like = traverse_util.flatten_dict(abstract["params"])
  arrays = {weight.keys: jnp.zeros(weight.shape, weight.dtype, device=like[weight.keys].sharding) for weight in weights}
  scales = {weight.matrix_keys: weight.keys for weight in weights if weight.companion == "scale"}

  for weight, layer, values in reader.layers(weights):
    is_quantized = weight.keys in scales
    keys = [weight.keys, scales[weight.keys]] if is_quantized else [weight.keys]
    how = (quantization, tiled_dim(weight)) if is_quantized else (None, 0)
    shardings = tuple(like[key].sharding for key in keys)
    held = _with_layer([arrays[key] for key in keys], values, layer, weight.stacked_on, *how, shardings)
    arrays.update(zip(keys, held))
  return as_params(weights, lambda weight: jax.device_put(arrays[weight.keys], like[weight.keys].sharding))
