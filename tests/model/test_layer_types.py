"""What is particular to Gemma 3, OLMo 3 and SmolLM3, whose `layer_types` say which layers have a window."""

import json
from pathlib import Path

import numpy as np
import pytest

import MaxText
from MaxText.config import load_config
from MaxText.config.families import gemma3
from MaxText.config.hf import architecture, matching
from MaxText.config.presets import preset_names
from MaxText.system.errors import UsageError
from tests.checkpoint.hf import published
from tests.checkpoint.hf.published import TOKENS
from tests.helpers import DENSE, needs_recordings, read_json, recorded, words

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
# As Google publishes it for the model with 27B parameters.
TEXT_CONFIG = {
  "model_type": "gemma3_text",
  "head_dim": 128,
  "hidden_size": 5376,
  "intermediate_size": 21504,
  "num_attention_heads": 32,
  "num_hidden_layers": 62,
  "num_key_value_heads": 16,
  "query_pre_attn_scalar": 168,
  "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
  "sliding_window": 1024,
}


def logits():
  return MaxText.load("model_name=hf:hf", "dtype=float32", "cpu_devices=1", "log_config=false")(TOKENS)


def rewrite(**entries):
  """An entry whose value is `...` is left out."""
  changed = read_json("hf/config.json") | entries
  Path("hf/config.json").write_text(json.dumps({name: value for name, value in changed.items() if value is not ...}))


@needs_recordings
def test_presets_hold_maxtexts_values():
  for name, keys in recorded("2026-08/models.json").items():
    if name.startswith(("gemma3", "olmo3")):
      values = load_config([f"model_name={name}"], "train_compile").to_dict()
      for key in (key for key in keys if not key.endswith("_vit") and not key.startswith(("image", "vision"))):
        assert values[key] == (float(keys[key]) if isinstance(values[key], float) else keys[key]), (name, key)


@pytest.mark.parametrize("name", [name for name in preset_names() if name.startswith(("gemma3", "olmo3", "smollm3"))])
def test_a_preset_exports_with_the_pattern_that_transformers_takes_by_default(name):
  _, transformers = published.libraries()
  exported = matching.hf_config_for(load_config([f"model_name={name}"], "train_compile"))
  theirs = transformers.AutoConfig.for_model(exported["model_type"], num_hidden_layers=exported["num_hidden_layers"])
  assert exported["layer_types"] == theirs.layer_types
  assert exported.get("no_rope_layers") == getattr(theirs, "no_rope_layers", None)


def test_a_published_text_config_is_the_preset():
  config = load_config(words("model_name=gemma3-27b override_model_config=true vocab_size=262208"), "train_compile")
  keys = architecture.to_keys(TEXT_CONFIG, "it")
  assert keys.pop("layer_types") == [*[SLIDING] * 5, FULL]
  assert keys.pop("mscale") == 0
  assert keys.items() <= config.to_dict().items()


@pytest.mark.parametrize("is_tied", [True, False])
def test_gemma_3_is_taken_from_beside_its_vision_tower(is_tied, capsys):
  """That model caps no logits, and its own entry says whether the head is tied."""
  torch, transformers = published.libraries()
  text = published.configured("gemma3_global_first", tie_word_embeddings=True)
  vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
  vision |= {"image_size": 4, "patch_size": 2}
  config = transformers.Gemma3Config(
    text_config=text, vision_config=vision, mm_tokens_per_image=1, tie_word_embeddings=is_tied
  )
  torch.manual_seed(0)
  model = transformers.AutoModelForCausalLM.from_config(config)
  for tensor in model.state_dict().values():
    tensor.add_(0.15 * torch.randn_like(tensor))
  model.save_pretrained("hf")

  np.testing.assert_allclose(logits(), published.logits("hf"), atol=1e-4)
  assert "Only its text model is loaded" in capsys.readouterr().out


def test_the_rows_for_images_may_be_left_out(monkeypatch, capsys):
  published.save("gemma3_global_first")
  keys = words("model_name=hf:hf dtype=float32 cpu_devices=1 log_config=false override_model_config=true")
  monkeypatch.setitem(gemma3.Gemma3.defaults, "vocab_size", 200)
  monkeypatch.setattr(gemma3, "_TEXT_VOCAB_SIZE", 192)

  tokens = TOKENS % 192
  expected = published.logits("hf", tokens)[..., :192]
  np.testing.assert_allclose(MaxText.load(*keys, "vocab_size=192")(tokens), expected, atol=1e-4)
  out, err = capsys.readouterr()
  assert "leaves out the last 8 tokens" in out and "another model" not in err
  with pytest.raises(UsageError, match="do not fit"):
    MaxText.load(*keys, "vocab_size=184")


@pytest.mark.parametrize(
  ("name", "entries"),
  [
    ("gemma3", {"rope_parameters": ..., "rope_scaling": YARN, "rope_local_base_freq": 30}),
    ("olmo3", {"rope_parameters": ..., "rope_scaling": YARN, "rope_theta": 300, "original_max_position_embeddings": 4}),
    ("smollm3", {"layer_types": ..., "no_rope_layers": ..., "no_rope_layer_interval": 1}),
  ],
)
def test_entries_of_transformers_4_and_those_left_out(name, entries):
  published.save(name)
  rewrite(**entries)
  np.testing.assert_allclose(logits(), published.logits("hf"), atol=1e-4)


@pytest.mark.parametrize(
  ("entries", "saying"),
  [
    ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
    ({"query_pre_attn_scalar": 0}, "query_pre_attn_scalar=0"),
    ({"layer_types": [FULL]}, "1 entries for 62 layers"),
    ({"layer_types": ["chunked_attention"] * 62}, "the layer type 'chunked_attention'"),
    ({"sliding_window": None}, "need a sliding_window"),
    ({"rope_parameters": {SLIDING: YARN}}, "'yarn' in layers of the type sliding_attention"),
    ({"rope_parameters": YARN}, "only within a layer's type"),
    ({"rope_scaling": {"type": "linear", "factor": 2}}, "only transformers 4"),
  ],
)
def test_entries_that_are_refused(entries, saying):
  with pytest.raises(UsageError, match=saying):
    architecture.to_keys(TEXT_CONFIG | entries, "it")


def test_keys_that_say_the_same_export_the_same():
  def exported(*keys):
    return matching.hf_config_for(load_config(words(DENSE, "base_num_decoder_layers=5", *keys), "train_compile"))

  olmo = "decoder_block=olmo3 use_qk_norm=true sliding_window_size=4"
  in_turn = exported(olmo, "inhomogeneous_layer_cycle_interval=2")
  assert in_turn["layer_types"] == [SLIDING, FULL, SLIDING, FULL, SLIDING]
  assert exported(olmo, f"layer_types=[{SLIDING},{FULL},{SLIDING},{FULL}]") == in_turn
  smollm = "decoder_block=smollm3"
  assert exported(smollm, "no_rope_layers=[1,0]") == exported(smollm, "nope_layer_interval=2")


def test_gemma_3_has_its_pattern_and_norms_without_a_preset(train_compile):
  keys = f"{DENSE} decoder_block=gemma3 base_num_decoder_layers=7 skip_compile=true"
  table = train_compile(keys, "sliding_window_size=4").table
  assert "layers/layers_5/self_attention/key_norm" in table and "layers_remainder/layers_0/" in table
  train_compile.refuses(keys, saying=["needs a window"])
  train_compile.refuses(keys, "attention_type=local_sliding sliding_window_size=4", saying=["layer_types says which"])
