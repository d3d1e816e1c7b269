"""`attention=package.module:KERNEL`"""

from dataclasses import replace

import numpy as np
import pytest

from MaxText.config import load_config
from MaxText.model.kernels.attention import choice
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.setup.attention_kernel import attention_kernel
from tests.helpers import DENSE, QUIET, column, make_steps, words, write_corpus
from tests.model.kernels.reference import problem

OWN = "tests.model.kernels.user_kernels"
SPLIT = "cpu_devices=4 per_device_batch_size=2 ici_context_parallelism=2 ici_tensor_parallelism=2"


def choose(keys, command="train", platform="cpu", **changes):
  config = load_config(words(DENSE, keys), command)
  return attention_kernel(config, platform, replace(problem(platform, dtype="float32"), **changes), None)[0]


def test_training_gives_the_losses_of_dot_product(train):
  write_corpus()

  def losses(*keys):
    return column(train.metrics(DENSE, QUIET, "base_num_decoder_layers=1 dataset_path=corpus.jsonl steps=3", *keys))

  expected = losses("attention=dot_product")
  assert len(expected) == 3
  np.testing.assert_allclose(losses(f"attention={OWN}:KERNEL", SPLIT), expected, rtol=1e-5)
  assert not np.allclose(losses(f"attention={OWN}:DOUBLED"), expected, rtol=1e-4)


@pytest.mark.parametrize("platform", ["cpu", "gpu", "tpu"])
def test_it_is_never_replaced(platform, capsys):
  ring = {"platform": platform, "shards": 2, "is_ring": True, "is_balanced": True}
  assert choose(f"attention={OWN}:FETCHING", **ring) == f"{OWN}:FETCHING"
  assert "no effect" not in "".join(capsys.readouterr())

  assert choose(f"attention={OWN}:KERNEL", **ring) == f"{OWN}:KERNEL"
  assert "is given the whole sequence's keys" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
  ("name", "saying"),
  [
    ("KERNAL", "has no KERNAL"),
    ("attend", r"lacks attend\(q, k, v, queries, keys, options\); it lacks obstacle\(problem\)"),
    ("WITHOUT_OBSTACLE", r"no attention kernel: it lacks obstacle\(problem\)\."),
    ("FEW_ARGUMENTS", "cannot be called as attend"),
    ("BOOLEAN_OBSTACLE", "obstacle returned False"),
    ("RAISING_OBSTACLE", r"obstacle raised AttributeError at .*user_kernels.py:\d+"),
    ("TRANSPOSED", r"returned float32\[1, 2, 16, 8\], and must return float32\[1, 16, 2, 8\]"),
    ("NARROWED", "returned bfloat16.*must return float32"),
    ("WITH_STATISTICS", "returned a tuple"),
    ("FORWARD_ONLY", "cannot be differentiated"),
  ],
)
def test_a_kernel_that_breaks_the_protocol_is_refused(name, saying):
  with pytest.raises(UsageError, match=saying):
    choose(f"attention={OWN}:{name}")


def test_it_is_checked_with_the_models_own_heads_before_the_step_is_traced():
  with pytest.raises(UsageError, match=r"k of float32\[8, 16, 2, 8\], its attend raised .* at .*user_kernels.py:\d+"):
    make_steps(DENSE, f"attention={OWN}:UNGROUPED")


def test_its_obstacle_is_raised():
  with pytest.raises(UsageError, match=r"KERNEL \(command line\) cannot run here: it takes no soft cap\."):
    choose(f"attention={OWN}:KERNEL", soft_cap=50.0)


def test_evaluation_needs_no_gradients():
  assert choose(f"attention={OWN}:FORWARD_ONLY", "evaluate") == f"{OWN}:FORWARD_ONLY"


def test_decode_says_that_its_cache_attends_without_it(capsys):
  assert choose(f"attention={OWN}:KERNEL", "decode") == "blockwise"
  assert "has no effect: decode attends through its KV cache" in "".join(capsys.readouterr())


def test_no_trial_runs_for_a_model_without_our_attention(monkeypatch, capsys):
  monkeypatch.setattr(choice, "fault", lambda *_: pytest.fail("cuDNN was tried"))
  assert choose("", platform="gpu", heads=(), dtype="bfloat16", gpu=Gpu(9, 132, is_present=True)) == "blockwise"
  assert not capsys.readouterr().out
