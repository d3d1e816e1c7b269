"""Feeds a model a few tokens at a time, and gives the logits that follow."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from MaxText.model import abilities, head
from MaxText.model.layers.attention import SelfAttention
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.delta_net import GatedDeltaNet
from MaxText.model.layers.kv_cache import SLOT_AXIS, KVArrays, KVCache, RecurrentState, has_slots
from MaxText.model.layers.rope_stretch import DynamicStretch, Stretch
from MaxText.model.layers.stack import Stack
from MaxText.model.protocol import LanguageModel
from MaxText.model.transformer import Transformer
from MaxText.sharding.layout import RESIDUAL
from MaxText.system.log import log

_LEAST_SLOTS = 128
PROMPT_PIECE = 512  # tokens read at once, which bounds the attention scores
LayerArrays = dict[str, KVArrays | RecurrentState]  # by `layer_path`, for one layer. Scanned layers come first


def _with_leaves(function: Callable[..., Any], static: tuple[int, ...] = (), **options: Any) -> Callable[..., Any]:
  """Compiles `function(module, ...)`, to be called with the module's structure and leaves: flattening one is slow."""
  return jax.jit(
    lambda structure, leaves, *rest: function(structure.unflatten(leaves), *rest),
    static_argnums=(0, *static),
    **options,
  )


def _attentions(layer: nnx.Module) -> list[SelfAttention | GatedDeltaNet]:
  return [module for _, module in nnx.iter_modules(layer) if isinstance(module, SelfAttention | GatedDeltaNet)]


def empty_cache(layer: nnx.Module, rows: int, slots: int) -> LayerArrays:
  return {attention.layer_path: attention.empty_cache(rows, slots) for attention in _attentions(layer)}


@functools.partial(_with_leaves, static=(2, 3, 4))
def _empty_caches(layers: Any, stack: Stack | None, rows: int, slots: int) -> LayerArrays:
  if stack is None:
    return empty_cache(layers, rows, slots)
  return jax.vmap(lambda index: empty_cache(stack.layer_at(layers, index), rows, slots))(jnp.arange(stack.depth))


@_with_leaves
def _embed(ends: Transformer, tokens: jax.Array, start: jax.Array, pads: jax.Array) -> tuple[jax.Array, jax.Array]:
  """tokens: [rows, count]. Returns their embeddings, and their positions, which are negative for padding."""
  positions = start + jnp.arange(tokens.shape[1])[None] - pads[:, None]
  return ends.embed(tokens, positions), positions


def _layer(
  layer: Any, x: jax.Array, arrays: LayerArrays, positions: jax.Array, start: jax.Array, pads: jax.Array, end: jax.Array
) -> tuple[jax.Array, LayerArrays]:
  slots = next((each[0].shape[SLOT_AXIS] for each in arrays.values() if has_slots(each)), 0)
  segment_ids = (jnp.arange(slots)[None] >= pads[:, None]).astype(jnp.int32)  # [rows, slots]
  lengths = end - pads[:, None]
  cache = {
    attention.layer_path: KVCache(arrays[attention.layer_path], start, segment_ids, attention.ctx.layout, lengths)
    for attention in _attentions(layer)
  }
  x, _ = layer(x, positions, (positions >= 0).astype(jnp.int32), cache)
  return x, {path: each.arrays for path, each in cache.items()}


@functools.partial(_with_leaves, static=(2,), donate_argnums=4)
def _layers(
  layers: Any, stack: Stack | None, x: jax.Array, arrays: LayerArrays, *context: jax.Array
) -> tuple[jax.Array, LayerArrays]:
  """One layer, or all that a stack scans. Taking those apart would hold their weights twice."""
  if stack is None:
    return _layer(layers, x, arrays, *context)

  def step(index: jax.Array, carry: tuple[jax.Array, LayerArrays]) -> tuple[jax.Array, LayerArrays]:
    x, stacked = carry
    x, own = _layer(stack.layer_at(layers, index), x, jax.tree.map(lambda array: array[index], stacked), *context)
    return x, jax.tree.map(lambda array, new: jax.lax.dynamic_update_index_in_dim(array, new, index, 0), stacked, own)

  return jax.lax.fori_loop(0, stack.depth, step, (x, arrays))


@_with_leaves
def _last_logits(ends: Transformer, x: jax.Array) -> jax.Array:
  return ends.logits(ends.decoder.decoder_norm(x[:, -1:]))[:, 0]


