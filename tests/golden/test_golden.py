"""Each family gives the numbers that were recorded. These tests need neither MaxText's recordings nor torch."""

import numpy as np
import pytest

import MaxText
from tests.golden import reference_logits, runs
from tests.helpers import read_json

RUNS = read_json(runs.RECORDED)
REFERENCES = read_json(reference_logits.RECORDED)

# Processors and versions of JAX round differently, and ten steps magnify that.
RELATIVE_TOLERANCE = 1e-4


def assert_as_recorded(family, metrics):
  for name in runs.METRICS:
    np.testing.assert_allclose(metrics[name], RUNS[family][name], rtol=RELATIVE_TOLERANCE, err_msg=name)


@pytest.mark.parametrize("family", runs.FAMILIES)
def test_ten_steps_give_the_recorded_losses(family):
  assert_as_recorded(family, runs.train(family))


@pytest.mark.parametrize(("family", "axes"), [("llama2", "pipeline fsdp context"), ("mixtral", "data expert tensor")])
def test_eight_devices_repeat_the_run_of_one(family, axes):
  mesh = [f"ici_{axis}_parallelism=2" for axis in axes.split()]
  assert_as_recorded(family, runs.train(family, "cpu_devices=8", "per_device_batch_size=0.5", *mesh))


@pytest.mark.parametrize("family", runs.FAMILIES)
def test_initial_weights_give_the_recorded_logits(family):
  np.testing.assert_allclose(runs.logits(family), RUNS[family]["logits"], atol=2e-5)


@pytest.mark.parametrize("key", ["adam_eps=1.2e-4", "adam_weight_decay=0.12", "normalization_layer_epsilon=1.2e-2"])
def test_the_tolerance_notices_a_constant_that_is_off_by_a_fifth(key):
  metrics = runs.train("llama2", key)
  with pytest.raises(AssertionError, match="Not equal to tolerance"):
    assert_as_recorded("llama2", metrics)


@pytest.mark.parametrize("name", REFERENCES)
def test_imported_weights_give_the_logits_of_transformers(name, tmp_path):
  reference = REFERENCES[name]
  reference_logits.write_model(tmp_path / "hf", reference["config"], reference["shapes"])
  model = MaxText.load("model_name=hf:hf", "dtype=float32", "cpu_devices=1", "log_config=false")
  logits = reference_logits.sample(model(reference_logits.TOKENS))
  np.testing.assert_allclose(logits, reference["logits"], atol=1e-4)
