"""Every command gives advice when memory runs out, and fixes are tried on the user's own parts."""

import pytest

import MaxText
from MaxText.analysis.remedies.trial import rerun_with
from MaxText.config import load_config
from MaxText.training.setup.run_spec import make_run_spec
from MaxText.training.setup.topology import topology_devices
from tests.analysis import own_parts
from tests.helpers import DENSE, QUIET, words

KEYS = f"{DENSE} base_num_decoder_layers=1 dataset_type=synthetic"
FOR_WEIGHTS = "Use more devices, or weight_dtype=bfloat16."


@pytest.fixture
def host_memory(monkeypatch):
  return lambda count: monkeypatch.setattr("MaxText.system.hardware.host.memory_bytes", lambda: count)


@pytest.mark.parametrize("command", ["decode", "evaluate"])
def test_weights_that_do_not_fit(request, host_memory, command):
  host_memory(1000)
  keys = "eval_steps=1" if command == "evaluate" else "tokenizer_type=bytes vocab_size=512 prompt=a"
  request.getfixturevalue(command).refuses(KEYS, keys, saying=["The weights need", FOR_WEIGHTS])


def test_load_raises_with_the_advice(host_memory):
  host_memory(1000)
  with pytest.raises(ValueError, match=f"The weights need .*\n{FOR_WEIGHTS}"):
    MaxText.load(*words(KEYS))


def test_optimizer_state_that_does_not_fit(train, train_compile, host_memory):
  host_memory(200_000)  # twice the weights
  saying = ["Weights, gradients and optimizer state need", "more devices on the fsdp axis, or mu_dtype=bfloat16"]
  train.refuses(KEYS, QUIET, saying=saying)
  out = train_compile(KEYS, "skip_compile=true").out
  assert all(phrase in out for phrase in saying)


def test_an_evaluation_step_that_does_not_fit(train, evaluate, host_memory):
  host_memory(8 * 2**20)  # enough to train
  keys = f"{KEYS} eval_steps=1 eval_per_device_batch_size=4096"
  saying = ["would run out of memory", "a max_target_length below 16"]
  evaluate.refuses(keys, saying=saying)
  assert train.refuses(keys, QUIET, "steps=1 eval_interval=1", saying=saying).err.count(saying[1]) == 1


def test_a_fix_is_tried_on_a_model_that_was_given_as_an_object():
  class Unnamed(own_parts.Model):
    """No import finds this."""

  config = load_config(words("compile_topology=v5e-1 vocab_size=256"), "train_compile", {"model_class": Unnamed})
  changed = rerun_with(make_run_spec(config, topology_devices(config)), {"vocab_size": 384})
  assert (384, own_parts.WIDTH) in [weight.shape for weight in changed.weights]
