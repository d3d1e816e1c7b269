import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.config.sections.model import ATTENTION_KERNELS
from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend, table
from MaxText.sharding.layout import Layout
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpus import Gpu
from tests.helpers import python
from tests.model.kernels.reference import assert_same_both_ways, normal, plain_attention, problem

ABSENT = Gpu(9, 132, is_present=False)
RING = {"shards": 2, "is_ring": True}
# A kernel with a trial needs its device, and is emulated in test_cudnn.py. test_context.py splits the sequence.
UNSPLIT_KERNELS = [name for name, kernel in table.KERNELS.items() if kernel.takes_split(300, 1) and not kernel.trial]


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


@pytest.mark.parametrize("backend", UNSPLIT_KERNELS)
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


@pytest.mark.parametrize(
  ("requested", "platform", "length", "split", "expected"),
  [
    ("autoselected", "cpu", 512, {}, "banded"),
    ("autoselected", "cpu", 513, {}, "blockwise"),
    ("autoselected", "cpu", 64, {"shards": 2}, "blockwise"),
    ("autoselected", "cpu", 64, RING, "ring"),
    ("flash", "cpu", 64, {}, "blockwise"),
    ("cudnn_flash_te", "cpu", 64, {}, "blockwise"),
    ("cudnn_flash_te", "tpu", 64, {}, "splash"),
    ("autoselected", "tpu", 64, {}, "splash"),
    ("autoselected", "tpu", 256, {"shards": 2}, "splash"),
    ("autoselected", "tpu", 384, {"shards": 2}, "blockwise"),
    ("autoselected", "tpu", 256, RING, "ring"),
    ("dot_product", "tpu", 2048, {}, "dot_product"),
    ("dot_product", "tpu", 2048, RING, "ring"),
    ("blockwise", "gpu", 64, {}, "blockwise"),
    ("flash", "gpu", 64, {"gpu": ABSENT}, "cudnn"),
    ("cudnn", "gpu", 64, RING | {"gpu": ABSENT}, "cudnn"),
  ],
)
def test_choice(requested, platform, length, split, expected, capsys):
  assert table.choose(requested, problem(platform, length, **split))[0] == expected
  assert not capsys.readouterr().out


@pytest.mark.parametrize(
  ("requested", "refused", "saying"),
  [
    ("splash", problem("cpu"), "needs a TPU, and these devices are CPUs"),
    ("cudnn", problem("tpu"), "needs a GPU, and these devices are TPUs"),
    ("splash", problem("tpu", 384, shards=2), "multiple of 128"),
    ("splash", problem("tpu", 256, **RING), "context_parallel_strategy=all_gather"),
  ],
)
def test_a_named_kernel_is_refused_with_its_obstacle(requested, refused, saying):
  with pytest.raises(UsageError, match=saying):
    table.choose(requested, refused)


def test_every_value_of_the_key_comes_to_a_kernel_on_some_platform():
  for name in ATTENTION_KERNELS:
    assert any(table.candidates(name, platform) for platform in ("cpu", "gpu", "tpu")), name


def test_the_table_loads_neither_pallas_nor_cudnn():
  code = (
    "import sys, MaxText.model.kernels.attention.table;"
    "print([name for name in sys.modules if name.endswith(('experimental.pallas', 'attention.cudnn'))])"
  )
  assert python("-c", code).out.strip() == "[]"
