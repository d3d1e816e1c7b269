"""Feeds a model a few tokens at a time, and gives the logits that follow."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.layers.block import Block
from MaxText.model.layers.kv_cache import SLOT_AXIS, KVArrays, KVCache
from MaxText.model.transformer import Transformer

_LEAST_SLOTS = 128
Entries = dict[str, KVArrays]


def _with_leaves(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
  """Compiles `function(module, ...)`, to be called with the module's structure and leaves: flattening one is slow."""
  return jax.jit(
    lambda structure, leaves, *rest: function(structure.unflatten(leaves), *rest), static_argnums=0, **options
  )


@_with_leaves
def _embed(embedder: Any, tokens: jax.Array, start: jax.Array, pads: jax.Array) -> tuple[jax.Array, jax.Array]:
  return embedder(tokens), start + jnp.arange(tokens.shape[1])[None] - pads[:, None]


@functools.partial(_with_leaves, donate_argnums=3)
def _layer(
  layer: Block, x: jax.Array, entries: Entries, positions: jax.Array, start: jax.Array, pads: jax.Array
) -> Any:
  slots = jax.tree.leaves(entries)[0].shape[SLOT_AXIS]
  segments = (jnp.arange(slots)[None] >= pads[:, None]).astype(jnp.int32)
  caches = {name: KVCache(entry, start, segments, layer.ctx.layout) for name, entry in entries.items()}
  x, _ = layer(x, positions, (positions >= 0).astype(jnp.int32), caches)
  return x, {name: cache.entry for name, cache in caches.items()}


@_with_leaves
def _last_logits(ends: Transformer, x: jax.Array) -> jax.Array:
  return ends.project(ends.decoder.decoder_norm(x[:, -1:]))[:, 0]


@functools.partial(jax.jit, static_argnums=1)
def _longer(entries: Entries, extra: int) -> Entries:
  return jax.tree.map(lambda x: jnp.pad(x, [(0, extra * (dim == SLOT_AXIS)) for dim in range(x.ndim)]), entries)


def _slots_for(tokens: int) -> int:
  return max(_LEAST_SLOTS, 1 << (tokens - 1).bit_length())


class CachedDecoder:
  """The cache doubles as it fills, so its memory and the work of attending follow the tokens so far.

  With `layer_by_layer`, each layer is a program of its own: like layers then compile once, but each costs a dispatch.
  """

  def __init__(self, model: Transformer, layer_by_layer: bool) -> None:
    layers = [layer for stack in model.decoder.stacks for layer in stack.layers(model.decoder)]
    ends = copy.copy(model)
    ends.decoder = copy.copy(model.decoder)
    for name in [name for name in vars(ends.decoder) if name.startswith(tuple(s.name for s in model.decoder.stacks))]:
      delattr(ends.decoder, name)
    self._leaves, self._structures = zip(*map(jax.tree.flatten, (model.token_embedder, *layers, ends)))
    shared: dict[Any, Any] = {}  # equal structures as one object, which JAX then need not compare
    self._structures = tuple(shared.setdefault(structure, structure) for structure in self._structures)
    self._empty = functools.cache(
      lambda structure: jax.jit(layers[self._structures.index(structure) - 1].empty_cache, static_argnums=(0, 1))
    )
    self._step = self._through if layer_by_layer else jax.jit(self._through, donate_argnums=1)

  def _through(self, leaves: Any, entries: list[Entries], tokens: Any, start: Any, pads: Any) -> Any:
    embedder, *layers, ends = zip(self._structures, leaves)
    (x, positions), kept = _embed(*embedder, tokens, start, pads), []
    for layer, own in zip(layers, entries):
      x, own = _layer(*layer, x, own, positions, start, pads)
      kept.append(own)
    return _last_logits(*ends, x), kept

  def begin(self, pads: np.ndarray, tokens: int) -> None:
    """`pads` says how many of each row's first tokens are padding; at least `tokens` will follow."""
    self._pads, self._used, self._slots = pads, 0, _slots_for(tokens)
    self._entries = [self._empty(structure)(len(pads), self._slots) for structure in self._structures[1:-1]]

  def __call__(self, tokens: Any) -> jax.Array:
    """[rows, count] to the logits after the last, [rows, vocab]."""
    start, self._used = np.int32(self._used), self._used + tokens.shape[1]
    if extra := max(_slots_for(self._used) - self._slots, 0):
      self._entries, self._slots = [_longer(entries, extra) for entries in self._entries], self._slots + extra
    logits, self._entries = self._step(self._leaves, self._entries, tokens, start, self._pads)
    return logits


class UncachedDecoder:
  """For a user's block, which may mix tokens in ways that no cache of ours knows: reads the whole row each time."""

  def __init__(self, model: Transformer) -> None:
    self._model = model

  def begin(self, pads: np.ndarray, tokens: int) -> None:
    self._pads, self._tokens = pads, np.zeros((len(pads), 0), np.int32)

  def __call__(self, tokens: Any) -> jax.Array:
    self._tokens = np.concatenate([self._tokens, np.asarray(tokens)], 1)
    used, rows = self._tokens.shape[1], np.zeros((len(self._pads), _slots_for(self._tokens.shape[1])), np.int32)
    for row, own, pad in zip(rows, self._tokens, self._pads):
      row[: used - pad] = own[pad:]
    return self._model(rows)[np.arange(len(rows)), np.maximum(used - 1 - self._pads, 0)]


TokenDecoder = CachedDecoder | UncachedDecoder


def decoder_for(model: Transformer, is_custom: bool, platform: str) -> TokenDecoder:
  return UncachedDecoder(model) if is_custom else CachedDecoder(model, layer_by_layer=platform == "cpu")
