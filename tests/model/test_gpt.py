"""What is particular to GPT-2 and GPT-3. test_families.py has the checks of every family."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import MaxText
from MaxText.config import load_config
from MaxText.config.hf import matching
from MaxText.model.build import build_model
from MaxText.system.errors import UsageError
from tests.checkpoint.hf import published
from tests.checkpoint.hf.published import TOKENS
from tests.helpers import DENSE, QUIET, column, make_steps, needs_recordings, read_json, recorded, words

SMALL = "model_name=gpt3-52k override_model_config=true trainable_position_size=24 cpu_devices=1 dtype=float32"


def config_of(*parts):
  return load_config(words(*parts))


def keys_read_from(**entries):
  Path("config.json").write_text(json.dumps({"model_type": "gpt2", **entries}))
  return config_of("model_name=hf:.")


def test_files_as_they_were_published_give_the_same_logits():
  """They have no prefix, and hold each layer's causal mask."""
  torch, _ = published.libraries()
  files = pytest.importorskip("safetensors.torch", reason="torch and transformers are not installed")
  published.save("gpt2")
  tensors = published.load("hf").transformer.state_dict()
  tensors |= {"h.0.attn.bias": torch.ones(1, 1, 64, 64), "h.0.attn.masked_bias": torch.tensor(-1e4)}
  tensors |= {"h.1.attn.bias": torch.ones(1, 1, 64, 64, dtype=torch.bool)}
  Path("old").mkdir()
  files.save_file(tensors, "old/model.safetensors")
  Path("old/config.json").write_text(json.dumps(read_json("hf/config.json") | {"n_ctx": 64}))

  model = MaxText.load("model_name=hf:old", "cpu_devices=1", "dtype=float32")
  np.testing.assert_allclose(model(TOKENS), published.logits("hf"), atol=1e-4)
  for tokens, positions in [(np.zeros((1, 65), int), None), (TOKENS, np.arange(40) + 25), (TOKENS, np.arange(40) - 1)]:
    with pytest.raises(UsageError, match="trainable_position_size=64"):
      model(tokens, positions)


def test_entries_that_are_left_out_or_spelt_otherwise_are_read_as_transformers_does():
  _, transformers = published.libraries()
  for entries in ({}, {"n_embd": 24, "hidden_size": 48, "num_hidden_layers": 3, "max_position_embeddings": 9}):
    ours = keys_read_from(**entries).model
    theirs = transformers.AutoConfig.from_pretrained(".")
    assert (ours.emb_dim, ours.num_layers, ours.base_num_kv_heads) == (theirs.n_embd, theirs.n_layer, theirs.n_head)
    assert (ours.trainable_position_size, ours.vocab_size) == (theirs.n_positions, theirs.vocab_size)
    assert ours.normalization_layer_epsilon == theirs.layer_norm_epsilon


@pytest.mark.parametrize(
  "entries", [{"add_cross_attention": True}, {"activation_function": "mish"}, {"n_head": 7}, {"n_positions": 0}]
)
def test_entries_that_cannot_be_computed_are_refused(entries):
  with pytest.raises(UsageError, match=next(iter(entries))):
    keys_read_from(**entries)


@pytest.mark.parametrize(
  "keys",
  [
    "model_name=gpt3-52k base_num_kv_heads=1",
    "model_name=gpt3-52k head_dim=4",
    "model_name=gpt3-52k base_emb_dim=15 base_num_query_heads=2",
    "model_name=gpt3-52k mlp_activations=[gelu,linear]",
    "model_name=gpt3-52k trainable_position_size=-1",
    "model_name=llama2-7b trainable_position_size=64",
  ],
)
def test_an_export_that_transformers_cannot_express_is_refused(keys):
  last = keys.split()[-1].partition("=")[0]
  with pytest.raises(UsageError, match=f"(?s)transformers has no such model.*{last}="):
    matching.hf_config_for(config_of(keys, "override_model_config=true"))


