"""The kernel that norms and rotates heads: in JAX's interpreter of GPU kernels, within a step, and its choice."""

import dataclasses

import jax
import numpy as np
import pytest

from end_to_end.gpu_parts import choices, norms
from MaxText.config import load_config
from MaxText.model import parts
from MaxText.model.kernels import head_norm
from MaxText.model.kernels.choice import Backends
from MaxText.model.kernels.head_norm import check
from MaxText.sharding.layout import Layout
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.setup import attention_kernel
from MaxText.training.setup.expert_kernels import OLDEST_JAX_FOR_MOSAIC
from MaxText.training.step import StepFunctions
from tests.helpers import DENSE, make_steps, packed_batch, words

QWEN = "decoder_block=qwen3 use_qk_norm=true"
ABSENT = Gpu(9, 132, is_present=False)


@pytest.mark.skipif(jax.__version_info__ < OLDEST_JAX_FOR_MOSAIC, reason="the Mosaic GPU kernels need a newer JAX")
@pytest.mark.parametrize("shape", [(1, 128, 3), (2, 20, 1)])
def test_the_kernel_matches_numpy_in_the_interpreter(shape):
  from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams, force_gpu_interpret_mode

  with force_gpu_interpret_mode(InterpretGPUParams(detect_races=True)):
    errors = norms.errors(*shape)
  assert errors["out"] < 2e-3 and errors["dx"] < 2e-3 and errors["d_scale"] < 1e-5


def test_a_step_has_the_same_gradients_with_the_kernels_arithmetic(monkeypatch):
  calls = []

  def plain(*arguments):
    calls.append(arguments)
    return check.plain(*arguments)

  monkeypatch.setattr(head_norm, "norm_and_rotate", plain)
  usual = make_steps(DENSE, QWEN, "rope_type=yarn rope_interleave=false")
  backends = dataclasses.replace(usual.ctx.backends, fuses_head_norms=True)
  fused = StepFunctions(usual.spec, dataclasses.replace(usual.ctx, backends=backends))
  generator = np.random.default_rng(0)
  params = jax.tree.map(lambda x: generator.standard_normal(x.shape, np.float32) / 5, usual.abstract_weights)
  got, expected = (jax.jit(steps.gradients)(params, packed_batch()) for steps in (fused, usual))
  assert calls
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


def is_chosen(monkeypatch, keys="", attention="cudnn", gpu=ABSENT, devices=1):
  monkeypatch.setattr(attention_kernel, "OLDEST_JAX_FOR_MOSAIC", (0,))
  config = load_config(words(DENSE, QWEN, "head_dim=128", keys), "train_compile")
  heads = [parts.heads(config.for_model)]
  layout = Layout((("fsdp", devices),))
  return attention_kernel.with_head_norm(Backends(attention, gpu=gpu), config, layout, heads).fuses_head_norms


def test_it_is_chosen_only_for_the_heads_and_gpus_that_it_serves(monkeypatch, capsys):
  assert is_chosen(monkeypatch)
  for keys in ("head_dim=64", "use_qk_norm=false", "rope_type=yarn rope_interleave=true"):
    assert not is_chosen(monkeypatch, keys)
  assert capsys.readouterr().out.count("Not using the fused norm of heads: it needs") == 2
  assert not is_chosen(monkeypatch, attention="blockwise")
  assert not is_chosen(monkeypatch, devices=2)
  assert not is_chosen(monkeypatch, gpu=Gpu(8, 108, is_present=False))


def test_a_kernel_that_fails_its_trial_is_left_out_and_fails_the_gpu_check(monkeypatch, capsys):
  present = Gpu(9, 132, is_present=True)
  monkeypatch.setattr(head_norm, "norm_and_rotate", check.plain)
  assert is_chosen(monkeypatch, gpu=present)

  monkeypatch.setattr(
    head_norm, "norm_and_rotate", lambda *operands, epsilon, **tables: check.plain(*operands, **tables, epsilon=0)
  )
  assert not is_chosen(monkeypatch, gpu=present)
  assert "disagrees with XLA's norm" in choices.fault(choices.read(capsys.readouterr().out))
