"""The `nan` mode: marks the values that failed a check, in place of raising."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def poison(tree: Any, failed: Any) -> Any:
  """Marks the tree's numeric arrays and Python floats if `failed`, a NumPy or traced scalar."""
  if not isinstance(failed, jax.core.Tracer) and not failed:
    return tree
  return jax.tree.map(lambda leaf: _poison_leaf(leaf, failed), tree)


def _poison_leaf(leaf: Any, failed: Any) -> Any:
  if not isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex):
    return leaf
  if not isinstance(failed, jax.core.Tracer) and not isinstance(leaf, jax.core.Tracer):
    return _filled(leaf)

  leaf = jnp.asarray(leaf)
  if jnp.issubdtype(leaf.dtype, jnp.inexact):
    # A product poisons the gradient too. Its factor is 1 unless the check failed, or 0 * NaN would always reach it.
    return jnp.where(failed, leaf * jnp.where(failed, np.nan, 1.0), leaf)
  mark = _mark(leaf.dtype)
  return leaf if mark is None else jnp.where(failed, mark, leaf)


def _filled(leaf: Any) -> Any:
  """A concrete leaf of marks, of the same type and on the same devices."""
  mark = _mark(leaf.dtype if hasattr(leaf, "dtype") else type(leaf))
  if mark is None:
    return leaf
  if isinstance(leaf, np.ndarray):
    return np.full_like(leaf, mark)
  if not isinstance(leaf, jax.Array):
    return type(leaf)(mark)
  if not leaf.committed:
    return jnp.full_like(leaf, mark)
  return jax.make_array_from_callback(leaf.shape, leaf.sharding, np.broadcast_to(mark, leaf.shape).__getitem__)


def _mark(dtype: Any) -> np.ndarray | None:
  """The value that stands for failure in this type, if it has one."""
  if jnp.issubdtype(dtype, jnp.inexact):
    return np.array(np.nan, dtype)
  if jnp.issubdtype(dtype, jnp.integer):
    return np.array(jnp.iinfo(dtype).max, dtype)
  return np.array(True) if jnp.issubdtype(dtype, jnp.bool_) else None  # None for PRNG keys
