"""Which form of cuDNN's attention a run takes, and what it does when one is wrong."""

import dataclasses

import jax.numpy as jnp
import pytest

from MaxText.model.kernels.attention import choice, table
from MaxText.model.kernels.attention.cudnn import check
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.protocol import ANY_IDS, HeadSizes
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpus import Gpu
from tests.model.kernels import emulated_cudnn
from tests.model.kernels.emulated_cudnn import emulate
from tests.model.kernels.reference import problem

A100, H100 = Gpu(8, 108, is_present=False), Gpu(9, 132, is_present=False)
LLAMA, LATENT, TINY = HeadSizes(32, 8, 128, 128), HeadSizes(16, 16, 192, 128), HeadSizes(2, 1, 8, 8)


def shape(heads=LLAMA, gpu=H100, length=4096, **changes):
  return dataclasses.replace(problem(length=length, heads=heads, documents=500, gpu=gpu), **changes)


def present(**changes):
  return shape(TINY, Gpu(9, 132, is_present=True), **changes)


@pytest.mark.parametrize(
  ("changes", "name"),
  [
    ({"documents": 1}, "causal"),
    ({"documents": 1, "gpu": A100, "shards": 4}, "causal"),
    ({"documents": 4}, "packed"),
    ({"documents": 4, "rows": 16}, "chunked"),
    ({"documents": 4, "gpu": A100}, "chunked"),
    ({"documents": 4, "shards": 4}, "chunked"),
    ({"documents": 4, "heads": LATENT}, "chunked"),
    ({}, "chunked"),
    ({"documents": ANY_IDS}, "masked"),
  ],
)
def test_the_form_for_an_absent_gpu_is_an_untried_stand_in(changes, name):
  backend, form = table.choose("autoselected", shape(**changes))
  assert (backend, form.name, form.is_stand_in) == ("cudnn", name, True)


def test_the_workspace_does_not_grow_with_hundreds_of_documents():
  few, many = (choice.workspace(choice.choose_form(one), one) for one in (shape(documents=10), shape(documents=900)))
  assert few == many < 1.1 * choice.workspace(Form("causal"), shape())


@pytest.mark.parametrize(
  ("changes", "cause"),
  [
    ({"dtype": "float32"}, "dtype=float32"),
    ({"soft_cap": 50}, "attn_logits_soft_cap"),
    ({"heads": LATENT, "gpu": A100}, "heads of at most 128"),
    ({"gpu": Gpu(7, 80, is_present=False)}, "Ampere"),
    ({"length": 4100, "shards": 4}, "they are of 1025"),
    ({"length": 2**17, "documents": ANY_IDS}, "too large a mask"),
  ],
)
def test_a_fall_to_another_kernel_gives_its_cause(changes, cause, capsys):
  assert table.choose("autoselected", shape(**changes))[0] == "blockwise"
  assert cause in capsys.readouterr().out
  with pytest.raises(UsageError, match=cause):
    table.choose("cudnn", shape(**changes))


@pytest.mark.parametrize(
  ("form", "window", "is_split"),
  [(Form("packed", 3), 0, False), (Form("chunked"), 4096, True), (Form("causal", is_ring=True), 0, True)],
  ids=["packed", "gathered with a window", "ring"],
)
def test_right_calls_pass_the_check_with_room_to_spare(form, window, is_split, monkeypatch):
  emulate(monkeypatch)
  assert max(check.errors(form, HeadSizes(2, 1, 32, 32, window), is_split, balanced=is_split)) < check.TOLERANCE / 2


def wider_window(*operands, sliding_window_length, **parameters):
  return emulated_cudnn.forward(*operands, sliding_window_length=sliding_window_length + 1, **parameters)


def one_lost_gradient(*operands, **parameters):
  dq, dk, dv = emulated_cudnn.backward(*operands, **parameters)
  return dq, dk.at[0, 500].set(0), dv


def undefined_gradient(*operands, **parameters):
  dq, dk, dv = emulated_cudnn.backward(*operands, **parameters)
  return dq, dk, dv.at[1, 7, 0, 0].set(jnp.nan)


@pytest.mark.parametrize(
  ("calls", "saying"),
  [
    ({"forward": wider_window}, "its results differ"),
    ({"backward": one_lost_gradient}, "gradients of the keys differ"),
    ({"backward": undefined_gradient}, "gradients of the values are not finite"),
  ],
)
def test_small_faults_fail_the_check(calls, saying, monkeypatch):
  emulate(monkeypatch, **calls)
  assert saying in check.fault(Form("causal"), dataclasses.replace(TINY, window=4096))


def mask_of_one_tile(q, k, v, bias, *operands, **parameters):
  if parameters["variadic_args"][0]:
    bias = jnp.zeros_like(bias).at[..., :128, :128].set(bias[..., :128, :128])
  return emulated_cudnn.forward(q, k, v, bias, *operands, **parameters)


def wrong_without_a_mask(*operands, **parameters):
  gradients = emulated_cudnn.backward(*operands, **parameters)
  return gradients if parameters["variadic_args"][0] else [2 * x for x in gradients]


@pytest.mark.parametrize("calls", [{"forward": mask_of_one_tile}, {"backward": wrong_without_a_mask}])
def test_the_trial_makes_every_kind_of_call_that_a_long_windowed_row_does(calls, monkeypatch):
  emulate(monkeypatch, **calls)
  windowed = shape(dataclasses.replace(TINY, window=4096), Gpu(9, 132, is_present=True), length=8192)
  assert "differ" in choice.fault(Form("chunked"), windowed)


def test_a_cudnn_without_masks_gets_the_next_form(monkeypatch, capsys):
  def no_bias(*operands, variadic_args, **parameters):
    if variadic_args[0]:
      raise RuntimeError("No valid engine configs")
    return emulated_cudnn.forward(*operands, variadic_args=variadic_args, **parameters)

  emulate(monkeypatch, no_bias)
  backend, form = table.choose("cudnn", present())
  assert (backend, form.name, form.has_plain_chunks) == ("cudnn", "chunked", True)
  assert "it failed to build: No valid engine configs" in capsys.readouterr().out


def test_calls_that_cannot_be_built_are_never_used(capsys):
  """Here they are real, and this is no GPU."""
  any_ids = present(documents=ANY_IDS)
  assert table.choose("autoselected", any_ids)[0] == "blockwise"
  assert "Not using cuDNN attention: no form of it passed the check" in capsys.readouterr().out
  with pytest.raises(UsageError, match=r"cannot run here: .* failed to build"):
    table.choose("cudnn_flash_jax", any_ids)


def test_a_form_that_fails_in_another_process_is_not_used(monkeypatch, capsys):
  monkeypatch.setattr(check, "fault", lambda *_: None)
  elsewhere = iter(["its results differ", None])
  form = choice.choose_form(present(documents=1), gather=lambda own: [own, next(elsewhere)])
  assert form.name == "chunked"
  assert "causal form (for one document a row): in process 1, its results differ" in capsys.readouterr().out
