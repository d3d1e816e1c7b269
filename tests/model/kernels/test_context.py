"""Attention on a row that is split over devices equals plain attention on the whole row."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend, table
from MaxText.model.kernels.attention.context import balanced_order
from MaxText.sharding.layout import QUERIES, Layout


def split(balanced):
  return Layout((("context", 4),), ((QUERIES[1], ("context",)),), Mesh(jax.devices()[:4], ("context",)), (), balanced)


@pytest.mark.parametrize(("window", "balanced"), [(0, True), (200, False)])
# A kernel with a trial needs its device, and is emulated in test_cudnn.py.
@pytest.mark.parametrize(
  "backend", [name for name, kernel in table.KERNELS.items() if kernel.takes_split(1024, 4) and not kernel.trial]
)
def test_results_and_gradients(backend, window, balanced):
  assert_equal_to_unsplit(backend, window, balanced)


@pytest.mark.parametrize("backend", ["blockwise", "tests.model.kernels.user_kernels:FETCHING"])
def test_a_window_in_the_balanced_order(backend):
  assert_equal_to_unsplit(backend, 200, True)


def assert_equal_to_unsplit(backend, window, balanced):
  length, layout, options = 1024, split(balanced), AttentionOptions(window, blocks=(("block_q", 128),), interpret=True)
  q, k, v, d_out = np.random.default_rng(0).standard_normal((4, 1, length, 1, 128), np.float32) / 3
  segments = np.searchsorted([300, 301, 900], np.arange(length))[None].astype(np.int32)

  def both_passes(backend, layout, order):
    tokens = Tokens.in_order(segments[:, order])
    out, pull = jax.vjp(
      lambda *qkv: attend(*qkv, tokens, tokens, options, backend, layout), *(x[:, order] for x in (q, k, v))
    )
    return [x[:, np.argsort(order)] for x in (out, *pull(d_out[:, order]))]

  order = balanced_order(layout, length) if balanced else np.arange(length)
  got = jax.jit(lambda: both_passes(backend, layout, order))()
  np.testing.assert_allclose(got, jax.jit(lambda: both_passes("dot_product", Layout(), np.arange(length)))(), atol=1e-4)


def test_every_device_gets_the_same_causal_work():
  order = balanced_order(split(True), 64)
  assert sorted(order) == list(range(64)) and len(set(order.reshape(4, -1).sum(1))) == 1