@functools.partial(jax.jit, static_argnums=1)
def _longer(arrays: LayerArrays, extra: int) -> LayerArrays:
  padding = [(0, 0)] * 4
  padding[SLOT_AXIS] = (0, extra)
  growing = {path: each for path, each in arrays.items() if has_slots(each)}
  return arrays | jax.tree.map(lambda array: jnp.pad(array, [(0, 0)] * (array.ndim - 4) + padding), growing)


def slots_for(tokens: int) -> int:
  return max(_LEAST_SLOTS, 1 << (tokens - 1).bit_length())


def _without_layers(model: Transformer) -> Transformer:
  ends = copy.copy(model)
  ends.decoder = copy.copy(model.decoder)
  for stack in model.decoder.stacks:
    for attribute in stack.attributes:
      delattr(ends.decoder, attribute)
  return ends


def _parts(model: Transformer) -> Iterator[tuple[nnx.Module, Stack | None]]:
  """The modules that a token passes. A stack's scanned layers are one, and come with their Stack."""
  ends = _without_layers(model)
  yield ends, None
  for stack in model.decoder.stacks:
    for attribute in stack.attributes:
      yield getattr(model.decoder, attribute), stack if stack.scan else None
  yield ends, None


def _stretches(model: Transformer) -> set[Stretch]:
  return {heads.rope.stretch for heads in abilities.attention_heads(model) if heads.rope.stretch}


class CachedDecoder:
  """The cache doubles as it fills, so its memory and the work of attending follow the tokens so far.

  With `layer_by_layer`, each layer is a program of its own: like layers then compile once, but each costs a dispatch.
  Each size of the cache compiles anew, unless it is within `reserved` tokens.

  When a text's length changes RoPE's frequencies, all that the cache holds is out of date, and the text is read anew.
  """

  def __init__(self, model: Transformer, layer_by_layer: bool, reserved: int = 0) -> None:
    self._reserved = reserved
    self._stretches = _stretches(model)
    self._structures = []
    self._stacks = []
    shared: dict[Any, Any] = {}  # equal structures as one object, which JAX then need not compare
    for module, stack in _parts(model):
      structure = jax.tree.structure(module)
      self._structures.append(shared.setdefault(structure, structure))
      self._stacks.append(stack)

    self._step = self._through if layer_by_layer else jax.jit(self._through, donate_argnums=1)
    self.use(model)

  def use(self, model: Transformer) -> None:
    """Takes other weights of the same model, and keeps what is compiled."""
    self._leaves = [jax.tree.leaves(module) for module, _ in _parts(model)]

  def _through(self, leaves: Any, cache: list[LayerArrays], tokens: Any, start: Any, pads: Any, end: Any) -> Any:
    embedder, *layers, ends = zip(self._structures, leaves)
    x, positions = _embed(*embedder, tokens, start, pads)
    extended = []
    for layer, stack, arrays in zip(layers, self._stacks[1:], cache):
      x, arrays = _layers(*layer, stack, x, arrays, positions, start, pads, end)
      extended.append(arrays)
    return _last_logits(*ends, x), extended

  def begin(self, pads: np.ndarray, tokens: int) -> None:
    """`pads` says how many of each row's first tokens are padding; at least `tokens` will follow."""
    self._pads = pads
    self._used = 0
    self._read: list[Any] = []  # each [rows, count], kept only if they may have to be read anew
    self._slots = slots_for(max(tokens, self._reserved))
    layers = list(zip(self._structures, self._leaves, self._stacks))[1:-1]
    self._cache = [_empty_caches(*layer, len(pads), self._slots) for layer in layers]

  def end(self) -> None:
    """Frees the cache."""
    self._cache = []

  def __call__(self, tokens: Any) -> jax.Array:
    """[rows, count] to the logits after the last, [rows, vocab]."""
    end = self._used + tokens.shape[1]
    if self._stretches:
      self._read.append(tokens)
    return self._read_anew() if self._outdates_cache(end) else self._extend(tokens, end)

  def _outdates_cache(self, end: int) -> bool:
    """Whether a row that has begun gets other frequencies once `end` slots are filled."""
    pads = self._pads[self._pads < self._used]
    return any((each.stage(self._used - pads) != each.stage(end - pads)).any() for each in self._stretches)

  def _read_anew(self) -> jax.Array:
    """Starts again, with the padding that makes whole pieces, so that few shapes are compiled."""
    tokens = np.concatenate(jax.device_get(self._read), 1)
    lengths = tokens.shape[1] - self._pads
    longest = int(lengths.max())
    piece = min(PROMPT_PIECE, slots_for(longest))
    width = longest + -longest % piece
    padded = np.pad(tokens, ((0, 0), (width, 0)))[:, -width:]

    self.end()
    self.begin(width - lengths, width + 1)
    self._read.append(padded)
    for start in range(0, width, piece):
      logits = self._extend(padded[:, start : start + piece], width)
    return logits

  def _extend(self, tokens: Any, end: int) -> jax.Array:
    """Reads tokens of a text that ends at the slot `end`."""
    start = np.int32(self._used)
    self._used += tokens.shape[1]
    extra = slots_for(self._used) - self._slots
    if extra > 0:
      self._cache = [_longer(arrays, extra) for arrays in self._cache]
      self._slots += extra

    logits, self._cache = self._step(self._leaves, self._cache, tokens, start, self._pads, np.int32(end))
    return logits


