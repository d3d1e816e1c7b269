import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.kernels import choice
from MaxText.kernels.attention import Options, Tokens, attend, cudnn
from MaxText.messages import Refusal
from MaxText.sharding.layout import Layout
from tests.kernels.reference import assert_same_both_ways, normal


def plain_attention(q, k, v, segments, window=0, cap=0.0):
  k, v = (jnp.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
  scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
  scores = cap * jnp.tanh(scores / cap) if cap else scores
  band = np.tri(q.shape[1], dtype=bool) & ~np.tri(q.shape[1], k=-(window or q.shape[1]), dtype=bool)
  mask = band[None] & (segments[:, :, None] == segments[:, None, :])
  return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(jnp.where(mask[:, None], scores, -jnp.inf)), v)


def packed_layout(q, k, v, *, q_seqlen, kv_seqlen, q_offsets, kv_offsets, mask_type, sliding_window_length):
  """cuDNN's packed layout as JAX documents it. What no document covers is undefined."""
  assert q.shape == k.shape == v.shape
  assert mask_type == cudnn.cudnn.MaskType.PADDING_CAUSAL
  assert q_offsets.shape[1] == q_seqlen.shape[1] + 1
  place, starts = jnp.arange(q.shape[1])[None, :, None], q_offsets[:, None, :-1]
  inside = (starts >= 0) & (place >= starts) & (place < starts + q_seqlen[:, None])
  out = plain_attention(q, k, v, inside.argmax(-1), sliding_window_length)
  return jnp.where(inside.any(-1)[..., None, None], out, jnp.nan)


@pytest.fixture
def emulated_cudnn(monkeypatch):
  monkeypatch.setattr(cudnn.cudnn, "dot_product_attention", packed_layout)


def check(backend, segments, kv_heads=2, dims=(16, 16), window=0, cap=0.0):
  rows, tokens = segments.shape, Tokens.in_order(jnp.asarray(segments))
  q, k, v = normal(0, (*rows, 4, dims[0]), (*rows, kv_heads, dims[0]), (*rows, kv_heads, dims[1]))
  assert_same_both_ways(
    lambda *qkv: attend(*qkv, tokens, tokens, Options(window, cap, interpret=True), backend, Layout()),
    lambda *qkv: plain_attention(*qkv, segments, window, cap),
    q / 2,
    k,
    v,
  )


@pytest.mark.usefixtures("emulated_cudnn")
@pytest.mark.parametrize("backend", ["dot_product", "banded", "blockwise", "splash", "cudnn"])
@pytest.mark.parametrize("shape", [{}, {"kv_heads": 4, "dims": (24, 16)}, {"kv_heads": 1, "window": 70, "cap": 3.0}])
def test_backends_match_plain_attention(backend, shape):
  # Longer than a block and no multiple of one; documents cross blocks, and one row ends in padding.
  segments = np.stack([np.repeat([1, 2, 3, 0], [100, 1, 180, 19]), np.repeat([1, 2], [256, 44])])
  check(backend, segments, **shape | ({"cap": 0.0} if backend == "cudnn" else {}))


@pytest.mark.usefixtures("emulated_cudnn")
@pytest.mark.parametrize("documents", [cudnn.MOST_DOCUMENTS, cudnn.MOST_DOCUMENTS + 1])
def test_cudnn_keeps_any_number_of_documents_apart(documents):
  check("cudnn", np.repeat(np.arange(1, documents + 1), 2)[None])


def test_cudnn_lowers_for_cuda(monkeypatch):
  monkeypatch.setattr(cudnn.cudnn, "check_cudnn_version", lambda: 91500)
  monkeypatch.setattr(cudnn.cudnn, "check_compute_capability", lambda _: True)
  mesh = jax.sharding.Mesh(jax.devices()[:2], ("fsdp",))
  layout = Layout((("fsdp", 2),), (("activation_batch", ("fsdp",)),), mesh)
  tokens, x = Tokens.in_order(jnp.ones((2, 128), jnp.int32)), jnp.ones((2, 128, 2, 64), jnp.bfloat16)
  gradient = jax.jit(jax.grad(lambda x: attend(x, x, x, tokens, tokens, Options(), "cudnn", layout).sum()))
  text = gradient.trace(x).lower(lowering_platforms=("cuda",)).as_text()
  assert "__cudnn$fmhaSoftmax(" in text
  assert "__cudnn$fmhaSoftmaxBackward" in text


def test_blockwise_memory_grows_with_the_length_and_not_its_square():
  def temporaries(length):
    tokens, x = Tokens.in_order(jnp.ones((1, length), jnp.int32)), jnp.ones((1, length, 1, 8))
    gradient = jax.grad(lambda x: attend(x, x, x, tokens, tokens, Options(), "blockwise", Layout()).sum())
    return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

  assert temporaries(8192) < 8192**2 // 8


def shape_of(length):
  return choice.AttentionShape(length, 16, "bfloat16", Options())


@pytest.mark.usefixtures("emulated_cudnn")
@pytest.mark.parametrize(
  ("requested", "platform", "length", "expected"),
  [
    ("autoselected", "cpu", 64, "banded"),
    ("autoselected", "cpu", 2048, "blockwise"),
    ("flash", "cpu", 64, "blockwise"),
    ("cudnn_flash_te", "cpu", 64, "blockwise"),
    ("autoselected", "tpu", 64, "splash"),
    ("dot_product", "tpu", 2048, "dot_product"),
    ("cudnn_flash_jax", "gpu", 64, "cudnn"),
  ],
)
def test_choice(requested, platform, length, expected):
  assert choice.choose_attention(requested, platform, shape_of(length)) == expected


def test_a_cudnn_that_ignores_documents_is_never_used(monkeypatch, capsys):
  monkeypatch.setattr(cudnn.cudnn, "dot_product_attention", lambda *qkv, **_: plain_attention(*qkv, np.ones((2, 256))))
  assert choice.choose_attention("autoselected", "gpu", shape_of(2048)) == "blockwise"
  assert "Not using cuDNN attention: its results" in capsys.readouterr().out
  with pytest.raises(Refusal, match="cannot run here"):
    choice.choose_attention("cudnn", "gpu", shape_of(2048))
  with pytest.raises(Refusal, match="needs a TPU"):
    choice.choose_attention("splash", "cpu", shape_of(2048))
