import json
import re
from pathlib import Path

import pytest

from MaxText.config import load_config
from MaxText.config.loader import with_settings
from MaxText.config.quickstart import has_short_recipe
from MaxText.config.unused import warn_of_keys_that_a_class_ignores
from MaxText.system.errors import UsageError
from tests.helpers import needs_recordings, python, recorded, words

TYPED = {
  "learning_rate": ("3e-4", 3e-4),
  "steps": ("1e4", 10_000),
  "checkpoint_period": ("10_000", 10_000),
  "debug_sharding": ("True", True),
  "run_name": ("007", "007"),
  "profiler": ("", ""),
  "remat_policy": ("none", "none"),
  "max_num_checkpoints_to_keep": ("None", None),
  "reuse_example_batch": ("1", True),
  "metrics_file": ("none", "none"),
  "mlp_activations": ("['gelu', linear]", ("gelu", "linear")),
  "per_device_batch_size": ("0.5", 0.5),
}


def load(*parts, command="train"):
  return load_config(words(*parts), command)


def refusal(*parts, command="train"):
  with pytest.raises(UsageError) as caught:
    load(*parts, command=command)
  return str(caught.value)


@pytest.mark.parametrize("source", ["arguments", "yaml", "environment"])
def test_values_are_parsed_by_their_keys_types(source, monkeypatch):
  arguments = [f"{key}={text}" for key, (text, _) in TYPED.items()]
  if source == "yaml":
    lines = "".join(f"{key}: {text}\r\n" for key, (text, _) in TYPED.items())
    Path("mine.yml").write_bytes(lines.encode("utf-8-sig"))
    arguments = ["mine.yml"]
  elif source == "environment":
    arguments = []
    for key, (text, _) in TYPED.items():
      monkeypatch.setenv(f"M_{key.upper()}", text)
  config = load_config(arguments)
  assert {key: config[key] for key in TYPED} == {key: value for key, (_, value) in TYPED.items()}


@pytest.mark.parametrize(
  ("arguments", "phrases"),
  [
    ("ici_tensor_paralelism=2", ["ici_tensor_paralelism=2 (command line)", "Did you mean ici_tensor_parallelism?"]),
    ("steps=1.5 learning_rate=nan", ["steps=1.5", "learning_rate=nan"]),
    ("steps=1e10", ["up to 2e9"]),
    ("steps=1e999999", ["steps=1e999999"]),
    ("ici_fsdp_parallelism=0", ["positive"]),
    ("remat_policy=minimall", ["Did you mean minimal?"]),
    ("--steps=3", ["key=value"]),
    ("nothing.yml", ["nothing.yml does not exist"]),
    ("model_name=llama3.1-8B", ["Did you mean llama3.1-8b?"]),
    ("model_name=llama2-7b base_emb_dim=1024", ["base_emb_dim=4096 (configs/models/", "override_model_config=true"]),
    ("quantize_kvcache=true distill_beta=1", ["quantize_kvcache=true", "distill_beta=1"]),
    ("quantization=nanoo_fp8", ["quantization=nanoo_fp8", "use fp8 or int8"]),
    ("quantization=fp8_full act_quantization_calibration_method=fixed,-224,224", ["=fixed", "largest values"]),
    ("ici_expert_parallelism=-1", ["ici_fsdp_parallelism=1"]),
    ("logical_axis_rules=[[embedd,fsdp]]", ["command line", "Did you mean embed?"]),
    ("logical_axis_rules=[[embed,fdsp]]", ["Did you mean fsdp?"]),
    ("logical_axis_rules=[[embed,[fsdp,fsdp]]]", ["twice"]),
    ("logical_axis_rules=[embed,fsdp]", ["each rule is a logical name and its mesh axes"]),
    ("logical_axis_rules=[[embed", ["quote it for the shell"]),
    ("mesh_axes=[data,fsdp] ici_tensor_parallelism=2", ["leaves out"]),
    ("global_parameter_scale=3", ["power of two"]),
    ("base_num_kv_heads=5", ["base_num_query_heads=16", "base_num_kv_heads=5"]),
    ("decoder_block=llama2 num_experts=8", ["decoder_block=mixtral"]),
    ("decoder_block=qwen", ["Did you mean qwen", "package.module:Block"]),
    ("decoder_block=gemma2", ["decoder_block=gemma2", "needs a window"]),
    ("decoder_block=deepseek attention_type=mla attention_bias=true", ["attention_bias=true", "attention_type=mla"]),
    ("decoder_block=mixtral mlp_bias=true", ["mlp_bias=true", "only experts"]),
    ("decoder_block=deepseek shared_experts=0 mlp_bias=true", ["mlp_bias=true", "has neither"]),
    ("decoder_block=deepseek num_experts=8 n_routing_groups=3", ["n_routing_groups=3", "must divide"]),
    ("model_class=mine:Model decoder_block=gemma", ["model_class=mine:Model", "decoder_block=gemma", "Keep one"]),
    ("model_transform=mine:lora decoder_block=llama2 num_experts=8", ["is dense"]),
    ("num_experts_per_tok=5", ["num_experts=4"]),
    ("compile_topology=v5p-8", ["train_compile"]),
    ("dataset_type=tfds", ["dataset_path=FOLDER"]),
    ("dataset_type=c4_mlperf", ["dataset_type=tfds"]),
    ("dataset_type=grain", ["grain_train_files=GLOB"]),
    ("hf_path=parquet", ["hf_train_files=GLOB"]),
    ("grain_train_files=a eval_interval=1", ["grain_eval_files=GLOB"]),
    ("dataset_path=a.txt eval_interval=5", ["eval_dataset_path"]),
    ("dataset_type=synthetic eval_interval=5", ["eval_steps"]),
    ("tokenizer_path=assets/tokenizer.mine", ["does not exist", "tokenizer_path=ORG/NAME"]),
    ("base_output_directory=s3://bucket", ["local path or a gs://"]),
    ("run_name=../elsewhere", ["base_output_directory"]),
  ],
)
def test_refusals_name_the_cause_and_the_remedy(arguments, phrases):
  message = refusal(arguments)
  assert all(phrase in message for phrase in phrases), message


