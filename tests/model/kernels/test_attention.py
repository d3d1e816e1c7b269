import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.model.kernels import choice
from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend
from MaxText.sharding.layout import Layout
from MaxText.system.errors import UsageError
from tests.model.kernels.reference import assert_same_both_ways, normal, plain_attention


def check(backend, segments, kv_heads=2, dims=(16, 16), window=0, cap=0.0, **options):
  rows, tokens = segments.shape, Tokens.in_order(jnp.asarray(segments))
  q, k, v = normal(0, (*rows, 4, dims[0]), (*rows, kv_heads, dims[0]), (*rows, kv_heads, dims[1]))
  assert_same_both_ways(
    lambda *qkv: attend(
      *qkv, tokens, tokens, AttentionOptions(window, cap, interpret=True, **options), backend, Layout()
    ),
    lambda *qkv: plain_attention(*qkv, segments, window, cap),
    q / 2,
    k,
    v,
  )


@pytest.mark.parametrize("backend", ["dot_product", "banded", "blockwise", "splash"])
@pytest.mark.parametrize("shape", [{}, {"kv_heads": 4, "dims": (24, 16)}, {"kv_heads": 1, "window": 70, "cap": 3.0}])
def test_backends_match_plain_attention(backend, shape):
  # Longer than a block and no multiple of one; documents cross blocks, and one row ends in padding.
  segments = np.stack([np.repeat([1, 2, 3, 0], [100, 1, 180, 19]), np.repeat([1, 2], [256, 44])])
  check(backend, segments, **shape)


def test_blockwise_attention_without_branches():
  check("blockwise", np.repeat([1, 2, 0], [520, 60, 20])[None], window=70, cap=3.0, skips_blocks=False)


def test_blockwise_memory_grows_with_the_length_and_not_its_square():
  def temporaries(length):
    tokens, x = Tokens.in_order(jnp.ones((1, length), jnp.int32)), jnp.ones((1, length, 1, 8))
    gradient = jax.grad(lambda x: attend(x, x, x, tokens, tokens, AttentionOptions(), "blockwise", Layout()).sum())
    return jax.jit(gradient).lower(x).compile().memory_analysis().temp_size_in_bytes

  assert temporaries(8192) < 8192**2 // 8


def shape_of(length):
  return choice.AttentionShape(length, 16, "bfloat16", AttentionOptions())


@pytest.mark.parametrize(
  ("requested", "platform", "length", "expected"),
  [
    ("autoselected", "cpu", 64, "banded"),
    ("autoselected", "cpu", 2048, "blockwise"),
    ("flash", "cpu", 64, "blockwise"),
    ("cudnn_flash_te", "cpu", 64, "blockwise"),
    ("autoselected", "tpu", 64, "splash"),
    ("dot_product", "tpu", 2048, "dot_product"),
    ("blockwise", "gpu", 64, "blockwise"),
  ],
)
def test_choice(requested, platform, length, expected):
  assert choice.choose_attention(requested, platform, shape_of(length)) == expected


def test_a_backend_for_other_devices_is_refused():
  with pytest.raises(UsageError, match="needs a TPU"):
    choice.choose_attention("splash", "cpu", shape_of(2048))
