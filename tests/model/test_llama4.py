"""What is particular to Llama 4. test_families.py checks it as every family."""

import json
from pathlib import Path

import numpy as np
import pytest

import MaxText
from MaxText.config import load_config
from MaxText.config.hf import architecture, matching
from MaxText.config.presets import preset_keys, preset_size
from MaxText.model.layers.router import Routing, route
from MaxText.system.errors import UsageError
from tests.checkpoint.hf import published
from tests.helpers import DENSE, words

LLAMA4 = f"{DENSE} decoder_block=llama4 num_experts=4 base_moe_mlp_dim=16"
FULL, CHUNKED = "full_attention", "chunked_attention"


def keys_of(**entries):
  return architecture.to_keys({"model_type": "llama4_text", "num_hidden_layers": 4, **entries}, "it")


def test_left_out_entries_are_transformers_defaults():
  _, transformers = published.libraries()
  stated = transformers.Llama4TextConfig().to_dict()
  assert architecture.to_keys({"model_type": "llama4_text"}, "it") == architecture.to_keys(stated, "it")


def test_scout_as_it_was_first_published_is_its_preset():
  scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
  text = {"no_rope_layers": [], "attn_temperature_tuning": 4, "rope_scaling": {"rope_type": "llama3", **scaling}}
  matching.check_same_model(load_config(["model_name=llama4-17b-16e"]), {"model_type": "llama4_text", **text}, "it")
  with pytest.raises(UsageError, match="num_experts=128"):
    matching.check_same_model(load_config(["model_name=llama4-17b-128e"]), {"model_type": "llama4_text", **text}, "it")


@pytest.mark.parametrize(("name", "total"), [("llama4-17b-16e", 109e9), ("llama4-17b-128e", 402e9)])
def test_presets_have_their_published_sizes_less_the_vision_tower(name, total):
  size = preset_size(preset_keys(name))
  assert (size.total + 0.9e9, size.active) == pytest.approx((total, 17e9), rel=0.012)


def test_layers_that_follow_no_interval_give_transformers_logits():
  published.save("llama4_interleaved", no_rope_layers=[0, 1, 1], moe_layers=[0, 2], layer_types=None)
  model = MaxText.load(*words("model_name=hf:hf dtype=float32 log_config=false cpu_devices=1"))
  np.testing.assert_allclose(model(published.TOKENS), published.logits("hf"), atol=1e-4)


def test_layer_types_may_turn_chunks_off_but_not_move_them():
  assert keys_of(layer_types=[FULL] * 4)["chunk_attn_window_size"] == 0
  with pytest.raises(UsageError, match="layer_types"):
    keys_of(layer_types=[FULL, CHUNKED, CHUNKED, CHUNKED])


@pytest.mark.parametrize(
  ("keys", "with_rope", "with_experts"),
  [
    ("", [1, 1, 1, 1], [0, 1, 2, 3]),
    ("nope_layer_interval=9 interleave_moe_layer_step=9", [1, 1, 1, 1], []),
    ("nope_layer_interval=3 interleave_moe_layer_step=2 attention_type=chunk", [1, 1, 0, 1], [1, 3]),
    ("no_rope_layers=[1,0] moe_layers=[3,1]", [1, 0, 1, 0], [1, 3]),
    ("no_rope_layers=[0,1,1] moe_layers=[1,2,3]", [0, 1, 1, 0], [1, 2, 3]),
  ],
)
def test_an_export_tells_transformers_the_kind_of_each_layer(keys, with_rope, with_experts):
  _, transformers = published.libraries()
  config = load_config(words(LLAMA4, "base_num_decoder_layers=4 chunk_attn_window_size=4", keys))
  Path("config.json").write_text(json.dumps(matching.hf_config_for(config)))
  theirs = transformers.AutoConfig.from_pretrained(".")
  assert (theirs.no_rope_layers, theirs.moe_layers) == (with_rope, with_experts)
  assert theirs.layer_types == [CHUNKED if has_rope else FULL for has_rope in with_rope]


def test_the_router_tells_apart_logits_whose_sigmoids_are_both_one():
  routing = Routing(3, 1, 0, score="sigmoid", scales_input=True)
  routed = route(np.float32([[[20, 30, 25], [-2, -3, -1]]]), np.zeros(3), np.ones((1, 2)), routing)
  assert routed.experts.ravel().tolist() == [1, 2]
  np.testing.assert_allclose(routed.gates.ravel(), [1, 1 / (1 + np.e)], rtol=1e-5)


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("attention_type=mla", "Remove attention_type=mla"),
    ("moe_layers=[2]", "counts from 0"),
  ],
)
def test_refusals(keys, saying, train):
  train.refuses(LLAMA4, keys, saying=[saying])
