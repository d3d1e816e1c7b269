"""Dropping, the experts' load, balancing without a loss, and weights that are spared decay."""

import jax
import numpy as np
import pytest

from MaxText.model.layers.router import Routing, route
from tests.helpers import DEEPSEEK, DENSE, MIXTRAL, make_steps, packed_batch


def test_each_expert_keeps_a_rows_earliest_tokens():
  logits, segments = (
    np.random.default_rng(0).standard_normal((3, 16, 4), np.float32),
    packed_batch(rows=3)["segment_ids"][0],
  )
  plain, capped = (
    route(logits, np.zeros(4), segments, Routing(4, 2, 0, capacity_factor=factor)) for factor in (0, 0.5)
  )
  kept = np.zeros((3, 16, 2), bool)
  for row in range(3):
    room = [4] * 4
    for token, pick in np.ndindex(16, 2):
      if segments[row, token] and room[expert := plain.experts[row, token, pick]]:
        room[expert], kept[row, token, pick] = room[expert] - 1, True
  np.testing.assert_array_equal(capped.gates, plain.gates * kept)
  assert 0 < capped.dropped.sum() == 2 * (segments != 0).sum() - kept.sum()


def one_step(*keys):
  steps = make_steps(*keys, "warmup_steps_fraction=0")
  state = steps.initial_state(steps.initial_params())
  before = jax.device_get(state.params["params"])
  (state, metrics), _ = steps.lower_train_step().compile()(state, packed_batch())
  return before, jax.device_get(state.params["params"]), metrics


def test_a_capacity_that_is_never_reached_changes_nothing():
  plain, roomy = (jax.tree.map(float, one_step(MIXTRAL, keys)[2]) for keys in ("", "capacity_factor=4"))
  assert [roomy["loss"], roomy["raw_grad_norm"], roomy["moe_dropped_fraction"]] == pytest.approx(
    [plain["loss"], plain["raw_grad_norm"], 0], abs=1e-5
  )
  assert 0 <= plain["moe_min_load"] < 1 < plain["moe_max_load"] <= 4


def test_the_bias_moves_against_the_load():
  steps = make_steps(DEEPSEEK)
  picks = np.asarray(
    jax.jit(steps.gradients)(steps.initial_params(), packed_batch())[1][
      "picks/moe_layers/DeepSeekMoeBlock_0/MoeBlock_0"
    ]
  )
  assert picks.sum(1).tolist() == [2 * packed_batch()["loss_mask"].sum()] * 2
  _, after, _ = one_step(DEEPSEEK, "routed_bias_update_rate=0.25 scan_layers=false")
  for layer, counts in enumerate(picks):
    bias = after["decoder"][f"moe_layers_{layer}"]["DeepSeekMoeBlock_0"]["MoeBlock_0"]["gate"]["bias"]
    np.testing.assert_array_equal(bias, 0.25 * np.sign(counts.mean() - counts))


def test_masked_weights_get_no_decay():
  (before, plain, _), (_, masked, _) = (one_step(DENSE, keys) for keys in ("", "adamw_mask=[norm/scale$]"))
  scales = [tree["decoder"]["decoder_norm"]["scale"] for tree in (masked, plain, before)]
  np.testing.assert_allclose(scales[0] - scales[1], 0.01 * 0.1 * scales[2], atol=1e-6)
  np.testing.assert_array_equal(masked["token_embedder"]["embedding"], plain["token_embedder"]["embedding"])
