"""Attention sinks, in every kernel, against a softmax with one more column."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from MaxText import AttentionKernel
from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend, table
from MaxText.model.kernels.attention.context import balanced_order
from MaxText.model.kernels.attention.cudnn import check as trial
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.protocol import HeadSizes
from MaxText.sharding.layout import QUERIES, Layout
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpus import Gpu
from tests.helpers import DENSE, make_steps
from tests.model.kernels import emulated_cudnn, user_kernels
from tests.model.kernels.reference import assert_same_both_ways, normal, plain_attention, problem

SINKS = np.array([-2, 0.5, 3, 200], np.float32)  # the last would overflow an exponential
HEADS = HeadSizes(2, 1, 8, 8, has_sinks=True)
PACKED = np.stack([np.repeat([1, 2, 3, 0], [100, 1, 180, 19]), np.repeat([1, 2], [256, 44])])
WITH_SINKS = AttentionKernel(
  lambda q, k, v, queries, keys, options, sinks=None: plain_attention(
    q, k, v, keys.segments, options.window, sinks=sinks
  ),
  user_kernels.obstacle,
  takes_sinks=True,
)


def check(kernel, segments=PACKED, layout=None, window=70, cap=0.0, dtype=np.float32, tolerance=2e-5, **options):
  layout = layout or Layout()
  order = balanced_order(layout, segments.shape[1]) if layout.mesh else np.arange(segments.shape[1])
  tokens = Tokens.in_order(jnp.asarray(segments[:, order]))
  options = AttentionOptions(window, cap, interpret=True, **options)

  def ours(q, k, v, sinks):
    out = attend(*(x[:, order].astype(dtype) for x in (q, k, v)), tokens, tokens, options, kernel, layout, sinks)
    return out[:, np.argsort(order)]

  q, k, v = normal(0, *[(*segments.shape, heads, 8) for heads in (4, 2, 2)])
  plain = lambda q, k, v, sinks: plain_attention(q, k, v, segments, window, cap, sinks)  # noqa: E731
  assert_same_both_ways(ours, plain, q / 2, k, v, SINKS, tolerance=tolerance)


@pytest.mark.parametrize("kernel", ["dot_product", "banded", "blockwise", "splash"])
def test_results_and_gradients(kernel):
  check(kernel, cap=3.0)


def test_splash_in_bfloat16():
  check("splash", PACKED[:, :128], dtype=jnp.bfloat16, tolerance=0.05)


@pytest.mark.parametrize(
  ("form", "segments"),
  [
    (Form("causal"), np.ones((1, 40), np.int32)),
    (Form("packed", 3), PACKED[:, 90:290]),
    (Form("chunked", chunk=128), PACKED[:, :200]),
    (Form("masked"), PACKED[:, 90:141]),
  ],
  ids=lambda value: getattr(value, "name", ""),
)
def test_cudnns_forms(form, segments, monkeypatch):
  emulated_cudnn.emulate(monkeypatch)
  check("cudnn", segments, cudnn=form)


@pytest.mark.parametrize("kernel", ["ring", "splash", "cudnn"])
def test_rows_and_heads_that_are_split(kernel, monkeypatch):
  emulated_cudnn.emulate(monkeypatch)
  mesh = Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("context", "tensor"))
  rules = ((QUERIES[1], ("context",)), (QUERIES[2], ("tensor",)))
  layout = Layout(tuple(mesh.shape.items()), rules, mesh, balances_context=True)
  check(kernel, PACKED[:1, :256], layout, window=0, cudnn=Form("chunked", is_ring=True))


def test_the_trial_of_cudnn_finds_statistics_in_another_order(monkeypatch):
  """Only sinks read the packed form's statistics. Without them, the calls alone must agree on their order."""

  def forward(*operands, **parameters):
    out, statistics = emulated_cudnn.forward(*operands, **parameters)
    return [out, statistics[:, ::-1]]

  def backward(*operands, **parameters):
    return emulated_cudnn.backward(*operands[:10], operands[10][:, ::-1], *operands[11:], **parameters)

  emulated_cudnn.emulate(monkeypatch)
  assert trial.fault(Form("packed", 2), HEADS) is None
  emulated_cudnn.emulate(monkeypatch, forward, backward)
  assert "results differ" in trial.fault(Form("packed", 2), HEADS)


def test_the_fast_kernels_stay_the_automatic_choice(capsys):
  assert table.choose("autoselected", problem("tpu", heads=HEADS))[0] == "splash"
  assert table.choose("autoselected", problem("gpu", heads=HEADS, gpu=Gpu(9, 132, is_present=False)))[0] == "cudnn"
  assert not capsys.readouterr().out


def test_an_automatic_choice_passes_over_a_kernel_without_them_and_says_so(monkeypatch, capsys):
  monkeypatch.setitem(table.KERNELS, "cudnn", replace(table.KERNELS["cudnn"], takes_sinks=False))
  assert table.choose("flash", problem("gpu", heads=HEADS))[0] == "blockwise"
  assert "Not using cuDNN attention: the model has attention sinks" in capsys.readouterr().out


def test_a_users_kernel_gets_them_only_if_it_says_so():
  check(f"{__name__}:WITH_SINKS", PACKED[:, 90:110])
  make_steps(DENSE, f"attention_sink=true attention={__name__}:WITH_SINKS")
  with pytest.raises(UsageError, match=r"KERNEL.* cannot run here: the model has attention sinks.*takes_sinks=True"):
    make_steps(DENSE, f"attention_sink=true attention={user_kernels.__name__}:KERNEL")
