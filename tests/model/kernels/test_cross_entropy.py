import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh

from MaxText.model.kernels.cross_entropy import LossOptions, cross_entropy
from MaxText.sharding.layout import Layout
from tests.model.kernels.reference import assert_same_both_ways, normal


@pytest.mark.parametrize("cap", [0.0, 2.0])
@pytest.mark.parametrize("sharded", [False, True])
def test_matches_optax(sharded, cap):
  rules = (("activation_embed_and_logits_batch", ("a", "b")), ("activation_vocab", ("c",)))
  mesh = Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("a", "b", "c"))
  layout = Layout(tuple(mesh.shape.items()), rules, mesh) if sharded else Layout()
  x, w, weights = normal(0, (4, 13, 8), (8, 30), (4, 13))
  targets = np.random.default_rng(0).integers(30, size=(4, 13))

  def plain(x, w):
    logits = cap * jnp.tanh(x @ w / cap) if cap else x @ w
    return (optax.softmax_cross_entropy_with_integer_labels(logits, targets) * weights).sum()

  options = LossOptions(piece_tokens=5, soft_cap=cap)
  assert_same_both_ways(lambda x, w: cross_entropy(x, w, targets, weights, ("b",), options, layout), plain, x, w)


@pytest.mark.parametrize("options", [LossOptions(piece_tokens=128), LossOptions(piece_tokens=10**6, least_pieces=32)])
def test_never_holds_all_logits(options):
  x, w, targets = jnp.ones((4, 1024, 8)), jnp.ones((8, 4096)), jnp.ones((4, 1024), jnp.int32)
  gradient = jax.grad(lambda x, w: cross_entropy(x, w, targets, targets * 1.0, (), options, Layout()), (0, 1))
  all_logits = targets.size * 4096 * 4
  assert jax.jit(gradient).lower(x, w).compile().memory_analysis().temp_size_in_bytes < all_logits / 4