@jax.jit
def _logits_at(model: LanguageModel, rows: jax.Array, last: jax.Array) -> jax.Array:
  """rows: [rows, slots], each with padding after its place `last`. Returns [rows, vocab], of the rows in `last`."""
  positions = jnp.broadcast_to(jnp.arange(rows.shape[1]), rows.shape)
  is_real = positions <= jnp.pad(last, (0, len(rows) - len(last)))[:, None]  # RoPE may depend on the length
  hidden, _ = model.hidden(rows, positions, is_real.astype(jnp.int32))
  return head.logits(model, jnp.take_along_axis(hidden[: len(last)], last[:, None, None], 1))[:, 0]


class UncachedDecoder:
  """Reads the whole row each time. A user's code may mix tokens in ways that no cache of ours knows."""

  def __init__(self, model: LanguageModel, most_tokens: int, reserved: int = 0, rows_multiple: int = 1) -> None:
    self._model = model
    self._most_tokens = most_tokens  # a model with learned positions knows no more
    self._reserved = reserved
    self._rows_multiple = rows_multiple

  def use(self, model: LanguageModel) -> None:
    self._model = model

  def begin(self, pads: np.ndarray, tokens: int) -> None:
    self._pads = pads
    self._tokens = np.zeros((len(pads), 0), np.int32)

  def end(self) -> None:
    """Nothing stays on the devices."""

  def __call__(self, tokens: Any) -> jax.Array:
    """[rows, count] to the logits after the last, [rows, vocab]."""
    self._tokens = np.concatenate([self._tokens, np.asarray(tokens)], 1)
    slots = min(slots_for(max(self._tokens.shape[1], self._reserved)), self._most_tokens)
    lengths = np.clip(self._tokens.shape[1] - self._pads, 0, slots)  # a row that has ended may run beyond them

    rows = np.zeros((len(lengths) + -len(lengths) % self._rows_multiple, slots), np.int32)
    for row, own, pad, length in zip(rows, self._tokens, self._pads, lengths):
      row[:length] = own[pad : pad + length]
    return _logits_at(self._model, rows, np.maximum(lengths - 1, 0))


TokenDecoder = CachedDecoder | UncachedDecoder


def rows_multiple(ctx: LayerContext) -> int:
  """The fewest rows that the devices, and a pipeline's microbatches, share evenly."""
  ways = ctx.layout.size(ctx.layout.requested_axes(RESIDUAL)[0])
  return ways * (ctx.pipeline.microbatches if ctx.pipeline else 1)


def decoder_for(model: Any, most_tokens: int, platform: str, reserved: int = 0) -> TokenDecoder:
  """Rows of up to `reserved` tokens all run the same programs."""
  if isinstance(model, Transformer) and model.ctx.pipeline:  # a cache would bring every layer to every stage
    return UncachedDecoder(model, most_tokens, reserved, rows_multiple(model.ctx))
  if abilities.has_only_our_layers(model):
    for stretch in _stretches(model):
      if isinstance(stretch, DynamicStretch) and stretch.original_length < most_tokens:
        log(f"Beyond {stretch.original_length:,} tokens, dynamic RoPE makes each new token read the whole text anew.")
    return CachedDecoder(model, platform == "cpu", reserved)
  return UncachedDecoder(model, most_tokens, reserved)
