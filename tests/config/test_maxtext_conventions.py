"""What MaxText's command lines take for granted. tests/commands/test_maxtext_runs.py runs some."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from MaxText.config import load_config, run_file, sources, unsupported
from MaxText.config.effects import Effect, keys_affecting
from MaxText.config.maxtext.tokenizers import hub_names
from MaxText.config.presets import preset_names
from MaxText.config.schema import SECTION_OF
from MaxText.config.sources import CONFIGS
from MaxText.config.unused import unused_keys
from MaxText.sharding.rules import apply_rules
from tests.config.test_loader import load, refusal
from tests.helpers import needs_recordings, recorded

DECEMBER = "src/MaxText/configs/base.yml"
AUGUST = "src/maxtext/configs/base.yml"
LLAMA2 = "meta-llama/Llama-2-7b-hf"


@pytest.mark.parametrize("path", [AUGUST, f"./{AUGUST}", "maxtext/configs/base.yml", f"/deps/{AUGUST}", "child.yml"])
def test_augusts_paths_bring_its_defaults(path):
  Path("child.yml").write_text(f"base_config: {AUGUST}\n")
  config = load(path, "dataset_path=gs://data")
  assert (config.data.kind, config["dataset_name"], config["eval_dataset_name"]) == ("tfds", *["c4/en:3.1.0"] * 2)
  assert config["load_balance_loss_weight"] == 0


def test_our_own_paths_bring_none_of_them():
  for path in ("", "configs/base.yml"):
    config = load(path, "model_name=qwen3-0.6b dataset_path=gs://data")
    assert (config.data.kind, config["tokenizer_path"], config["load_balance_loss_weight"]) == ("text", "", 0.01)


def test_a_path_means_the_same_where_it_leads_to_the_package():
  Path("MaxText").mkdir()
  Path("MaxText/configs").symlink_to(CONFIGS)
  assert load("MaxText/configs/base.yml dataset_path=gs://data").data.kind == "tfds"


@pytest.mark.parametrize(
  ("path", "expected"), [("maxtext/configs/base.yml", 0.01), ("child.yml", 0.01), (AUGUST, 0), ("of_august.yml", 0)]
)
def test_a_checkout_in_a_folder_named_maxtext_keeps_our_defaults(monkeypatch, path, expected):
  shutil.copytree(CONFIGS, "maxtext/configs")
  monkeypatch.setattr(sources, "CONFIGS", Path("maxtext/configs").resolve())
  Path("child.yml").write_text("base_config: maxtext/configs/base.yml\n")
  Path("of_august.yml").write_text(f"base_config: {AUGUST}\n")
  assert load(path, "dataset_type=synthetic")["load_balance_loss_weight"] == expected


@pytest.mark.parametrize("name", ["gpu_smoke_test.yml", "models/gpu/llama2_7b.yml", "post_train/base.yml"])
def test_maxtexts_other_files_are_refused(name):
  message = refusal(f"src/maxtext/configs/{name}")
  assert "Copy the file from MaxText" in message and "base_config as maxtext/configs/base.yml" in message


@pytest.mark.parametrize(
  ("arguments", "kind"),
  [
    (f"{DECEMBER} dataset_path=/elsewhere", "tfds"),
    (f"{DECEMBER} dataset_path=gs://my.bucket/", "tfds"),
    (f"{DECEMBER} dataset_path=texts", "text"),
    (f"{DECEMBER} dataset_path=gs://data/a.jsonl", "text"),
    (f"{DECEMBER} dataset_path=gs://data/*", "text"),
    (f"{DECEMBER} dataset_path=gs://data dataset_type=text", "text"),
    (DECEMBER, "built-in"),
    ("src/MaxText/configs/sft.yml dataset_path=/elsewhere", "text"),
    ("dataset_path=root", "tfds"),
    ("dataset_path=/elsewhere", "text"),
    ("dataset_path=/elsewhere dataset_name=c4/en:3.0.1", "tfds"),
  ],
)
def test_dataset_path_is_a_root_of_tfds_unless_it_names_text(arguments, kind):
  Path("texts").mkdir()
  Path("root/c4/en/3.1.0").mkdir(parents=True)
  assert load(arguments).data.kind == kind


@pytest.mark.parametrize(
  ("arguments", "expected"),
  [
    (f"{DECEMBER} hf_path=a/b", LLAMA2),
    (f"{DECEMBER} hf_path=a/b model_name=qwen3-8b", LLAMA2),
    (f"{AUGUST} hf_path=a/b model_name=qwen3-8b", "Qwen/Qwen3-8B"),
    (f"{AUGUST} hf_path=a/b model_name=llama3.1-8b-Instruct", "meta-llama/Llama-3.1-8B-Instruct"),
    (f"{AUGUST} hf_path=a/b", LLAMA2),
    (f"{AUGUST} hf_path=a/b model_name=qwen3-8b tokenizer_path=c/d", "c/d"),
    (f"{AUGUST} hf_path=a/b model_name=qwen3-8b hf_model_path=c/d", "c/d"),
    (f"{DECEMBER} hf_path=a/b model_name=qwen3-8b hf_model_path=./weights", "Qwen/Qwen3-8B"),
    (f"{DECEMBER} hf_path=a/b hf_model_path=./weights", ""),
    (f"{AUGUST} hf_path=a/b hf_model_path=./weights", ""),
    (f"{AUGUST} hf_path=a/b model_name=qwen3-8b tokenizer_type=bytes", ""),
    (f"{AUGUST} hf_path=a/b vocab_size=256", ""),
    (f"{DECEMBER} dataset_path=a.txt model_name=qwen3-8b", ""),
    ("hf_path=a/b model_name=qwen3-8b", ""),
    ("hf_path=a/b model_name=qwen3-8b tokenizer_type=huggingface", "Qwen/Qwen3-8B"),
    ("hf_path=a/b model_name=qwen3-8b load_parameters_path=weights", "Qwen/Qwen3-8B"),
    ("tokenizer_path=src/MaxText/assets/tokenizer.mistral-v3", "mistralai/Mistral-7B-v0.3"),
    ("tokenizer_path=assets/tokenizers/tokenizer_llama3.tiktoken tokenizer_type=tiktoken", "meta-llama/Llama-3.1-8B"),
    ("tokenizer_path=tokenizer.gemma", "tokenizer.gemma"),
  ],
)
def test_the_tokenizer(arguments, expected):
  Path("tokenizer.gemma").touch()
  config = load(arguments)
  assert config["tokenizer_path"] == expected
  assert config["tokenizer_type"] in ("", "bytes", "huggingface")


@pytest.mark.parametrize(
  ("command", "arguments", "result"),
  [
    ("train", "model_name=qwen3-8b dataset_type=hf hf_path=a/b", "text is read as bytes"),
    ("train", "model_name=qwen3-8b dataset_path=a.txt", "text is read as bytes"),
    ("train", "model_name=qwen3-8b dataset_path=a.txt tokenizer_type=bytes", ""),
    ("train", "model_name=qwen3-8b hf_path=a/b tokenize_train_data=false", ""),
    ("train", f"{DECEMBER} model_name=qwen3-8b hf_path=a/b", "it is Llama 2's"),
    ("train", f"{DECEMBER} model_name=llama2-13b hf_path=a/b", ""),
    ("train", f"{DECEMBER} model_name=qwen3-8b dataset_type=synthetic", ""),
    ("decode", f"{DECEMBER} model_name=qwen3-8b load_parameters_path=gs://weights", "it is Llama 2's"),
    ("decode", f"{AUGUST} model_name=qwen3-8b load_parameters_path=gs://weights", ""),
  ],
)
def test_a_preset_that_gets_another_tokenizer_than_its_own_gets_a_warning(capsys, command, arguments, result):
  load(arguments, command=command)
  warnings = capsys.readouterr().err
  assert result in warnings and ("add tokenizer_path=Qwen/Qwen3-8B" in warnings) == bool(result)


@pytest.mark.parametrize(("path", "warns"), [("configs/sft.yml", True), ("src/MaxText/configs/sft.yml", False)])
def test_maxtexts_conversations_get_a_warning_unless_its_path_asks_for_them(capsys, path, warns):
  load(path, "model_name=qwen3-8b")
  assert ("no data is named" in capsys.readouterr().err) == warns


@needs_recordings
def test_the_hub_names_are_maxtexts():
  theirs = recorded("2026-08/hub_names.json")
  ours = [name for name in theirs if name.removesuffix("-Instruct") in preset_names()]
  assert len(ours) > 30 and {name: hub_names()[name] for name in ours} == {name: theirs[name] for name in ours}


@needs_recordings
@pytest.mark.parametrize("name", ["sft", "dpo"])
def test_augusts_post_training_files(name):
  theirs = recorded("2026-08/post_training.json")[name]
  theirs |= {f"{group}.{key}": value for group in ("lora", "dpo") for key, value in theirs.get(group, {}).items()}
  ours = load(f"src/maxtext/configs/post_train/{name}.yml").to_dict()
  compared = (theirs.keys() & ours.keys()) - {"tokenizer_path", "tokenizer_type"}
  assert {key: ours[key] or None for key in compared} == {key: theirs[key] or None for key in compared}
  assert ours["tokenizer_path"] == {"sft": LLAMA2, "dpo": "Qwen/Qwen3-0.6B"}[name]


@pytest.mark.parametrize(
  ("arguments", "expected"),
  [
    ("configs/sft.yml model_name=qwen3-8b", ("hf", "HuggingFaceH4/ultrachat_200k", "train_sft")),
    ("src/MaxText/configs/sft.yml dataset_type=hf", ("hf", "HuggingFaceH4/ultrachat_200k", "train_sft")),
    ("configs/sft.yml model_name=qwen3-8b eval_dataset_path=held.jsonl", ("built-in", "", "train")),
    ("configs/sft.yml model_name=qwen3-8b hf_path=a/b", ("hf", "a/b", "train")),
    ("maxtext/configs/post_train/sft.yml hf_path=a/b", ("hf", "a/b", "train_sft")),
    ("maxtext/configs/post_train/sft.yml dataset_path=chats.jsonl", ("text", "", "train")),
  ],
)
def test_the_conversations_of_maxtexts_sft_give_way_to_others(arguments, expected):
  data = load(arguments).data
  assert (data.kind, data.hf_path, data.train_split) == expected


def test_augusts_defaults_change_no_presets_model():
  for name in preset_names():
    ours, theirs = (load(path, f"model_name={name} dataset_type=synthetic") for path in ("", AUGUST))
    keys = set(keys_affecting(Effect.MODEL)) - unused_keys(ours).keys()
    assert [key for key in keys if ours[key] != theirs[key]] == [], name


@pytest.mark.parametrize(
  ("typed", "read"),
  [("'a b'", "a b"), ('"a\\nb"', "a\nb"), ("'it''s'", "it's"), ("'a' or 'b'", None), ('"\\d"', None), ("a: #b", None)],
)
def test_quotes_around_a_whole_value_go(typed, read):
  config = load_config([f"prompt={typed}", "attention='dot_product'", "mlp_activations=\"['gelu']\""], "decode")
  assert (config["prompt"], config["attention"], config["mlp_activations"]) == (read or typed, "dot_product", ("gelu",))


@pytest.mark.parametrize(
  ("arguments", "expected"),
  [
    ("max_target_length=100", 0),
    ("max_target_length=100 max_prefill_predict_length=30", 70),
    (f"{DECEMBER} max_target_length=100", 36),
    (f"{AUGUST} max_target_length=100 max_new_tokens=5", 5),
    (f"{DECEMBER} max_target_length=32", 0),
  ],
)
def test_decodes_length(arguments, expected):
  assert load(arguments, command="decode").most_new_tokens == expected


def test_under_maxtexts_path_a_temperature_alone_does_not_turn_sampling_on(capsys):
  assert load(DECEMBER, "decode_sampling_temperature=0.7", command="decode")["decode_sampling_strategy"] == "greedy"
  assert "no effect with greedy sampling: decode_sampling_temperature" in capsys.readouterr().err


def test_a_model_of_maxtexts_that_is_not_here_is_not_taken_for_a_typo():
  assert "is a model of MaxText's that is not implemented" in refusal("model_name=gemma4-26b")


def test_stray_words_are_listed_with_the_other_problems():
  message = refusal(DECEMBER, "steps=2 foo --bar use_multimodal=true HF_TOKEN=secret")
  assert all(part in message for part in ("'foo'", "'--bar'", "use_multimodal=true", "HF_TOKEN=***"))


def test_what_decode_cannot_do_as_maxtext_would_is_refused():
  message = refusal(AUGUST, "max_target_length=8 max_prefill_predict_length=8 quantization=int8", command="decode")
  assert "leaves nothing of max_target_length=8" in message and "quantization=int8" in message


def test_keys_of_a_feature_that_is_off_share_one_warning_and_its_switch_is_refused(capsys):
  keys = "diloco_sync_period=3 image_size_for_vit=8 profiler=nsys context_parallel_strategy=ulysses"
  assert load(keys)["profiler"] == ""
  (warning,) = capsys.readouterr().err.splitlines()
  assert all(key in warning for key in keys.split())
  assert "enable_diloco=true" in refusal(keys, "enable_diloco=true")


def test_pathways_is_refused_where_it_is_asked_for(monkeypatch, capsys):
  load("enable_single_controller=true")
  assert "no effect here: enable_single_controller=true" in capsys.readouterr().err
  monkeypatch.setenv("JAX_PLATFORMS", "proxy")
  assert "Pathways" in refusal("enable_single_controller=true")


@needs_recordings
def test_a_copy_of_augusts_base_yml_is_taken():
  theirs = recorded("2026-08/keys.json")
  assert theirs.keys() - {*SECTION_OF, *unsupported.keys()} == {"hf_lora_adapter_path", "learning_rate_final_fraction"}
  Path("base.yml").write_text(yaml.safe_dump(theirs))
  config = load("base.yml model_name=mixtral-8x7b dataset_path=gs://data")
  assert "diloco" not in config.mesh.mesh_axes
  assert config["tokenizer_path"] == "mistralai/Mixtral-8x7B-Instruct-v0.1"
  assert apply_rules(["activation_length_no_exp"], config["logical_axis_rules"]) == (("context",),)


@needs_recordings
@pytest.mark.parametrize(("length", "expected"), [(100, 36), (32, 0)])
def test_a_copy_of_its_base_yml_has_decodes_length(length, expected):
  Path("base.yml").write_text(yaml.safe_dump(recorded("2026-08/keys.json")))
  assert load(f"base.yml max_target_length={length}", command="decode").most_new_tokens == expected


# Some arrays' names here, and in MaxText of August 2026.
NAMES = {
  ("vocab", "embed"): ("vocab", "embed_vocab"),
  ("embed", "router_exp"): ("embed_moe", None),
  ("exp", "embed_no_exp", "mlp"): ("exp", "embed_moe", "mlp_moe"),
  ("embed", "mlp"): ("embed", "mlp"),
  ("q_lora", "q_heads", "kv"): ("q_lora", "q_heads", "kv"),
  ("norm",): ("norm",),
  ("activation_batch", "activation_length_no_exp"): ("activation_batch", "activation_length"),
}


@needs_recordings
def test_a_rule_set_splits_as_its_recorded_rules_do():
  for name, theirs in recorded("2026-08/rule_sets.json").items():
    config = load(f"model_name=llama2-7b custom_mesh_and_rule={name}")  # a preset with a rule of its own
    rules = [(key, (axes,) if isinstance(axes, str) else tuple(axes)) for key, axes in theirs["logical_axis_rules"]]
    assert list(config.mesh.mesh_axes) == theirs["mesh_axes"]
    assert {key for key, _ in config["logical_axis_rules"]} >= {key for names in NAMES for key in names}
    for our_names, their_names in NAMES.items():
      assert apply_rules(our_names, config["logical_axis_rules"]) == apply_rules(their_names, rules), (name, our_names)


def test_a_narrower_name_changes_only_its_own_weights(capsys):
  before = load("")["logical_axis_rules"]
  after = load("logical_axis_rules=[[mlp_moe,[]],[activation_batch_moe,data]]")["logical_axis_rules"]
  changed = [names for names in NAMES if apply_rules(names, before) != apply_rules(names, after)]
  assert changed == [("exp", "embed_no_exp", "mlp")]
  assert "no effect here: the rules for activation_batch_moe." in capsys.readouterr().err


@pytest.mark.parametrize("more", ["", "logical_axis_rules=[[embed_moe,[]]]"])
def test_a_runs_file_repeats_what_maxtexts_path_brought(more):
  config = load(AUGUST, "model_name=mixtral-8x7b dataset_path=/data custom_mesh_and_rule=ep-as-cp run_name=a", more)
  Path("config.yml").write_text(run_file.text(config, config.to_dict()))
  assert json.dumps(load("config.yml").to_dict()) == json.dumps(config.to_dict())
