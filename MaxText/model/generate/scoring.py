"""The log-likelihood of given continuations, in batches of a few shapes."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model import head
from MaxText.model.protocol import LanguageModel
from MaxText.sharding.layout import Layout
from MaxText.system.errors import RunError

_PIECE = 32  # places in each row whose logits exist at once
_FULL_BATCH_LENGTH = 2048  # longer rows go in smaller batches

Pair = tuple[Sequence[int], Sequence[int]]  # a context and its continuation, of which neither is empty


class Score(NamedTuple):
  log_likelihood: float
  is_greedy: bool  # whether each token is the likeliest at its place


@dataclass(frozen=True)
class Batching:
  most_rows: int
  rows_multiple: int  # that the mesh shares evenly
  length: int  # the most tokens that the model reads

  def rows(self, length: int, waiting: int) -> int:
    """The size of a batch of rows of this length, when so many are to be done in all."""
    wanted = min(self.most_rows, self.most_rows * _FULL_BATCH_LENGTH // length, waiting)
    return max(1, -(-wanted // self.rows_multiple)) * self.rows_multiple


@dataclass
class _Row:
  """Pairs that differ only in their last token, as the letters of a multiple choice do, share one."""

  inputs: tuple[int, ...]
  places: list[int] = field(default_factory=list)  # within the inputs, after which the targets stand
  targets: list[int] = field(default_factory=list)
  spans: dict[int, slice] = field(default_factory=dict)  # of those two, by the number of their pair

  def add(self, number: int, continuation: Sequence[int]) -> None:
    self.spans[number] = slice(len(self.targets), len(self.targets) + len(continuation))
    self.places += range(len(self.inputs) - len(continuation), len(self.inputs))
    self.targets += continuation


def _width(tokens: int) -> int:
  return max(2 * _PIECE, 1 << (tokens - 1).bit_length())


def _rows(pairs: Sequence[Pair], length: int) -> list[_Row]:
  """The longest first, so that a lack of memory shows at once. A context loses its beginning if it must."""
  rows = []
  newest: dict[tuple[int, ...], _Row] = {}
  for number, (context, continuation) in enumerate(pairs):
    inputs = (*context, *continuation)[:-1][-length:]
    if inputs not in newest or len(newest[inputs].targets) + len(continuation) > _width(len(inputs)):
      newest[inputs] = _Row(inputs)
      rows.append(newest[inputs])
    newest[inputs].add(number, continuation)
  return sorted(rows, key=lambda row: -len(row.inputs))


def _padded(rows: Sequence[Sequence[int]], shape: tuple[int, int]) -> np.ndarray:
  array = np.zeros(shape, np.int32)
  for padded, row in zip(array, rows):
    padded[: len(row)] = row
  return array


@functools.partial(jax.jit, static_argnums=0)
def _score_targets(
  layout: Layout, model: LanguageModel, inputs: jax.Array, places: jax.Array, targets: jax.Array, pieces: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """Each target's log-probability, and whether it is the likeliest; of the first `pieces` only.

  inputs: [rows, length], whose padding comes last, where no token sees it. The others: [rows, width].
  """
  positions = jnp.broadcast_to(jnp.arange(inputs.shape[1]), inputs.shape)
  is_real = positions <= places.max(1, keepdims=True)  # RoPE may depend on the length
  hidden, _ = model.hidden(inputs, positions, is_real.astype(jnp.int32))

  def score_piece(piece: jax.Array, results: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    start = piece * _PIECE
    own_places = jax.lax.dynamic_slice_in_dim(places, start, _PIECE, 1)
    own_targets = jax.lax.dynamic_slice_in_dim(targets, start, _PIECE, 1)
    logits = head.logits(model, jnp.take_along_axis(hidden, own_places[..., None], 1))  # [rows, piece, vocab]

    # A sum works on a split vocabulary, where indexing would gather it.
    is_target = jax.nn.one_hot(own_targets, logits.shape[-1], dtype=bool)
    scores = jnp.where(is_target, jax.nn.log_softmax(logits), 0).sum(-1), logits.argmax(-1) == own_targets
    return jax.tree.map(lambda whole, new: jax.lax.dynamic_update_slice_in_dim(whole, new, start, 1), results, scores)

  results = jax.lax.fori_loop(0, pieces, score_piece, (jnp.zeros(places.shape), jnp.zeros(places.shape, bool)))
  return jax.tree.map(layout.constrain_to, results)  # whole, for every process to read


def score(
  model: LanguageModel, layout: Layout, pairs: Sequence[Pair], batching: Batching
) -> Iterator[tuple[int, Score]]:
  """Each pair's number and score, in any order. No continuation may be longer than `batching.length`."""
  rows = _rows(pairs, batching.length)
  done = 0
  while done < len(rows):
    width = _width(len(rows[done].inputs))
    length = min(width, batching.length)
    size = batching.rows(length, len(rows))
    batch = rows[done : done + size]
    done += size

    inputs = _padded([row.inputs for row in batch], (size, length))
    places = _padded([row.places for row in batch], (size, width))
    targets = _padded([row.targets for row in batch], (size, width))
    pieces = np.int32(-(-max(len(row.targets) for row in batch) // _PIECE))
    log_probs, is_likeliest = jax.device_get(_score_targets(layout, model, inputs, places, targets, pieces))

    for index, row in enumerate(batch):
      if np.isnan(log_probs[index, : len(row.targets)]).any():
        raise RunError("The model's logits are not finite. Check its weights, or try dtype=float32.")
      for number, span in row.spans.items():
        yield number, Score(float(log_probs[index, span].sum(dtype=float)), bool(is_likeliest[index, span].all()))
