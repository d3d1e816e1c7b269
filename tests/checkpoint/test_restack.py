"""Layers keep their order between scanned and unscanned trees, also where `layers_10` sorts before `layers_2`."""

import jax
import numpy as np
import pytest

from MaxText.checkpoint.checksums import by_path
from MaxText.checkpoint.restack import restacked
from MaxText.sharding.weights import as_params
from tests.helpers import DENSE, make_steps

LAYERS = 11


def numbered(weight):
  """Every element holds the number of its layer: that in its path, or its place along dimension 1."""
  name = weight.keys[1]
  values = np.zeros(weight.shape, np.float32)
  if name == "layers":
    values += np.arange(LAYERS).reshape(1, LAYERS, *[1] * (values.ndim - 2))
  elif name.startswith("layers_"):
    values += int(name.removeprefix("layers_"))
  return values


@pytest.fixture(scope="module")
def weights():
  keys = f"{DENSE} base_num_decoder_layers={LAYERS}"
  return {scans: make_steps(keys, f"scan_layers={scans}").spec.weights for scans in (False, True)}


@pytest.mark.parametrize("was_scanned", [False, True], ids=["stacking", "unstacking"])
def test_more_than_ten_layers_keep_their_order(weights, was_scanned):
  source = weights[was_scanned]
  target = weights[not was_scanned]
  expected = as_params(target, numbered)
  assert max(leaf.max() for leaf in jax.tree.leaves(expected)) == LAYERS - 1

  state = jax.device_put(as_params(source, numbered))
  result = restacked(state, source, target, like=jax.device_put(expected))
  np.testing.assert_equal(by_path(jax.device_get(result)), by_path(expected))
