"""Continues a batch of prompts, a token at a time."""

import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.generate.decoders import PROMPT_PIECE, TokenDecoder
from MaxText.model.generate.sampling import Sampler
from MaxText.sharding.layout import Layout
from MaxText.system.errors import RunError


@dataclass(frozen=True)
class Limits:
  length: int  # of prompt and output together
  stops: Collection[int] = ()
  new_tokens: int = 0  # 0 is unlimited
  piece: int = 0  # the prompts' tokens that are read at once. 0 fits them, and so compiles anew for other lengths


@functools.partial(jax.jit, static_argnums=(0, 1))
def _choose(sampler: Sampler, layout: Layout, logits: jax.Array, seed: int, rows: jax.Array, step: int) -> jax.Array:
  """-1 stands for logits that are not numbers."""
  keys = jax.vmap(lambda row: jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), row), step))(rows)
  tokens = jnp.where(jnp.isnan(logits).any(-1), -1, sampler(logits, keys))
  return layout.constrain(tokens[:, None].astype(jnp.int32), (None, None))


@functools.partial(jax.jit, static_argnums=0)
def _penalize(sampler: Sampler, logits: jax.Array, is_seen: jax.Array, new: jax.Array) -> tuple[jax.Array, jax.Array]:
  """logits, is_seen: [rows, vocab]. new: [rows, 1], the tokens that are now seen too."""
  is_seen |= new == jnp.arange(logits.shape[1])[None]
  return sampler.penalized(logits, is_seen), is_seen


def _seen_in(prompts: Sequence[Sequence[int]], vocab: int) -> np.ndarray:
  """[rows, vocab]"""
  return np.stack([np.bincount(prompt, minlength=vocab) > 0 for prompt in prompts])


def read_width(longest: int, piece: int = 0) -> tuple[int, int]:
  """The length to which prompts are padded, and that of the pieces in which they are read."""
  piece = piece or min(PROMPT_PIECE, max(16, 1 << (longest - 1).bit_length()))
  return -(-longest // piece) * piece, piece


def generate(
  decoder: TokenDecoder,
  layout: Layout,
  prompts: Sequence[Sequence[int]],
  sampler: Sampler,
  limits: Limits,
  seed: int,
  first: int = 0,
) -> Iterator[list[int | None]]:
  """Each row's next token, or None once it has ended. A row's draws depend on the seed and its number, from `first`."""
  lengths = np.array([len(prompt) for prompt in prompts], np.int32)
  width, piece = read_width(int(lengths.max()), limits.piece)
  padded = np.array([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], np.int32)
  room = np.minimum(limits.length - lengths, limits.new_tokens or limits.length)

  decoder.begin(width - lengths, width + 1)
  for start in range(0, width, piece):
    logits = decoder(padded[:, start : start + piece])

  goes_on = room > 0
  rows = np.arange(first, first + len(prompts), dtype=np.int32)
  is_seen = _seen_in(prompts, logits.shape[1]) if sampler.repetition_penalty != 1 else None
  chosen = padded[:, -1:]
  for step in range(room.max()):
    if is_seen is not None:
      logits, is_seen = _penalize(sampler, logits, is_seen, chosen)
    chosen = _choose(sampler, layout, logits, seed, rows, step)
    if step + 1 < room.max():
      logits = decoder(chosen)  # the devices work on the next token while the host reads this one
    tokens = np.asarray(chosen)[:, 0]
    if (goes_on & (tokens < 0)).any():
      raise RunError("The model's logits are not finite. Check its weights, or try dtype=float32.")
    goes_on &= (step < room) & ~np.isin(tokens, list(limits.stops))
    if not goes_on.any():
      return
    yield [int(token) if is_alive else None for token, is_alive in zip(tokens, goes_on)]