@pytest.mark.parametrize(
  ("content", "phrases"),
  [
    (b"steps: 1\n\nsteps: 2\n", ["a.yml:3", "duplicate", "a.yml:1"]),
    (b"steps: 1\nbase_config: b.yml\n", ["b.yml:1", "a.yml -> b.yml -> a.yml"]),
    (b"base_config: gone.yml\n", ["a.yml:1", "gone.yml"]),
    (b"steps: 1\nrun_name: [\n", ["a.yml:3", "not valid YAML"]),
    (b"- steps\n", ["a.yml:1", "key: value"]),
    (b"steps: many\n", ["steps=many (a.yml:1)"]),
    (b"mesh_axes: &loop [*loop]\n", ["a.yml:1"]),
    (b"run_name: caf\xe9\n", ["a.yml", "UTF-8"]),
  ],
)
def test_bad_yaml_is_refused_with_file_and_line(content, phrases):
  Path("a.yml").write_bytes(content)
  Path("b.yml").write_text("base_config: a.yml\n")
  message = refusal("a.yml")
  assert all(phrase in message for phrase in phrases), message


def test_later_sources_win(capsys):
  Path("nested").mkdir()
  Path("nested/parent.yml").write_text("base_config: base.yml\nsteps: 5\nadam_b1: 0.5\nadam_b2: 0.5\nvocab_size: 9\n")
  Path("nested/child.yml").write_text("base_config: parent.yml\nadam_b1: 0.6\nadam_b2: 0.6\nmodel_name: llama3-8b\n")
  config = load("nested/child.yml adam_b2=0.1 adam_b2=0.7 head_dim=128")
  assert [config[key] for key in ("steps", "adam_b1", "adam_b2", "vocab_size")] == [5, 0.6, 0.7, 128256]
  assert "the preset llama3-8b wins over vocab_size=9 (nested/parent.yml:5)" in capsys.readouterr().err
  assert load("model_name=llama3-8b vocab_size=9 override_model_config=true")["vocab_size"] == 9


def test_a_key_may_not_come_from_both_the_environment_and_the_command_line(monkeypatch):
  monkeypatch.setenv("M_STEPS", "3")
  assert "M_STEPS" in refusal("steps=4")


