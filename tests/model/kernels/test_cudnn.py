"""Every form of cuDNN's attention, on an emulation of its calls, against plain attention."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.sharding import Mesh

from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend
from MaxText.model.kernels.attention.context import balanced_order
from MaxText.model.kernels.attention.forms import Form
from MaxText.sharding.layout import QUERIES, Layout
from MaxText.system.errors import UsageError
from tests.model.kernels import emulated_cudnn
from tests.model.kernels.emulated_cudnn import emulate
from tests.model.kernels.reference import assert_same_both_ways, normal, plain_attention

CHUNKED = Form("chunked", chunk=128)


@pytest.fixture(autouse=True)
def emulated(monkeypatch):
  emulate(monkeypatch)


def rows(length, *ends):
  """For each list of documents' ends, a row. What follows the last is padding."""
  counted = [np.searchsorted(row, np.arange(length), side="right") + 1 for row in ends]
  return np.stack([ids * (ids <= len(row)) for ids, row in zip(counted, ends)]).astype(np.int32)


def split(shards, balanced):
  mesh = Mesh(jax.devices()[:shards], ("context",))
  return Layout((("context", shards),), ((QUERIES[1], ("context",)),), mesh, (), balanced)


def check(form, segments, window=0, kv_heads=2, dims=(8, 8), layout=None):
  layout, length = layout or Layout(), segments.shape[1]
  order = balanced_order(layout, length) if layout.balances_context else np.arange(length)
  tokens = Tokens.in_order(jnp.asarray(segments[:, order]))
  counts = ((segments != 0) | (form.name != "causal"))[:, :, None, None]  # which lets padding see the document

  def kernel(*qkv):
    out = attend(*(x[:, order] for x in qkv), tokens, tokens, AttentionOptions(window, cudnn=form), "cudnn", layout)
    return out[:, np.argsort(order)] * counts

  shapes = [(*segments.shape, heads, dim) for heads, dim in ((4, dims[0]), (kv_heads, dims[0]), (kv_heads, dims[1]))]
  assert_same_both_ways(kernel, lambda *qkv: plain_attention(*qkv, segments, window) * counts, *normal(0, *shapes))


@pytest.mark.parametrize("shape", [{}, {"kv_heads": 4, "dims": (20, 8), "window": 70}], ids=["grouped", "latent"])
@pytest.mark.parametrize(
  ("form", "segments"),
  [
    (Form("causal"), rows(150, [150], [99])),
    (Form("packed", 3), rows(150, [50, 51, 140], [150], [], [1, 100, 150])),
    (CHUNKED, rows(450, [100, 101, 440], [128, 256, 450], [450], [], range(3, 450, 3))),
    (dataclasses.replace(CHUNKED, has_plain_chunks=True), rows(200, [100, 101, 190], [200])),
    (Form("masked"), np.random.default_rng(0).integers(3, size=(2, 151), dtype=np.int32)),
  ],
  ids=lambda value: getattr(value, "name", ""),
)
def test_forms_match_plain_attention(form, segments, shape):
  check(form, segments, **shape)


@pytest.mark.parametrize("window", [1, 129, 255, 256])
def test_windows_reach_across_chunks(window):
  check(CHUNKED, rows(512, [512], [200, 500]), window, kv_heads=1)


def test_values_can_be_padded_to_the_size_of_the_queries():
  check(dataclasses.replace(CHUNKED, pads_values=True), rows(200, [70, 190]), dims=(24, 16))


@pytest.mark.parametrize("is_ring", [False, True], ids=["gathered", "ring"])
@pytest.mark.parametrize(("balanced", "window"), [(True, 0), (False, 0), (True, 100)])
def test_split_rows(is_ring, balanced, window):
  segments = rows(640, [80, 81, 600], [640], [160, 330])
  check(dataclasses.replace(CHUNKED, is_ring=is_ring), segments, window, layout=split(4, balanced))


@pytest.mark.parametrize("shards", [2, 3])
def test_short_rings(shards):
  check(Form("causal", is_ring=True), rows(96, [96], [40]), layout=split(shards, True))


