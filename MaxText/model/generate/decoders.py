"""Feeds a model a few tokens at a time, and gives the logits that follow."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from MaxText.model import abilities, head
from MaxText.model.layers.attention import SelfAttention
from MaxText.model.layers.kv_cache import SLOT_AXIS, KVArrays, KVCache
from MaxText.model.protocol import LanguageModel
from MaxText.model.transformer import Transformer

_LEAST_SLOTS = 128
LayerArrays = dict[str, KVArrays]  # by the `layer_path` of each attention in a layer


def _with_leaves(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
  """Compiles `function(module, ...)`, to be called with the module's structure and leaves: flattening one is slow."""
  return jax.jit(
    lambda structure, leaves, *rest: function(structure.unflatten(leaves), *rest), static_argnums=0, **options
  )


def _attentions(layer: nnx.Module) -> list[SelfAttention]:
  return [module for _, module in nnx.iter_modules(layer) if isinstance(module, SelfAttention)]


def empty_cache(layer: nnx.Module, rows: int, slots: int) -> LayerArrays:
  return {attention.layer_path: attention.empty_cache(rows, slots) for attention in _attentions(layer)}


@_with_leaves
def _embed(embedder: Any, tokens: jax.Array, start: jax.Array, pads: jax.Array) -> tuple[jax.Array, jax.Array]:
  """tokens: [rows, count]. Returns their embeddings, and their positions, which are negative for padding."""
  return embedder(tokens), start + jnp.arange(tokens.shape[1])[None] - pads[:, None]


@functools.partial(_with_leaves, donate_argnums=3)
def _layer(
  layer: Any, x: jax.Array, arrays: LayerArrays, positions: jax.Array, start: jax.Array, pads: jax.Array
) -> tuple[jax.Array, LayerArrays]:
  slots = jax.tree.leaves(arrays)[0].shape[SLOT_AXIS]
  segment_ids = (jnp.arange(slots)[None] >= pads[:, None]).astype(jnp.int32)  # [rows, slots]
  cache = {
    attention.layer_path: KVCache(arrays[attention.layer_path], start, segment_ids, attention.ctx.layout)
    for attention in _attentions(layer)
  }
  x, _ = layer(x, positions, (positions >= 0).astype(jnp.int32), cache)
  return x, {path: each.arrays for path, each in cache.items()}


@_with_leaves
def _last_logits(ends: Transformer, x: jax.Array) -> jax.Array:
  return ends.logits(ends.decoder.decoder_norm(x[:, -1:]))[:, 0]


@functools.partial(jax.jit, static_argnums=1)
def _longer(arrays: LayerArrays, extra: int) -> LayerArrays:
  padding = [(0, 0)] * 4
  padding[SLOT_AXIS] = (0, extra)
  return jax.tree.map(lambda array: jnp.pad(array, padding), arrays)


def _slots_for(tokens: int) -> int:
  return max(_LEAST_SLOTS, 1 << (tokens - 1).bit_length())


def _without_layers(model: Transformer) -> Transformer:
  ends = copy.copy(model)
  ends.decoder = copy.copy(model.decoder)
  for stack in model.decoder.stacks:
    for attribute in stack.attributes:
      delattr(ends.decoder, attribute)
  return ends


class CachedDecoder:
  """The cache doubles as it fills, so its memory and the work of attending follow the tokens so far.

  With `layer_by_layer`, each layer is a program of its own: like layers then compile once, but each costs a dispatch.
  """

  def __init__(self, model: Transformer, layer_by_layer: bool) -> None:
    layers = [layer for stack in model.decoder.stacks for layer in stack.layers(model.decoder)]
    self._leaves = []
    self._structures = []
    shared: dict[Any, Any] = {}  # equal structures as one object, which JAX then need not compare
    for module in (model.token_embedder, *layers, _without_layers(model)):
      leaves, structure = jax.tree.flatten(module)
      self._leaves.append(leaves)
      self._structures.append(shared.setdefault(structure, structure))

    self._make_empty = {
      structure: jax.jit(functools.partial(empty_cache, layer), static_argnums=(0, 1))
      for structure, layer in zip(self._structures[1:-1], layers)
    }
    self._step = self._through if layer_by_layer else jax.jit(self._through, donate_argnums=1)

  def _through(self, leaves: Any, cache: list[LayerArrays], tokens: Any, start: Any, pads: Any) -> Any:
    embedder, *layers, ends = zip(self._structures, leaves)
    x, positions = _embed(*embedder, tokens, start, pads)
    extended = []
    for layer, arrays in zip(layers, cache):
      x, arrays = _layer(*layer, x, arrays, positions, start, pads)
      extended.append(arrays)
    return _last_logits(*ends, x), extended

  def begin(self, pads: np.ndarray, tokens: int) -> None:
    """`pads` says how many of each row's first tokens are padding; at least `tokens` will follow."""
    self._pads = pads
    self._used = 0
    self._slots = _slots_for(tokens)
    self._cache = [self._make_empty[structure](len(pads), self._slots) for structure in self._structures[1:-1]]

  def __call__(self, tokens: Any) -> jax.Array:
    """[rows, count] to the logits after the last, [rows, vocab]."""
    start = np.int32(self._used)
    self._used += tokens.shape[1]
    extra = _slots_for(self._used) - self._slots
    if extra > 0:
      self._cache = [_longer(arrays, extra) for arrays in self._cache]
      self._slots += extra

    logits, self._cache = self._step(self._leaves, self._cache, tokens, start, self._pads)
    return logits


@jax.jit
def _logits_at(model: LanguageModel, rows: jax.Array, last: jax.Array) -> jax.Array:
  """rows: [rows, slots], each with padding after its place `last`. Returns [rows, vocab]."""
  positions = jnp.broadcast_to(jnp.arange(rows.shape[1]), rows.shape)
  hidden, _ = model.hidden(rows, positions, jnp.ones_like(rows))
  return head.logits(model, jnp.take_along_axis(hidden, last[:, None, None], 1))[:, 0]


class UncachedDecoder:
  """Reads the whole row each time. A user's code may mix tokens in ways that no cache of ours knows."""

  def __init__(self, model: LanguageModel, most_tokens: int) -> None:
    self._model = model
    self._most_tokens = most_tokens  # a model with learned positions knows no more

  def begin(self, pads: np.ndarray, tokens: int) -> None:
    self._pads = pads
    self._tokens = np.zeros((len(pads), 0), np.int32)

  def __call__(self, tokens: Any) -> jax.Array:
    """[rows, count] to the logits after the last, [rows, vocab]."""
    self._tokens = np.concatenate([self._tokens, np.asarray(tokens)], 1)
    slots = min(_slots_for(self._tokens.shape[1]), self._most_tokens)
    lengths = np.clip(self._tokens.shape[1] - self._pads, 0, slots)  # a row that has ended may run beyond them

    rows = np.zeros((len(self._pads), slots), np.int32)
    for row, own, pad, length in zip(rows, self._tokens, self._pads, lengths):
      row[:length] = own[pad : pad + length]
    return _logits_at(self._model, rows, np.maximum(lengths - 1, 0))


TokenDecoder = CachedDecoder | UncachedDecoder


def decoder_for(model: Any, most_tokens: int, platform: str) -> TokenDecoder:
  if abilities.has_only_our_layers(model):
    return CachedDecoder(model, layer_by_layer=platform == "cpu")
  return UncachedDecoder(model, most_tokens)
