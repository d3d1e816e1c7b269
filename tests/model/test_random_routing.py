"""`use_random_routing`, with which benchmarks load the experts evenly."""

import jax
import numpy as np

from MaxText.model.layers.dropout import token_keys
from MaxText.model.layers.router import Routing, route
from tests.helpers import MIXTRAL, ON_EIGHT, make_steps, packed_batch

RANDOM = f"{MIXTRAL} use_random_routing=true"


def test_the_choice_is_even_whatever_the_router_prefers_and_the_router_weighs_it():
  logits = np.broadcast_to(np.arange(8, dtype=np.float32), (4, 2000, 8))
  routed = route(logits, np.zeros(8), np.ones((4, 2000)), Routing(8, 2, 0), keys=token_keys(0, 0, (4, 2000)))
  experts = np.asarray(routed.experts)
  assert (experts[..., 0] != experts[..., 1]).all()
  np.testing.assert_allclose(np.bincount(experts.ravel()), 2000, rtol=0.1)
  np.testing.assert_allclose(routed.gates, np.exp(experts) / np.exp(experts).sum(-1, keepdims=True), atol=1e-5)


def test_each_step_and_layer_draws_anew_and_alike_on_any_mesh():
  def picks_and_losses(*keys):
    steps = make_steps(RANDOM, *keys)
    gradients = jax.jit(steps.gradients)
    params = steps.initial_params()
    metrics = [gradients(params, packed_batch(), step=step)[1] for step in (0, 1)]
    return np.stack([each["picks/layers/MoeBlock_0"] for each in metrics]), [each["loss"] for each in metrics]

  picks, losses = picks_and_losses()
  assert len(np.unique(picks.reshape(4, 8), axis=0)) == 4
  on_a_mesh = picks_and_losses(ON_EIGHT, "ici_expert_parallelism=2 ici_context_parallelism=2")
  np.testing.assert_array_equal(on_a_mesh[0], picks)
  np.testing.assert_allclose(on_a_mesh[1], losses, rtol=1e-5)


def test_it_is_refused_where_there_is_no_training_step(decode):
  decode.refuses(RANDOM, saying=["use_random_routing=true", "decode has none"])
