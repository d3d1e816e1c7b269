"""The experts' biases, where rows are unused and picks are dropped."""

import jax
import jax.numpy as jnp
import numpy as np

from MaxText.model.layers import expert_biases

BIASES = np.arange(6, dtype=np.float32).reshape(3, 2)


def test_unused_rows_reach_no_gradient():
  sizes = jnp.array([1, 0, 2])
  rows, pull = jax.vjp(lambda biases: expert_biases.added_to_rows(jnp.ones((4, 2)), biases, sizes, None), BIASES)
  np.testing.assert_array_equal(rows[:3], 1 + BIASES[[0, 2, 2]])
  np.testing.assert_array_equal(pull(jnp.ones((4, 2)).at[3].set(jnp.nan))[0], [[1, 1], [0, 0], [2, 2]])


def test_a_dropped_pick_adds_nothing():
  mixed = expert_biases.of_tokens(BIASES, np.array([[[2, 0], [1, 3]]]), np.full((1, 2, 2), 0.5, np.float32), None)
  np.testing.assert_array_equal(mixed[0], [(BIASES[2] + BIASES[0]) / 2, BIASES[1] / 2])
