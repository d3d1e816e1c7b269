"""Bad steps: named, never applied, and skipped on request."""

import dataclasses
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.data import corpus
from MaxText.data.dataset import Dataset
from MaxText.training.step import StepFunctions
from tests.helpers import DENSE, QUIET, column, make_steps, packed_batch, read_metrics

RUN = f"{DENSE} dataset_type=synthetic run_name=a enable_tensorboard=false metrics_file=metrics.jsonl"
WO = "params/decoder/layers/mlp/wo/kernel"


@pytest.fixture
def poison(monkeypatch):
  """Gives steps a first token: 1 makes two gradients NaN, 2 multiplies the loss, and 3 makes it infinite."""
  gradients, synthetic = StepFunctions.gradients, corpus.synthetic_dataset

  def spoiled(steps, params, batch, *others):
    (grads, metrics), first = gradients(steps, params, batch, *others), batch["inputs"][0, 0, 0]
    for owner, name in (
      (grads["params"]["decoder"]["layers"]["mlp"]["wo"], "kernel"),
      (grads["params"]["token_embedder"], "embedding"),
    ):
      owner[name] *= jnp.where(first == 1, jnp.nan, 1)
    return grads, metrics | {"loss": metrics["loss"] * jnp.select([first == 2, first == 3], [9, jnp.inf], 1)}

  def at(first_tokens):
    def marked(config, for_evaluation):
      def stream(numbers):
        for number, row in zip(numbers, synthetic(config, for_evaluation).stream(numbers)):
          row[0, 0] = first_tokens.get(number // 8, 0)
          yield row

      return Dataset(None, stream)

    monkeypatch.setattr(corpus, "synthetic_dataset", marked)

  monkeypatch.setattr(StepFunctions, "gradients", spoiled)
  return at


def saved():
  return sorted(int(path.name) for path in Path("maxtext_output/a/checkpoints").iterdir())


def test_a_failed_step_changes_nothing_and_needs_no_callback(poison):
  steps = make_steps(DENSE, "cpu_devices=4 per_device_batch_size=2 ici_tensor_parallelism=2 warmup_steps_fraction=0")
  lowered, state = steps.lower_train_step(), steps.initial_state(steps.initial_params())
  assert "callback" not in lowered.as_text()
  before, step = jax.tree.map(np.array, state), lowered.compile()
  for token, message in ((1, WO), (256, "token id"), (-1, "token id")):
    batch = packed_batch()
    batch["inputs"][0, 0, 0] = token
    (state, _), failures = step(state, jax.device_put(batch, steps.abstract_field().sharding))
    assert message in failures.messages()[0]
    jax.tree.map(np.testing.assert_array_equal, dataclasses.replace(state, step=0), before)
  assert state.step == 3


@pytest.mark.parametrize(("token", "phrase"), [(1, f"gradient is not finite is {WO}"), (256, "vocab_size=256")])
def test_the_run_names_the_step_and_keeps_its_last_checkpoint(token, phrase, train, poison):
  poison({3: token})
  error = train(RUN, "steps=9 checkpoint_period=1", status=3).err
  assert "Step 3 " in error and phrase in error
  assert saved() == column(read_metrics(), "step") == [0, 1, 2]


def test_a_diverged_run_stops_and_saves_nothing_poisoned(train):
  error = train(RUN, "checkpoint_period=1 learning_rate=1e10 steps=20", status=3).err
  assert saved() == list(range(int(re.search(r"Step (\d+) is not finite", error)[1])))


def test_bad_steps_are_skipped_and_counted_on_request_but_not_for_ever(train, poison):
  poison({2: 1, 3: 3} | dict.fromkeys(range(6, 99), 1))
  result = train(RUN, QUIET, "steps=99 abort_on_nan_loss=false skip_step_interval=4", status=3)
  assert "Skipped the update of step 2" in result.out and "Step 9 is the last of 4 in a row" in result.err
  norms = column(read_metrics(), "learning/param_norm")
  assert norms[0] != norms[1] == norms[2] == norms[3] != norms[4]
  assert column(read_metrics(), "learning/skipped_steps") == [0, 0, 1, 2, 2, 2, 3, 4, 5]
  poison({2: 3, 4: 1})
  assert "Step 4 is not finite" in train(RUN, QUIET, "steps=99 abort_on_inf_loss=false", status=3).err


def test_spikes_are_skipped_across_a_resume(train, poison):
  poison({2: 1, 7: 2})
  keys = "skip_step_on_spikes=true skip_step_interval=10 skip_step_scaling_factor=20 learning_rate_schedule_steps=9"
  train(RUN, keys, "steps=7")
  train(RUN, keys, "steps=9")
  assert column(read_metrics(), "learning/skipped_steps") == [0, 0, 1, 1, 1, 1, 1, 2, 2]
