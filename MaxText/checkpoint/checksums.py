"""Checksums of arrays, computed on their devices. They do not depend on the mesh."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def by_path(tree: Any) -> dict[str, Any]:
  return {
    jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
  }


def _checksum(x: jax.Array) -> jax.Array:
  """Each element's bits, mixed with its place, summed modulo 2^32."""
  mixed = jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}").astype(jnp.uint32)
  for dimension in range(x.ndim):
    mixed = mixed * np.uint32(0x9E3779B1) + jax.lax.broadcasted_iota(jnp.uint32, x.shape, dimension)
  return ((mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA6B)).sum()


_of_all = jax.jit(lambda arrays: jnp.stack([_checksum(x) for x in arrays]))


def checksums(tree: Any) -> dict[str, str]:
  """For each path, the type and the sum: `float32:0badf00d`."""
  arrays = by_path(tree)
  sums = np.asarray(_of_all(list(arrays.values()))).tolist()
  return {path: f"{x.dtype}:{total:08x}" for (path, x), total in zip(arrays.items(), sums)}