@pytest.mark.parametrize("is_ring", [False, True], ids=["gathered", "ring"])
def test_devices_share_a_long_document_evenly_and_compute_no_hidden_score(is_ring, monkeypatch):
  length, shards, scores = 128, 4, []

  def counting(*operands, **parameters):
    call = emulated_cudnn.Call(operands, **parameters)
    count = call.allowed.sum()
    jax.debug.callback(lambda *both: scores.append(both), jax.lax.axis_index("context"), jnp.where(count > 1, count, 0))
    return emulated_cudnn.forward(*operands, **parameters)

  emulate(monkeypatch, counting)
  tokens, x = Tokens.in_order(jnp.ones((1, length), jnp.int32)), jnp.ones((1, length, 1, 8))
  options = AttentionOptions(cudnn=Form("causal", is_ring=is_ring))
  jax.block_until_ready(jax.jit(lambda: attend(x, x, x, tokens, tokens, options, "cudnn", split(shards, True)))())
  jax.effects_barrier()
  assert np.bincount(*np.transpose(scores)).tolist() == [length * (length + 1) // 2 // shards] * shards


def test_a_ring_passes_keys_twice_and_their_gradients_once_and_no_wider():
  shards, x = 4, jnp.ones((1, 128, 1, 8), jnp.bfloat16)
  tokens, options = Tokens.in_order(jnp.ones((1, 128), jnp.int32)), AttentionOptions(cudnn=Form("causal", is_ring=True))

  def total(*qkv):
    return attend(*qkv, tokens, tokens, options, "cudnn", split(shards, True)).sum()

  def passed(jaxpr):
    """Bytes, of all but the tokens."""
    own = [v.aval for eqn in jaxpr.eqns if eqn.primitive.name == "ppermute" for v in eqn.outvars if v.aval.ndim == 4]
    inner = (eqn.params.get("length", 1) * passed(sub) for eqn in jaxpr.eqns for sub in jaxprs_in_params(eqn.params))
    return sum(array.size * array.dtype.itemsize for array in own) + sum(inner)

  assert passed(jax.make_jaxpr(jax.grad(total, (0, 1, 2)))(x, x, x).jaxpr) == 3 * (shards - 1) * 2 * x.nbytes // shards


@pytest.mark.parametrize(
  ("form", "segments"),
  [
    (Form("causal"), rows(128, [128], [40])),
    (Form("masked"), np.random.default_rng(0).integers(3, size=(2, 128), dtype=np.int32)),
  ],
  ids=["causal", "masked"],
)
def test_split_rows_in_the_other_forms(form, segments):
  check(form, segments, layout=split(4, True))


@pytest.mark.parametrize(
  ("form", "ids", "shards"),
  [
    (Form("causal"), [1, 2, 2, 0], 1),
    (Form("causal"), [0, 1, 1, 1], 1),
    (Form("packed", 2), [1, 2, 3, 3], 1),
    (CHUNKED, [1, 2, 1, 1], 1),
    (CHUNKED, [1, 2, 1, 1], 2),  # each device's own part counts up
    (dataclasses.replace(CHUNKED, is_ring=True), [1, 2, 1, 1], 2),
  ],
)
def test_rows_that_a_form_does_not_suit_give_nan(form, ids, shards):
  tokens, x = Tokens.in_order(np.repeat([[1] * 4, ids], 4, axis=1)), jnp.ones((2, 16, 2, 8))
  out = jax.jit(lambda: attend(x, x, x, tokens, tokens, AttentionOptions(cudnn=form), "cudnn", split(shards, False)))()
  assert np.isnan(out).all()


def test_the_packed_form_refuses_a_batch_that_its_offsets_cannot_span():
  def packed(x):
    tokens = Tokens.in_order(jnp.ones(x.shape[:2], jnp.int32))
    return attend(x, x, x, tokens, tokens, AttentionOptions(cudnn=Form("packed", 2)), "cudnn", Layout())

  with pytest.raises(UsageError, match="eval_per_device_batch_size"):
    jax.eval_shape(packed, jax.ShapeDtypeStruct((64, 8192, 32, 128), jnp.bfloat16))
