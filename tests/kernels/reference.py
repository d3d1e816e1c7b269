"""Compares a kernel with a plain function, forward and backward."""

import jax
import numpy as np


def normal(seed, *shapes):
  generator = np.random.default_rng(seed)
  return [generator.standard_normal(shape, np.float32) for shape in shapes]


def assert_same_both_ways(kernel, plain, *inputs, tolerance=2e-5):
  (cotangent,) = normal(99, jax.eval_shape(plain, *inputs).shape)

  def both_ways(function):
    def run(*inputs):
      out, pull = jax.vjp(function, *inputs)
      return out, *pull(cotangent.astype(out.dtype))

    return jax.jit(run)(*inputs)

  for got, expected in zip(both_ways(kernel), both_ways(plain), strict=True):
    np.testing.assert_allclose(np.float32(got), np.float32(expected), atol=tolerance * max(np.abs(expected).max(), 1))
