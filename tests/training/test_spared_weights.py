"""Weights that a mask spares from decay, or from training."""

import jax
import numpy as np
import pytest

from MaxText.config import load_config
from MaxText.sharding.weights import WeightInfo
from MaxText.training.optimizers import make_optimizer
from tests.helpers import DENSE, make_steps, packed_batch, words


@pytest.mark.parametrize("kind", ["adamw", "adam_pax"])
def test_each_adam_decays_only_the_weights_outside_the_mask(kind):
  config = load_config(words(f"opt_type={kind} adam_weight_decay=0.25 adamw_mask=[scale$]"))
  names = ("kernel", "scale")
  infos = [WeightInfo(("layer", name), (3,), np.dtype("float32"), (None,)) for name in names]
  optimizer = make_optimizer(config, infos, 0.5)
  weight = np.float32([1, -2, 4])
  params = {"params": {"layer": dict.fromkeys(names, weight)}}

  # Without a gradient, the update is the decay alone.
  updates, _ = optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params)
  np.testing.assert_allclose(updates["params"]["layer"]["kernel"], -0.5 * 0.25 * weight)
  np.testing.assert_array_equal(updates["params"]["layer"]["scale"], 0)


def test_the_weights_norm_counts_the_frozen_ones():
  steps = make_steps(DENSE, "base_num_decoder_layers=1 trainable_parameters_mask=[decoder_norm]")
  generator = np.random.default_rng(0)
  weights = jax.tree.map(lambda like: generator.standard_normal(like.shape, np.float32), steps.abstract_weights)
  state, metrics = jax.jit(steps.train_step)(steps.initial_state(weights), packed_batch())

  elements = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves((state.params, state.frozen))])
  assert metrics["param_norm"] == pytest.approx(np.linalg.norm(elements), rel=1e-4)
