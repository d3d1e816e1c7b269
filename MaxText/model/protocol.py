"""All that the trainer may assume of a model. `abilities.py` has what a model may offer beyond it."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import jax
from jax.typing import ArrayLike


class StepAux(NamedTuple):
  """What a forward pass gives beside its hidden states. All of it is summed over real tokens."""

  loss: ArrayLike = 0.0  # auxiliary losses, such as a router's
  metrics: Mapping[str, jax.Array] = {}  # as name/layer path, so that two blocks cannot overwrite each other


class LanguageModel(Protocol):
  """A Flax NNX module."""

  def hidden(self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, StepAux]:
    """Each argument: [batch, length]; segment 0 is padding. Returns [batch, length, embed], ready for the head."""
    ...

  def output_matrix(self) -> jax.Array:
    """[embed, vocab]"""
    ...


METHODS = {"hidden": ("tokens", "positions", "segment_ids"), "output_matrix": ()}
