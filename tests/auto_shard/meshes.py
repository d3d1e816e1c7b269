"""What the auto-sharder's tests share."""

import math

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from MaxText.sharding.hlo.collectives import find_collectives


def mesh_of(**sizes):
  return AbstractMesh(tuple(sizes.values()), tuple(sizes))


def devices_as(**sizes):
  return Mesh(np.reshape(jax.devices()[: math.prod(sizes.values())], tuple(sizes.values())), tuple(sizes))


def shaped(*shape, dtype="float32"):
  return jax.ShapeDtypeStruct(shape, dtype)


def normal(*shape, seed=0):
  return np.random.default_rng([seed, *shape]).normal(0, shape[0] ** -0.5, shape).astype(np.float32)


def collective_bytes(compiled, mesh):
  return sum(each.bytes * each.count for each in find_collectives(compiled.as_text(), mesh))


def assert_same(got, expected, tolerance=1e-4):
  """Each leaf, relative to the largest value in it."""
  for (path, ours), theirs in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(expected), strict=True):
    if jax.dtypes.issubdtype(np.result_type(ours) if np.isscalar(ours) else ours.dtype, jax.dtypes.prng_key):
      ours, theirs = map(jax.random.key_data, (ours, theirs))
    assert jax.typeof(ours).dtype == jax.typeof(theirs).dtype and np.isfinite(theirs).all()
    scale = np.abs(np.asarray(theirs, np.float64)).max(initial=0)
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale + 1e-6, err_msg=jax.tree_util.keystr(path))
