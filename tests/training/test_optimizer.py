import jax
import numpy as np
import optax
import pytest

from MaxText.checkpoint.checksums import by_path
from MaxText.config import load_config
from MaxText.sharding.weights import WeightInfo
from MaxText.training.optimizers import make_optimizer
from MaxText.training.schedule import learning_rate_schedule, phases
from tests.helpers import DEEPSEEK, DENSE, make_steps, packed_batch, words


def test_schedule():
  keys = "learning_rate=2 steps=99 learning_rate_schedule_steps=12 warmup_steps_fraction=0.35"
  config = load_config(words(keys, "learning_rate_final_fraction=0.5"))
  schedule = learning_rate_schedule(config, phases(config, config.schedule_steps))
  assert [schedule(step) for step in (0, 1, 4, 8, 12, 50)] == pytest.approx([0, 0.5, 2, 1.5, 0, 0])


@pytest.mark.parametrize("kind", ["adamw", "adam_pax", "sgd"])
def test_updates_match_the_formulas(kind):
  keys = "adam_eps=0.01 adam_eps_root=0.1"
  optimizer = make_optimizer(
    load_config(words(keys, f"opt_type={kind}")), [WeightInfo(("w",), (3,), np.dtype("float32"), (None,))], 0.1
  )
  weight, *grads = np.random.default_rng(0).standard_normal((6, 3), np.float32)

  def tree(leaf):
    return {"params": {"w": leaf}}

  expected, state, mu, nu = weight, optimizer.init(tree(weight)), 0, 0
  for step, grad in enumerate(grads, 1):
    updates, state = optimizer.update(tree(grad), state, tree(weight))
    weight = optax.apply_updates(weight, updates["params"]["w"])
    mu, nu = 0.9 * mu + 0.1 * grad, 0.95 * nu + 0.05 * grad**2
    adam = mu / (1 - 0.9**step) / (np.sqrt(nu / (1 - 0.95**step) + 0.1) + 0.01) + 0.1 * expected
    expected = expected - 0.1 * (grad if kind == "sgd" else adam)
  np.testing.assert_allclose(weight, expected, atol=1e-5)


def test_gradients_are_rounded_to_grad_dtype_and_clipped():
  keys = "opt_type=sgd learning_rate=1 warmup_steps_fraction=0 gradient_clipping_threshold=0.25 grad_dtype=bfloat16"
  steps = make_steps(DENSE, keys)
  state = steps.initial_state(steps.initial_params())
  grads = jax.tree.map(
    lambda g: np.float32(g.astype("bfloat16")), jax.jit(steps.gradients)(state.params, packed_batch())[0]
  )
  new, metrics = jax.jit(steps.train_step)(state, packed_batch())
  assert metrics["grad_norm"] == pytest.approx(0.25)
  for before, after, grad in zip(*map(jax.tree.leaves, (state.params, new.params, grads))):
    np.testing.assert_allclose(before - after, grad * 0.25 / optax.tree.norm(grads), atol=3e-7)


@pytest.mark.parametrize(
  ("keys", "types"), [("mu_dtype=bfloat16", "fbf"), ("weight_dtype=bfloat16 opt_type=adam_pax", "bbb")]
)
def test_state_keeps_its_types_and_the_gate_bias_its_value(keys, types):
  steps = make_steps(DEEPSEEK, "dtype=bfloat16 warmup_steps_fraction=0 learning_rate=0.1", keys)
  state = steps.initial_state(jax.tree.map(lambda weight: weight + 1, steps.initial_params()))
  new, metrics = jax.jit(steps.train_step)(state, packed_batch())
  adam = new.opt_state if "pax" in keys else new.opt_state[0]
  trees = [by_path(tree) for tree in (new.params, adam.mu, adam.nu)]
  assert [{leaf.dtype.name[0] for path, leaf in tree.items() if "bias" not in path} for tree in trees] == list(
    map(set, types)
  )
  assert np.isfinite(metrics["param_norm"])
  bias = trees[0]["params/decoder/moe_layers/DeepSeekMoeBlock_0/MoeBlock_0/gate/bias"]
  assert (bias == 1).all() and bias.dtype == np.float32
