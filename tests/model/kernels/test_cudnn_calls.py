"""The real cuDNN calls, lowered for CUDA: against those of JAX's own function, and against their stand-ins."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as private

from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend
from MaxText.model.kernels.attention.choice import workspace
from MaxText.model.kernels.attention.cudnn import call
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.protocol import HeadSizes
from MaxText.model.layers.remat import Remat
from MaxText.sharding.layout import Layout
from tests.model.kernels.emulated_cudnn import emulate
from tests.model.kernels.reference import problem
from tests.model.kernels.test_cudnn import split

FORMS = [Form("causal"), Form("packed", 3), Form("chunked", chunk=128), Form("masked")]
SEGMENTS = np.ones((2, 512), np.int32)
Q, K = (jax.ShapeDtypeStruct((*SEGMENTS.shape, heads, 64), jnp.bfloat16) for heads in (4, 2))


def attention(form, window=0, layout=None):
  tokens = Tokens.in_order(SEGMENTS)
  return lambda q, k, v: attend(
    q, k, v, tokens, tokens, AttentionOptions(window, cudnn=form), "cudnn", layout or Layout()
  )


def lowered_calls(function):
  """Of both passes: each call's name, attributes, and the types of its operands and of its results."""
  both = jax.value_and_grad(lambda *qkv: jnp.square(function(*qkv)).sum(), (0, 1, 2))
  text = jax.jit(both).trace(Q, K, K).lower(lowering_platforms=("cuda",)).compiler_ir("hlo").as_hlo_module().to_string()
  shapes = dict(re.findall(r"(%[\w.-]+) = (\w+\[[\d,]*\])", text))
  found = re.findall(r'= \((.*?)\) custom-call\((.*?)\), custom_call_target="(\S*cudnn\S*)"(.*)', text)
  return [
    (
      name,
      re.sub(r"(, frontend_attributes|metadata)=\{.*?\}", "", rest),
      [shapes[x] for x in re.findall(r"%[\w.-]+", operands)],
      results,
    )
    for results, operands, name, rest in found
  ]


def result_sizes(results):
  """cuDNN's results are written with heads before length, and laid out as ours are."""
  return [(dtype, sorted(dims.split(","))) for dtype, dims in re.findall(r"(\w+)\[([\d,]*)\]", results)]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_stand_ins_have_the_operands_and_results_of_the_real_calls(form):
  real = lowered_calls(attention(form, 200))
  stand_ins = lowered_calls(attention(dataclasses.replace(form, is_stand_in=True), 200))
  assert len(real) == (6 if form.name == "chunked" else 2)
  for (name, _, operands, results), (own_name, _, own_operands, own_results) in zip(real, stand_ins, strict=True):
    assert name.startswith("__cudnn$fmha")
    assert own_name == (call.BACKWARD_STAND_IN if "Backward" in name else call.FORWARD_STAND_IN)
    assert operands == own_operands
    assert result_sizes(results)[:-1] == result_sizes(own_results)[:-1]


def test_the_stand_in_has_a_workspace_for_each_packed_sequence():
  def declared(form):
    results = lowered_calls(attention(dataclasses.replace(form, is_stand_in=True)))[-1][-1]
    return int(re.findall(r"u8\[(\d+)\]", results)[0])

  assert declared(Form("causal")) > 4 * np.prod(Q.shape)  # the queries' gradient, in float32
  assert declared(Form("packed", 3)) == 4 * declared(Form("causal"))


@pytest.mark.parametrize(("shards", "is_ring", "window"), [(1, False, 0), (4, False, 0), (4, True, 0), (2, False, 128)])
def test_the_estimate_of_the_workspace_is_that_of_the_largest_stand_in(shards, is_ring, window):
  form = Form("causal", is_ring=is_ring, is_stand_in=True)
  calls = lowered_calls(attention(form, window, split(shards, balanced=False)))
  largest = max(int(re.findall(r"u8\[(\d+)\]", results)[0]) for *_, results in calls)
  heads = HeadSizes(4, 2, 64, 64, window)
  assert workspace(form, problem(length=512, heads=heads, rows=2, shards=shards, is_ring=is_ring)) == largest


@pytest.mark.parametrize("name", ["causal", "packed", "masked"])
def test_the_calls_are_those_that_jax_makes(name, monkeypatch):
  monkeypatch.setattr(private, "check_cudnn_version", lambda: 91500)
  monkeypatch.setattr(private, "check_compute_capability", lambda _: True)
  lengths, offsets = np.ones((2, 4), np.int32), np.ones((2, 5), np.int32)
  packing = {"q_seqlen": lengths, "kv_seqlen": lengths, "q_offsets": offsets, "kv_offsets": offsets}
  arguments = {
    "causal": {"mask_type": private.MaskType.CAUSAL, "sliding_window_length": 200},
    "packed": {"mask_type": private.MaskType.PADDING_CAUSAL, "sliding_window_length": 200, **packing},
    "masked": {"mask_type": private.MaskType.CAUSAL, "mask": jnp.ones((2, 1, 512, 512), bool)},
  }[name]
  if name == "masked" and jax.__version_info__ < (0, 12):
    pytest.skip("this JAX asks for the gradient of a mask")
  theirs = lowered_calls(lambda *qkv: private.dot_product_attention(*qkv, seed=0, **arguments))
  assert len(theirs) == 2
  assert lowered_calls(attention(Form(name, 3), 200)) == theirs


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="this JAX has no offsets for grouped queries")
def test_packed_offsets_are_those_that_jax_makes(monkeypatch):
  q, k, seen = jnp.ones((2, 8, 4, 8)), jnp.ones((2, 8, 2, 8)), []

  def record(q, k, v, bias, *rest, **_):
    jax.debug.callback(lambda *arrays: seen.extend(arrays), *rest[:4])
    return q, jnp.zeros((6, 4, 8))

  emulate(monkeypatch, record)
  tokens = Tokens.in_order(jnp.array([[1, 1, 1, 1, 1, 0, 0, 0], [1, 1, 2, 2, 2, 2, 2, 0]]))
  jax.block_until_ready(attend(q, k, k, tokens, tokens, AttentionOptions(cudnn=Form("packed", 2)), "cudnn", Layout()))
  lengths, offsets = jnp.array([[5, 3, -1], [2, 5, 1]]), jnp.array([[0, 5, -1, -1], [0, 2, 7, -1]])
  for ours, theirs in zip(seen, private._fix_seqlen_offsets(lengths, lengths, offsets, offsets, q, k), strict=True):
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_a_policy_that_keeps_the_context_runs_no_forward_call_again(form):
  def forward_calls(policy):
    layer = Remat.named(policy, {})(attention(form), in_loop=False)
    return sum("Backward" not in name for name, *_ in lowered_calls(layer))

  assert forward_calls("minimal_with_context") == forward_calls("none") == forward_calls("minimal") / 2
