"""What is particular to Qwen3-Next and Qwen3.5. tests/model/test_families.py has what every family must do."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import MaxText
from MaxText.config import load_config
from MaxText.config.hf import architecture, matching
from MaxText.model.generate.decoders import CachedDecoder
from MaxText.system.errors import UsageError
from tests.checkpoint.hf import published
from tests.checkpoint.hf.published import TOKENS
from tests.helpers import DENSE, make_steps, packed_batch, words

DELTA = (
  f"{DENSE} decoder_block=qwen3_5_dense inhomogeneous_layer_cycle_interval=2 partial_rotary_factor=0.5 "
  "gdn_num_key_heads=2 gdn_num_value_heads=4 gdn_key_head_dim=8 gdn_value_head_dim=6 gdn_chunk_size=6"
)
WITHOUT_ATTENTION = f"{DELTA} base_num_decoder_layers=1"


def load(*keys):
  return MaxText.load(*words("model_name=hf:hf dtype=float32 log_config=false cpu_devices=1", *keys))


def save_with_a_vision_tower():
  """As Qwen3.5 is published: with each layer's experts in two tensors, and a layer of multi-token prediction."""
  torch, transformers = published.libraries()
  from safetensors.torch import save_file

  text = published.configured("qwen3_next").to_dict()
  text = {name: value for name, value in text.items() if name not in ("model_type", "norm_topk_prob")}
  vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
  config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
  torch.manual_seed(0)
  model = transformers.Qwen3_5MoeForConditionalGeneration(config).eval()
  for tensor in model.state_dict().values():
    tensor.add_(0.15 * torch.randn_like(tensor))

  config.save_pretrained("hf")
  assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
  save_file({**model.state_dict(), "mtp.fc.weight": torch.ones(32, 64)}, "hf/model.safetensors")
  return model(torch.tensor(TOKENS)).logits.detach()


def test_the_published_qwen3_5_comes_in_and_its_text_model_goes_out(convert):
  expected = save_with_a_vision_tower()
  imported = convert("model_name=hf:hf convert_output=ours log_config=false")
  assert "Only its text model is loaded" in imported.out and "Leaving out" in imported.out

  convert("load_parameters_path=ours/0/items convert_output=out log_config=false")
  assert json.loads(Path("out/config.json").read_text())["model_type"] == "qwen3_5_moe_text"
  np.testing.assert_allclose(published.logits("out"), expected, atol=1e-4)
  np.testing.assert_allclose(load("model_name=hf:out gdn_chunk_size=16")(TOKENS), expected, atol=1e-4)


def test_a_tied_head_is_folded_into_the_zero_centered_norm(train, convert):
  keys = f"{DELTA} logits_via_embedding=true normalize_embedding_logits=true"
  train(keys, "dataset_type=synthetic steps=2 warmup_steps_fraction=0 enable_tensorboard=false run_name=r")
  convert("run_name=r convert_output=out log_config=false")
  model = MaxText.load(*words("run_name=r dtype=float32 log_config=false cpu_devices=1"))
  assert 0 < np.abs(model.decoder.decoder_norm.scale[...]).max() < 0.1
  np.testing.assert_allclose(published.logits("out"), model(TOKENS), atol=1e-4)


@pytest.mark.parametrize(
  "mesh",
  [
    "ici_context_parallelism=2 ici_sequence_parallelism=2",  # four shards of heads, with two key heads
    "ici_context_parallelism=4 ici_tensor_parallelism=2",  # too few heads to trade the length for
  ],
)
def test_axes_that_split_the_length_give_the_gradients_of_one_device(mesh):
  def gradients(*keys):
    steps = make_steps(WITHOUT_ATTENTION, *keys)
    return jax.tree.leaves(jax.jit(steps.gradients)(steps.initial_params(), packed_batch()))

  for split, whole in zip(gradients("cpu_devices=8 per_device_batch_size=1", mesh), gradients(), strict=True):
    np.testing.assert_allclose(split, whole, atol=1e-5, rtol=1e-4)


