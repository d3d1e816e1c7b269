"""`optimizer_convention=torch`: shows the optimizer transformers' weights in place of ours.

Theirs is ours times a scale, plus a shift. So their gradient is ours over the scale, and so is our update theirs.
The factors are constants, which fuse into the passes that the update makes anyway.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from MaxText.checkpoint.hf.weight_map import Fold, folds
from MaxText.config import Config
from MaxText.config.hf import matching
from MaxText.sharding.weights import Params, WeightInfo
from MaxText.system.errors import UsageError


def _keys(path: jax.tree_util.KeyPath) -> tuple[Any, ...]:
  return tuple(entry.key for entry in path)


def _broadcastable(scale: np.ndarray, weight: WeightInfo) -> np.ndarray:
  """A scalar if the factors are all alike, and otherwise of the weight's rank."""
  if (scale == scale.flat[0]).all():
    return np.asarray(scale.flat[0])
  rank = len(weight.shape)
  last = max(dim for dim in range(rank) if dim != weight.stacked_on)
  dims = [last] if weight.stacked_on is None or scale.ndim == 1 else [weight.stacked_on, last]
  return np.moveaxis(scale.reshape(*scale.shape, *[1] * (rank - scale.ndim)), range(scale.ndim), dims)


def _folds_by_keys(config: Config, weights: Sequence[WeightInfo]) -> dict[tuple[Any, ...], Fold]:
  """Of the weights that differ from transformers'."""
  if not matching.has_counterpart(config):
    model = config.cite("model_class" if config.model.model_class else "decoder_block")
    raise UsageError(
      f"{config.cite('optimizer_convention')} moves the weights as transformers holds them, but {model} has no "
      "counterpart there. Leave the key out: the optimizer then moves the weights as your code holds them."
    )

  hf_config, _ = matching.nearest_hf_config(config)
  return {
    ("params", *weight.keys): Fold(_broadcastable(fold.scale, weight), fold.shift)
    for weight, fold in zip(weights, folds(config.for_model, weights, hf_config))
    if fold.shift or (fold.scale != 1).any()
  }


class Unfolding:
  """Between our trainable weights and those that the convention names. With `maxtext` it changes nothing."""

  def __init__(self, config: Config, trainable: Sequence[WeightInfo]) -> None:
    is_torch = config.optimizer.optimizer_convention == "torch"
    self._folds = _folds_by_keys(config, trainable) if is_torch else {}

  def _mapped(self, function: Callable[[jax.Array, Fold], jax.Array], tree: Params) -> Params:
    """Computes in float32, so that a factor is not rounded to a weight's type."""

    def mapped(keys: tuple[Any, ...], leaf: jax.Array) -> jax.Array:
      if keys not in self._folds:
        return leaf
      return function(leaf.astype(jnp.float32), self._folds[keys]).astype(leaf.dtype)

    return jax.tree.map_with_path(lambda path, leaf: mapped(_keys(path), leaf), tree) if self._folds else tree

  def _divided(self, tree: Params) -> Params:
    return self._mapped(lambda leaf, fold: leaf * (1 / fold.scale), tree)

  def gradients(self, grads: Params) -> Params:
    return self._divided(grads)

  def weights(self, params: Params) -> Params:
    return self._mapped(lambda weight, fold: weight * fold.scale + fold.shift, params)

  def scaled(self, params: Params) -> Params:
    """Our weights in the units of the optimizer's updates."""
    return self._mapped(lambda weight, fold: weight * fold.scale, params)

  def squared_norms(self, grads: Params) -> Params:
    """Of each of their gradients. A single factor divides the sum, since XLA might store a divided gradient."""

    def squared_norm(keys: tuple[Any, ...], grad: jax.Array) -> jax.Array:
      if keys not in self._folds:
        return jnp.sum(grad**2)
      scale = self._folds[keys].scale
      return jnp.sum((grad / scale) ** 2) if scale.ndim else jnp.sum(grad**2) / scale**2

    return jax.tree.map_with_path(lambda path, grad: squared_norm(_keys(path), grad), grads)

  def around(self, optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """An optimizer that takes and moves our weights, while `optimizer` and its state know only theirs."""

    def update(grads: Any, state: Any, params: Any = None) -> Any:
      updates, state = optimizer.update(self._divided(grads), state, self.weights(params))
      return self._divided(updates), state

    return optax.GradientTransformation(lambda params: optimizer.init(self.weights(params)), update)