def test_rules_merge_by_name():
  base = load("")["logical_axis_rules"]
  merged = load("model_name=llama2-7b logical_axis_rules=[[embed,tensor],[mlp,null]]")["logical_axis_rules"]
  added = (("norm", ("fsdp",)), ("embed", ("tensor",)), ("mlp", ()))
  assert merged == (*(rule for rule in base if rule[0] not in ("norm", "embed", "mlp")), *added)
  replaced = load("model_name=llama2-7b override_logical_axis_rules=true logical_axis_rules=[[embed,tensor]]")
  assert replaced["logical_axis_rules"] == added[1:2]
  assert (
    load("configs/models/llama2-7b.yml")["logical_axis_rules"] == load("model_name=llama2-7b")["logical_axis_rules"]
  )


@pytest.mark.parametrize(
  ("arguments", "expected"),
  [
    ("", True),
    ("configs/base.yml steps=3", True),
    ("src/MaxText/configs/base.yml", True),
    ("configs/quickstart.yml", True),
    ("mine.yml quickstart=true", True),
    ("quickstart=false", False),
    ("mine.yml", False),
    ("configs/models/llama2-7b.yml", False),
    *((key, False) for key in ("model_name=default", "decoder_block=llama2", "base_emb_dim=8", "base_num_kv_heads=8")),
    *((key, False) for key in ("global_parameter_scale=2", "dataset_type=synthetic", "dataset_path=a")),
    ("load_parameters_path=a", False),
  ],
)
def test_quickstart_is_layered_when_nothing_is_named(arguments, expected):
  Path("mine.yml").write_text("steps: 3\n")
  config = load(arguments)
  assert bool(config["quickstart"]) == (config["vocab_size"] == 256) == expected
  assert not load("", command="train_compile")["quickstart"]


@pytest.mark.parametrize(
  ("arguments", "expected"),
  [
    ("configs/base.yml debug_sharding=true", (100, "wsd", 0.6)),
    ("configs/quickstart.yml ici_tensor_parallelism=4 token_cache_dir=cache", (100, "wsd", 0.6)),
    ("steps=100", (100, "cosine", 0.9)),
    *(
      (f"quickstart=true {key}", (200, "cosine", 0.9))
      for key in ("steps=auto", "learning_rate=1e-3", "per_device_batch_size=4", "dataset_path=a", "packing=false")
    ),
  ],
)
def test_the_short_recipe_is_only_for_the_budget_and_text_that_it_was_tuned_on(arguments, expected):
  config = load(arguments)
  assert (config.steps, config["lr_schedule_type"], config["adam_b1"]) == expected
  assert has_short_recipe(config) == (expected == (100, "wsd", 0.6))


def test_each_run_gets_its_own_name():
  assert load("")["run_name"] != load("")["run_name"]


def test_keys_that_the_rest_of_the_config_leaves_unread_get_a_warning(capsys):
  load("model_name=llama2-7b query_proj=offload kv_lora_rank=8 adam_b1=0.8")
  warnings = capsys.readouterr().err
  assert "without remat_policy=custom: query_proj=offload" in warnings
  assert "without attention_type=mla: kv_lora_rank=8" in warnings
  assert "adam_b1" not in warnings


@pytest.mark.parametrize("own", ["model_class=mine:Model", "decoder_block=mine:Block"])
def test_a_users_class_may_read_the_models_keys_and_a_users_optimizer_adams(own, capsys):
  load(own, "kv_lora_rank=8 norm_topk_prob=true opt_type=mine:make adam_b1=0.8 profiler_steps=2")
  (warning,) = capsys.readouterr().err.splitlines()
  assert "no effect without profiler=xplane: profiler_steps=2 (command line)." in warning


def test_a_transform_leaves_the_familys_warnings(capsys):
  load("decoder_block=llama2 model_transform=mine:lora norm_topk_prob=true")
  assert re.search("without decoder_block=.*qwen3_moe.*: norm_topk_prob=true", capsys.readouterr().err)


def test_a_users_model_is_told_of_a_preset_and_of_keys_that_it_ignores(capsys):
  config = load("model_class=mine:Model model_name=llama2-7b kv_lora_rank=8 q_lora_rank=8")
  assert "takes the place of the preset llama2-7b's model" in capsys.readouterr().err
  warn_of_keys_that_a_class_ignores(config, ["q_lora_rank"])
  (warning,) = capsys.readouterr().err.splitlines()
  assert "kv_lora_rank=8" in warning and "q_lora_rank" not in warning and "model_name" not in warning


