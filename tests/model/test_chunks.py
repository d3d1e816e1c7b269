"""Attention within chunks: its cost, its cache, and what it asks of the kernels. test_models.py has its values."""

import dataclasses

import jax
import numpy as np
import pytest

import MaxText
from MaxText.config import load_config
from MaxText.config.hf import matching
from MaxText.model.generate.decoders import CachedDecoder
from MaxText.model.kernels.attention.cudnn import stretch
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.layers.attention import Heads
from MaxText.model.layers.rope import NO_ROPE
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.setup import attention_kernel
from MaxText.training.step import StepFunctions
from tests.helpers import DENSE, make_steps, packed_batch, words
from tests.model.kernels.emulated_cudnn import emulate
from tests.model.kernels.reference import problem

CHUNKED = f"{DENSE} base_num_decoder_layers=1 attention_type=chunk chunk_attn_window_size=5"


def heads(chunk):
  return Heads(count=3, kv_count=1, qk_dim=8, v_dim=4, rope=NO_ROPE, chunk=chunk)


@pytest.mark.parametrize("chunk", [1, 4, 5, 16, 99])
def test_flops_count_half_of_each_chunks_square(chunk):
  sizes = np.bincount(np.arange(16) // chunk)
  assert 16 * heads(chunk).flops_per_token(16) == pytest.approx(2 * 3 * (8 + 4) * (sizes**2 / 2).sum())


@pytest.mark.parametrize("chunk", [1, 3, 7, 15])
def test_each_chunk_is_a_segment_that_cudnns_packed_form_has_room_for(chunk):
  batch = packed_batch(rows=200)
  documents, positions = batch["segment_ids"][0], batch["positions"][0]
  ids = np.asarray(heads(chunk).segments(documents, positions))

  def pairs(x):
    return x[:, :, None] == x[:, None]

  np.testing.assert_array_equal(pairs(ids), pairs(documents) & pairs(positions // chunk))
  config = load_config(words(CHUNKED, f"chunk_attn_window_size={chunk} dtype=bfloat16"))
  shape = dataclasses.replace(problem(), gpu=Gpu(9, 132, is_present=False))
  _, form = attention_kernel.attention_kernel(config, "gpu", shape, lambda: 3)
  assert stretch.suits(ids, form)


def test_cudnn_gives_the_gradients_of_plain_attention(monkeypatch):
  emulate(monkeypatch)
  plain = make_steps(CHUNKED, "per_device_batch_size=2")
  backends = dataclasses.replace(plain.ctx.backends, attention="cudnn", cudnn=Form("packed", 5))
  fused = StepFunctions(plain.spec, dataclasses.replace(plain.ctx, backends=backends))
  params = plain.initial_params()
  got, expected = (jax.jit(steps.gradients)(params, packed_batch(rows=2)) for steps in (fused, plain))
  jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


def test_cached_decoding_counts_chunks_from_each_prompts_start():
  model = MaxText.load(*words(CHUNKED))
  tokens = np.random.default_rng(0).integers(256, size=(2, 14), dtype=np.int32)
  expected = np.asarray(model(np.stack([tokens[0], np.roll(tokens[1], -3)])))

  reader = CachedDecoder(model, False)
  reader.begin(np.array([0, 3], np.int32), 14)
  reader(tokens[:, :7])
  for at in range(7, 14):
    np.testing.assert_allclose(reader(tokens[:, at : at + 1]), expected[[0, 1], [at, at - 3]], atol=1e-4)


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("chunk_attn_window_size=0", "needs chunks"),
    ("decoder_block=gemma2 sliding_window_size=4", "its own local and global layers"),
  ],
)
def test_refusals(keys, saying, train):
  train.refuses(CHUNKED, keys, saying=[saying])


def test_a_size_without_the_type_is_named_and_chunks_are_not_exported_as_llama(capsys):
  load_config(words(DENSE, "chunk_attn_window_size=5"))
  assert "no effect without attention_type=chunk" in "".join(capsys.readouterr())
  with pytest.raises(UsageError, match="attention_type=chunk"):
    matching.hf_config_for(load_config(words(CHUNKED)))