def test_repeated_work_and_keys_without_effect_are_named(train_compile):
  keys = "ici_context_parallelism=8 dataset_type=synthetic"
  said = train_compile(WITHOUT_ATTENTION, keys, "max_target_length=64 compile_topology=v5p-16 skip_compile=true")
  assert "ici_context_parallelism=8 (command line) cannot, and its devices all repeat that work" in said.err
  said = train_compile(DELTA, "inhomogeneous_layer_cycle_interval=1 skip_compile=true")
  assert "which leaves only attention: gdn_num_key_heads=2" in said.err


def test_the_cache_on_a_mesh_keeps_its_size_and_forgets_the_padding(monkeypatch):
  """A sigmoid makes something of the padding's zeros, which only the reset removes."""
  monkeypatch.setattr("MaxText.model.generate.decoders._LEAST_SLOTS", 16)
  mesh = "cpu_devices=4 ici_tensor_parallelism=2"
  model = MaxText.load(*words(WITHOUT_ATTENTION, "mlp_activations=[sigmoid,linear]", mesh))
  pads = np.array([0, 8], np.int32)
  tokens = TOKENS[:, :20].astype(np.int32)
  expected = np.asarray(model(np.stack([np.roll(row, -pad) for row, pad in zip(tokens, pads)])))

  reader = CachedDecoder(model, layer_by_layer=False)
  reader.begin(pads, 9)
  for start, end in [(0, 9), (9, 18), (18, 19), (19, 20)]:
    np.testing.assert_allclose(reader(tokens[:, start:end]), expected[[0, 1], end - 1 - pads], atol=1e-4)
  shapes = [array.shape for array in jax.tree.leaves(reader._cache)]
  assert shapes == [(2, 4, 8, 6), (2, 3, 2, 8), (2, 3, 2, 8), (2, 3, 4, 6)]


def test_the_rules_flops_for_a_token_do_not_grow_with_the_length():
  specs = [make_steps(WITHOUT_ATTENTION, f"max_target_length={length}").spec for length in (16, 256)]
  within_chunks = 2 * (2 * 6 * 8) + 4 * (6**2 / 3 + 6 * (8 + 2 * 6))
  with_states = 4 * 3 * 2 * 8 * 6
  assert [spec.attention_flops / spec.tokens_per_device for spec in specs] == [3 * (within_chunks + with_states)] * 2


@pytest.mark.parametrize(
  ("preset", "config_class"),
  [
    ("qwen3-next-80b-a3b", "Qwen3NextConfig"),
    ("qwen3.5-35b-a3b", "Qwen3_5MoeTextConfig"),
    ("qwen3.5-9b", "Qwen3_5TextConfig"),
  ],
)
def test_a_preset_has_the_sizes_that_transformers_takes_by_default(preset, config_class):
  theirs = getattr(published.libraries()[1], config_class)(rope_theta=1e7).to_dict()
  config = load_config([f"model_name={preset}"])
  matching.check_same_model(config, theirs, config_class)
  assert matching.hf_config_for(config)["layer_types"] == theirs["layer_types"]


@pytest.mark.parametrize(
  ("entries", "saying"),
  [
    ({"layer_types": ["full_attention", "linear_attention"]}, "full attention in every Nth layer"),
    ({"mlp_only_layers": [0]}, "mlp_only_layers=[0]"),
    ({"decoder_sparse_step": 2}, "decoder_sparse_step=2"),
    ({"num_experts": 0}, "num_experts=0"),
    ({"full_attention_interval": 0}, "full_attention_interval=0"),
  ],
)
def test_entries_that_are_refused(entries, saying):
  with pytest.raises(UsageError) as refusal:
    architecture.to_keys({"model_type": "qwen3_next", "num_hidden_layers": 2} | entries, "it")
  assert saying in str(refusal.value)


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("gdn_num_value_heads=3", "must be a multiple of gdn_num_key_heads=2"),
    ("attention_type=mla", "is not implemented for the gated attention"),
    ("use_qk_norm=false", "always has those norms"),
    ("use_qk_clip=true", "scales queries and keys"),
    ("decoder_block=qwen3_5 num_experts=4 shared_experts=2", "must be 1"),
  ],
)
def test_keys_that_are_refused(keys, saying, train):
  train.refuses(DELTA, "dataset_type=synthetic", keys, saying=[saying])
