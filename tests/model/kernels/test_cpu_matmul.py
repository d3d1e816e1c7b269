import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.model.kernels.cpu_matmul import matmul


@pytest.mark.parametrize("inner, outer", [(3, 7), (7, 3), (5, 5)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_product_and_its_gradients_are_numpys(inner, outer, dtype):
  random = np.random.default_rng(0)
  x, w, dy = (random.integers(-3, 4, shape) for shape in ((6, inner), (inner, outer), (6, outer)))
  y, pull = jax.vjp(lambda x, w: matmul(x, w, None), jnp.asarray(x, dtype), jnp.asarray(w, "float32"))
  dx, dw = pull(jnp.asarray(dy, y.dtype))
  assert (dx.dtype, dw.dtype) == (dtype, "float32")
  for got, expected in ((y, x @ w), (dx, dy @ w.T), (dw, x.T @ dy)):
    np.testing.assert_array_equal(np.asarray(got, np.float32), expected)
