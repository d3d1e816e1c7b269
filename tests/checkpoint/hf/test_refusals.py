"""What cannot be converted is refused by name, and leaves nothing behind. None of this needs torch."""

import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import pytest
from flax import nnx

from MaxText.config import load_config
from MaxText.config.hf import matching
from MaxText.config.loader import preset_names
from MaxText.system.errors import UsageError
from tests.helpers import DENSE, QUIET, ROOT, python, read_json

FIXTURES = ROOT / "tests/fixtures"


@pytest.fixture
def model(convert):
  convert(f"load_parameters_path={FIXTURES}/checkpoint_v2 convert_output=hf convert_shard_bytes=3000")

  def change(**entries):
    Path("hf/config.json").write_text(json.dumps(read_json("hf/config.json") | entries))

  return change


@pytest.mark.parametrize("name", preset_names())
def test_every_preset_has_a_config_json_that_reads_back(name):
  preset = load_config([f"model_name={name}"])
  Path("config.json").write_text(json.dumps(matching.hf_config_for(preset)))
  again = load_config(["model_name=hf:."])
  assert (again.model.num_layers, again.model.emb_dim) == (preset.model.num_layers, preset.model.emb_dim)
  assert again.model.decoder_block == preset.model.decoder_block
  assert again.attention.rope_type == (preset.attention.rope_type if preset.attention.rope_use_scale else "default")


@pytest.mark.parametrize(
  ("entries", "saying"),
  [
    (
      {"model_type": "qwen2_vl"},
      "'qwen2_vl' (LlamaForCausalLM) is not implemented. The nearest that we have is qwen2,",
    ),
    ({"model_type": "falcon"}, "docs/families.md says how to add a family"),
    ({"is_causal": False}, "is_causal=False"),
    ({"attention_bias": True}, "missing from it: model.layers.0.self_attn.k_proj.bias"),
    ({"model_type": "mistral", "attention_bias": True}, "attention_bias=True"),
    ({"model_type": "qwen2", "use_sliding_window": True}, "use_sliding_window=True"),
    ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "RoPE for each type of layer"),
    ({"hidden_act": "mish"}, "hidden_act='mish'"),
    ({"rope_scaling": {"rope_type": "proportional"}}, "'proportional'"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"quantization_config": {"quant_method": "gptq"}}, "gptq"),
    ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
    ({"num_hidden_layers": 9}, "missing from it: model.layers."),
    ({"intermediate_size": 7}, "of another shape"),
    ({"hidden_size": "wide"}, "hidden_size='wide'"),
    ({"vocab_size": "wide"}, "vocab_size=wide (config.json of hf)"),
    ({"tie_word_embeddings": False}, "missing from it: lm_head.weight"),
    ({"rope_scaling": 3}, "wrong kind"),
  ],
)
def test_options_that_are_not_implemented(entries, saying, model, convert):
  model(**entries)
  convert.refuses("model_name=hf:hf convert_output=out", saying=[saying])
  assert not list(Path().glob("out*"))


def test_a_run_names_the_entries_that_only_transformers_trains_with(model, train, convert):
  model(attention_dropout=0.25)
  assert "attention_dropout" not in convert("model_name=hf:hf convert_output=out").err
  run = train("model_name=hf:hf dataset_type=synthetic steps=1 max_target_length=16 cpu_devices=1", QUIET)
  assert "attention_dropout=0.25, which transformers applies in training and this run does not" in run.err


def test_files_that_are_cut_short_missing_or_pickled(model, convert):
  command, shard = "model_name=hf:hf convert_output=out", sorted(Path("hf").glob("*.safetensors"))[-1]
  shard.write_bytes(shard.read_bytes()[:-1])
  convert.refuses(command, saying=[shard.name, "cut short"])
  shard.unlink()
  convert.refuses(command, saying=[f"lacks {shard.name}"])
  Path("hf/model.safetensors.index.json").rename("hf/pytorch_model.bin")
  convert.refuses(command, saying=["never loaded"])
  convert.refuses("model_name=hf:./absent convert_output=out", saying=["no local folder"])


def test_the_table_needs_only_config_json_and_loading_needs_no_torch(model, train_compile):
  program = (
    "import sys, MaxText; sys.modules['torch'] = sys.modules['transformers'] = None; MaxText.load('model_name=hf:hf')"
  )
  python("-c", program)
  Path("bare").mkdir()
  shutil.copy("hf/config.json", "bare")
  assert "token_embedder" in train_compile("model_name=hf:bare compile_topology=v5e-4 skip_compile=true").table


def test_published_weights_never_meet_default_text_or_another_model(model, train, convert):
  train.refuses("model_name=hf:hf", QUIET, saying=["Name the data"])
  convert.refuses(
    "model_name=llama2-7b hf_model_path=hf convert_output=out", saying=["base_emb_dim=4096", "another model"]
  )
  convert.refuses("model_name=hf:hf run_name=mistyped convert_output=out", saying=["has no checkpoints"])
  convert.refuses("model_name=hf:hf convert_output=hf", saying=["not empty"])


def test_exports_that_would_be_wrong(train, convert):
  train(DENSE, "dataset_type=synthetic steps=1 run_name=r attn_logits_soft_cap=5")
  convert.refuses("run_name=r convert_output=out", saying=["other logits", "attn_logits_soft_cap=5"])
  record = Path("maxtext_output/r/checkpoints/0/run/metadata")
  stored = read_json(record)
  stored["config"]["attn_logits_soft_cap"] = 0.0
  stored["checksums"]["params/params/token_embedder/embedding"] = "float32:00000000"
  record.write_text(json.dumps(stored))
  convert.refuses("run_name=r convert_output=out", saying=["embedding is not as it was saved"])
  assert not list(Path().glob("out*"))


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("decoder_block=qwen2", "attention_bias=false"),
    ("decoder_block=gemma mlp_bias=true", "mlp_bias=true"),
    ("decoder_block=mine:Block", "no counterpart in transformers"),
    ("model_class=mine:Model", "model_class=mine:Model .* has no map"),
  ],
)
def test_models_that_have_no_config_json(keys, saying):
  with pytest.raises(UsageError, match=saying):
    matching.hf_config_for(load_config(keys.split()))


def test_other_weights_are_refused_even_with_override_model_config(model, convert):
  command = "model_name=hf:hf override_model_config=true convert_output=out"
  convert.refuses(command, "mlp_bias=true", saying=["another model", "mlp_bias=true"])
  convert.refuses(command, "model_class=mine:Model", saying=["model_class=mine:Model", "has no map"])
  assert "trained as another model: rope_max_timescale=77" in convert(command, "rope_max_timescale=77").err


def add_a_gain(layer):
  layer.gain = nnx.Param(jnp.ones(3))
  return layer


def test_a_transforms_weights_are_left_out_of_an_import_and_refused_in_an_export(model, convert):
  transform = f"model_transform={__name__}:add_a_gain"
  convert("model_name=hf:hf convert_output=ours", transform)
  convert("load_parameters_path=ours convert_output=plain")
  assert read_json("plain/config.json")["model_type"] == read_json("hf/config.json")["model_type"]
  convert.refuses(
    f"model_name=hf:hf load_parameters_path=ours convert_output=out {transform}", saying=["adds weights", "/gain"]
  )
