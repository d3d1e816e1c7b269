"""The Hopper and Blackwell kernels, in JAX's interpreter of GPU kernels. It also finds races and stray accesses."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.model.kernels import grouped_matmul
from MaxText.training.setup.expert_kernels import OLDEST_JAX_FOR_MOSAIC
from tests.model.kernels.reference import normal

pytestmark = pytest.mark.skipif(
  jax.__version_info__ < OLDEST_JAX_FOR_MOSAIC, reason="the Mosaic GPU kernels need a newer JAX"
)


def assert_matches_numpy(run, rows, inner, outer, sizes):
  x, w, d_out = (a.astype(jnp.bfloat16) for a in normal(0, (rows, inner), (len(sizes), inner, outer), (rows, outer)))
  x[sum(sizes) :] = d_out[sum(sizes) :] = np.nan
  out, dx, dw = map(np.float32, run(x, w, np.array(sizes, np.int32), d_out))

  x, w, d_out = map(np.float32, (x, w, d_out))
  for group, ends in enumerate(itertools.pairwise(np.cumsum([0, *sizes]))):
    mine = slice(*ends)
    np.testing.assert_allclose(out[mine], x[mine] @ w[group], rtol=2**-8, atol=1e-3)
    np.testing.assert_allclose(dx[mine], d_out[mine] @ w[group].T, rtol=2**-8, atol=1e-3)
    np.testing.assert_allclose(dw[group], x[mine].T @ d_out[mine], rtol=2**-8, atol=1e-3)


def interpreted(kernel, **settings):
  from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams, force_gpu_interpret_mode

  @jax.jit
  def both_passes(x, w, sizes, d_out):
    out, pull = jax.vjp(lambda x, w: grouped_matmul.BACKENDS[kernel](x, w, sizes, **settings), x, w)
    return out, *pull(d_out)

  def run(*arguments):
    with force_gpu_interpret_mode(InterpretGPUParams(detect_races=True)):
      return jax.block_until_ready(both_passes(*arguments))

  return run


@pytest.mark.parametrize("kernel", grouped_matmul.MOSAIC_KERNELS.values())
def test_mosaic_kernels_take_lopsided_groups_and_tiles_that_overhang(kernel):
  # 448 columns are two tiles that overlap, and 192 rows of a weight's gradient likewise. The third group's edges are
  # more than one step's rows.
  assert_matches_numpy(interpreted(kernel, cores=2), 208, 192, 448, (1, 0, 197))


@pytest.mark.parametrize("kernel, major", [("hopper", 1), ("blackwell", 2)])
def test_mosaic_kernels_take_weights_as_a_gather_leaves_them(kernel, major):
  assert_matches_numpy(interpreted(kernel, cores=2, major=major), 136, 192, 320, (70, 0, 61))


@pytest.mark.parametrize("kernel", grouped_matmul.MOSAIC_KERNELS.values())
def test_mosaic_kernels_take_odd_shapes_with_all_rows_in_one_group_or_in_none(kernel):
  run = interpreted(kernel, cores=3)
  for sizes in [(0, 131), (0, 0), (66, 2)]:
    assert_matches_numpy(run, 131, 72, 40, sizes)


def test_mosaic_kernels_refuse_float32():
  with pytest.raises(ValueError, match="takes bfloat16, not float32"):
    grouped_matmul.BACKENDS["hopper"](jnp.ones((8, 8)), jnp.ones((1, 8, 8)), jnp.array([8]))
