"""The `nan` mode: marks the values that failed a check, in place of raising."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def poison(tree: Any, failed: Any) -> Any:
  """`failed` is a scalar. Leaves that are not numeric arrays or Python floats, such as PRNG keys, pass through."""
  if not isinstance(failed, jax.core.Tracer):
    if not failed:
      return tree
    failed = True  # on no device, so that leaves may be on any
  return jax.tree.map(lambda leaf: _poison_leaf(leaf, failed), tree)


def _poison_leaf(leaf: Any, failed: Any) -> Any:
  if not isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex):
    return leaf
  dtype = leaf.dtype if hasattr(leaf, "dtype") else np.dtype(type(leaf))
  if jnp.issubdtype(dtype, jnp.inexact):
    mark: Any = np.nan
  elif jnp.issubdtype(dtype, jnp.integer):
    mark = jnp.iinfo(dtype).max
  elif jnp.issubdtype(dtype, jnp.bool_):
    mark = True
  else:
    return leaf

  if failed is True and not isinstance(leaf, jax.core.Tracer):
    if isinstance(leaf, jax.Array):
      whole = np.broadcast_to(np.array(mark, dtype), leaf.shape)
      return jax.make_array_from_callback(leaf.shape, leaf.sharding, whole.__getitem__)
    return np.full_like(leaf, mark) if isinstance(leaf, np.ndarray) else type(leaf)(mark)

  leaf = jnp.asarray(leaf)
  if mark is np.nan:
    # A product poisons the gradient too. Its factor is 1 unless the check failed, since 0 * NaN would reach it anyway.
    return jnp.where(failed, leaf * jnp.where(failed, mark, 1.0), leaf)
  return jnp.where(failed, np.array(jnp.iinfo(leaf.dtype).max if mark is not True else mark, leaf.dtype), leaf)