@pytest.mark.parametrize(
  ("name", "count"),
  [("gpt2", 124_439_808), ("gpt2-medium", 354_823_168), ("gpt2-large", 774_030_080), ("gpt2-xl", 1_557_611_200)],
)
def test_presets_have_the_published_parameters(name, count):
  assert sum(weight.size for weight in make_steps(f"model_name={name} cpu_devices=1").spec.weights) == count


@needs_recordings
@pytest.mark.parametrize("name", ["gpt3-52k", "gpt3-6b", "gpt3-22b", "gpt3-175b"])
def test_presets_set_all_that_maxtexts_do(name):
  config = config_of(f"model_name={name} use_iota_embed=true fused_qkv=false fused_mlp=true")
  expected = recorded("2026-08/models.json")[name]
  del expected["use_iota_embed"], expected["fused_qkv"]  # which have no effect
  assert {key: config.to_dict()[key] for key in expected} == expected


def test_nothing_is_longer_than_the_table(decode, convert, train):
  assert config_of(SMALL).data.max_target_length == 24
  with pytest.raises(UsageError, match="max_target_length=24 or less"):
    config_of(SMALL, "max_target_length=25")

  example = {"inputs": [1, 2], "targets": [2, 3], "positions": [23, 24]}
  with pytest.raises(UsageError, match=r"position 24.*trainable_position_size=24"):
    MaxText.fit(*words(SMALL, QUIET, "steps=1 per_device_batch_size=1"), data=[example])

  published.save("gpt2", vocab_size=300)
  keys = "model_name=hf:hf tokenizer_type=bytes add_bos=false cpu_devices=1"
  decode.refuses(keys, f"prompt={'a' * 64}", saying=["has 64 tokens", "learned positions"])
  decode.refuses(keys, f"prompt={'a' * 60} max_new_tokens=5", saying=["trainable_position_size=64", "max_new_tokens=4"])

  convert("model_name=hf:hf convert_output=imported")
  too_long = "dataset_type=synthetic steps=1 cpu_devices=1 max_target_length=65"
  train.refuses("load_parameters_path=imported", too_long, saying=["max_target_length=64 or less"])
  student = "model_name=gpt3-52k override_model_config=true vocab_size=300"
  train.refuses(student, "teacher.load_parameters_path=imported", too_long, saying=["teacher.trainable_position_size"])


def test_a_new_model_starts_near_an_even_guess_and_learns():
  keys = "base_emb_dim=64 steps=8 learning_rate=1e-2 per_device_batch_size=4 enable_dropout=true dropout_rate=0.1"
  rows = list(np.random.default_rng(0).integers(1024, size=(4, 25)))
  losses = column(MaxText.fit(*words(SMALL, QUIET, keys), data=rows * 8).metrics)
  assert losses[0] < 1.5 * math.log(1024) and losses[-1] < 0.8 * losses[0]


def test_any_family_can_learn_its_positions():
  """RoPE alone gives the same logits wherever a sequence starts."""
  tokens = TOKENS[:, :8]
  shifted = np.arange(8) + 5
  for size, depends_on_start in [(-1, False), (16, True)]:
    steps = make_steps(DENSE, f"base_num_decoder_layers=1 trainable_position_size={size}")
    model = build_model(steps.config.for_model, steps.ctx)
    assert (np.abs(model(tokens) - model(tokens, shifted)).max() > 0.01) == depends_on_start


def test_an_adapter_with_a_trained_embedding_is_read_back(train, convert):
  published.save("gpt2")
  plain = "dtype=float32 cpu_devices=1 log_config=false"
  keys = "lora.enable_lora=true lora.lora_rank=2 lora.lora_train_embeddings=true learning_rate=1e-2 warmup_steps=0"
  train(plain, keys, "model_name=hf:hf dataset_type=synthetic steps=1 max_target_length=8 run_name=r")
  convert("run_name=r convert_output=adapter convert_adapter=true")

  trained = MaxText.load(*words(plain, "run_name=r"))
  read_back = MaxText.load(*words(plain, "model_name=hf:hf lora.lora_restore_path=adapter"))
  np.testing.assert_allclose(read_back(published.TOKENS), trained(published.TOKENS), atol=1e-5)