def test_data_from_python_takes_the_place_of_the_first_run_and_of_the_keys_that_name_data():
  def own(arguments):
    return load_config(words(arguments), has_own_data=True)

  assert not own("").run.quickstart and own("quickstart=true").model.vocab_size == 256
  assert with_settings(own("eval_interval=2 eval_dataset_path=a"), {"steps": 3}, "here").has_own_data
  for arguments in ("dataset_path=a", "dataset_type=synthetic", "hf_path=org/name", "grain_train_files=a"):
    with pytest.raises(UsageError, match=f"{arguments} .* names training data"):
      own(arguments)
  with pytest.raises(UsageError, match="Add eval_dataset_path=GLOB"):
    own("eval_interval=2")


def test_a_changed_config_is_parsed_and_its_auto_keys_follow():
  before = load("dataset_type=synthetic")
  after = with_settings(before, {"skip_step_on_spikes": "true", "base_emb_dim": "1e3"}, "a test")
  assert (after["abort_on_nan_loss"], after.for_model["base_emb_dim"]) == (False, 1000)
  assert (before["abort_on_nan_loss"], before.for_model["base_emb_dim"]) == (True, 2048)
  with pytest.raises(UsageError, match=r"base_emb_dim=0 \(a test\)"):
    with_settings(before, {"base_emb_dim": 0}, "a test")


def test_runs_that_read_no_text_accept_data_keys():
  keys = "tokenizer_path=assets/tokenizer.mine tokenizer_type=sentencepiece dataset_path=gs://c4 hf_path=allenai/c4"
  assert load(keys, "dataset_type=synthetic")["dataset_type"] == "synthetic"
  assert load(keys, "dataset_type=tfds", command="train_compile")["dataset_type"] == "tfds"
  assert "none of MaxText's files" in refusal(keys)


def test_secrets_reach_no_message_or_record():
  secret = "hunter2hunter2"
  assert secret not in json.dumps(load(f"hf_access_token={secret}").to_dict())
  assert secret not in refusal(f"hf_acess_token={secret}")
  assert secret not in refusal(f"hf_access_token= hf_{secret}")
  assert secret not in refusal(f"hf_access_token:hf_{secret}")


def test_a_bad_config_is_refused_before_jax_loads():
  result = python("-X", "importtime", "-m", "MaxText.train", "steps=few", status=2)
  assert "error: steps=few (command line)" in result.err
  assert " jax" not in result.err


@needs_recordings
def test_presets_hold_maxtexts_values():
  later = recorded("2026-08/models.json")
  added = [name for name in later if re.fullmatch(r"qwen2.*|qwen3-1\.7b|qwen3.*-base|.*-2dfsdp|llama4.*", name)]
  presets = recorded("models.json") | {name: later[name] for name in added}
  for name, keys in presets.items():
    values = load(f"model_name={name}").to_dict()
    for key in keys.keys() - {"enable_dropout", "tokenizer_type", "logical_axis_rules", "mesh_axes", "data_sharding"}:
      if key.endswith("_for_vit") or key.startswith(("vision_", "image_")):
        continue
      # YAML 1.1 reads 1e-06 as text, and the recording kept it so.
      expected = float(keys[key]) if isinstance(values[key], float) else keys[key]
      assert values[key] == expected, (name, key)


def test_dotted_keys_are_typed_or_nested_and_layer_one_by_one():
  Path("parent.yml").write_text("lora:\n  enable_lora: true\n  lora_rank: 4\n  lora_alpha: 8\ndpo:\n")
  Path("child.yml").write_text("base_config: parent.yml\nlora.lora_rank: 16\n")
  config = load_config(["child.yml", "lora.lora_alpha=2"])
  assert (config.lora.enable_lora, config["lora.lora_rank"], config.to_dict()["lora.lora_alpha"]) == (True, 16, 2)
  assert config.cite("lora.enable_lora") == "lora.enable_lora=true (parent.yml:2)"

  Path("twice.yml").write_text("lora.lora_rank: 16\nlora:\n  lora_rank: 4\n")
  assert "duplicate" in refusal("twice.yml")
