"""Values decide what happens, wherever they are written, and a copy of base.yml counts for those that differ."""

import re
import shutil
from pathlib import Path

import pytest
import yaml

from MaxText.analysis.search_space import fixed_keys
from MaxText.config import load_config
from MaxText.config.resolve import USUAL
from MaxText.config.schema import SECTION_OF
from MaxText.config.sections.model import TILE_SIZES
from MaxText.config.sources import CONFIGS
from tests.helpers import DENSE, ROOT, words, write_corpus

BASE = yaml.safe_load((CONFIGS / "base.yml").read_text())


def write_copy(name="copy.yml", without_auto=False, **changes):
  Path(name).write_text(yaml.safe_dump(BASE | (USUAL if without_auto else {}) | changes))
  return name


def meaning(config):
  """All that the code can ask of a config."""
  values = {key: (config[key], config.is_auto(key), config.is_set(key)) for key in SECTION_OF}
  return {key: value for key, value in values.items() if key not in ("run_name", "quickstart")}


@pytest.mark.parametrize("without_auto", [False, True])
@pytest.mark.parametrize(
  ("command", "changes"),
  [
    ("train", {"skip_step_on_spikes": True, "train_data_columns": "content"}),
    ("train", {"decoder_block": "mixtral", "base_mlp_dim": 64, "num_experts": 4}),
    ("train", {"model_name": "mixtral-8x7b"}),
    ("train", {"dataset_path": "folder", "dataset_name": "mine:1"}),
    ("train", {"quickstart": True}),
    ("train", {"mesh_axes": "[fsdp,tensor]"}),
    ("train_compile", {"ici_pipeline_parallelism": 2, "num_pipeline_repeats": 2}),
    ("plan", {"compile_topology": "v5p-64", "ici_tensor_parallelism": 2}),
    ("decode", {"decode_sampling_temperature": 0.5}),
    ("convert", {"convert_output": "out", "load_parameters_path": "run"}),
  ],
)
def test_an_edited_copy_is_its_edits(command, changes, without_auto, capsys):
  typed = load_config(["quickstart=false", *(f"{key}={value}" for key, value in changes.items())], command)
  copied = load_config([write_copy(without_auto=without_auto, **changes)], command)
  assert meaning(copied) == meaning(typed)
  assert without_auto or capsys.readouterr().err == ""


def test_a_copy_without_auto_is_known_without_its_tiles_and_says_what_changes(capsys):
  kept = {key: value for key, value in (BASE | USUAL).items() if key not in TILE_SIZES}
  Path("old.yml").write_text(yaml.safe_dump(kept))
  assert load_config(["old.yml"]).is_auto("steps") and not capsys.readouterr().err

  load_config(["old.yml", "skip_step_on_spikes=true", "decoder_block=mixtral", "num_experts=4", "base_mlp_dim=64"])
  (line,) = capsys.readouterr().err.splitlines()
  assert "read as auto" in line and "abort_on_nan_loss=true (old.yml" in line and "base_moe_mlp_dim=7168" in line


def test_an_exact_copy_of_an_earlier_releases_base_yml_is_todays():
  shutil.copy(ROOT / "tests/fixtures/base_without_auto.yml", "base.yml")
  assert load_config(["base.yml"]).run.quickstart
  assert meaning(load_config(["base.yml"])) == meaning(load_config([]))


def test_the_first_runs_prompt_follows_the_value():
  assert load_config([])["prompt"] == load_config([f"prompt={BASE['prompt']}"])["prompt"] == "def "
  assert load_config(["prompt=a"])["prompt"] == "a"


def test_a_copy_is_ones_own_file_so_it_is_no_first_run():
  assert not load_config([write_copy("base.yml", steps=3)]).run.quickstart


def test_a_copy_may_spell_defaults_otherwise_and_ask_for_what_auto_usually_means():
  config = load_config([write_copy(per_device_batch_size="12", add_bos=True, steps=150001)])
  assert [key for key in SECTION_OF if config.is_set(key)] == ["add_bos", "steps"]


def test_a_short_file_means_the_defaults_that_it_repeats():
  Path("mine.yml").write_text("remat_policy: full\nici_tensor_parallelism: 1\n")
  assert fixed_keys(load_config(["mine.yml"], "plan")) == ["ici_tensor_parallelism", "remat_policy"]
  assert fixed_keys(load_config([write_copy()], "plan")) == []


def test_a_default_in_a_copy_undoes_its_parent():
  Path("parent.yml").write_text("adam_b1: 0.5\n")
  assert load_config([write_copy(base_config="parent.yml")])["adam_b1"] == 0.9


@pytest.mark.parametrize(
  ("command", "keys", "key", "expected"),
  [
    ("train", "train_data_columns=body", "eval_data_columns", ("body",)),
    ("train", "train_data_columns=body eval_data_columns=text", "eval_data_columns", ("text",)),
    ("train", "skip_step_on_spikes=true", "abort_on_nan_loss", False),
    ("train", "skip_step_on_spikes=true abort_on_nan_loss=true", "abort_on_nan_loss", True),
    ("train", "learning_rate=1e-3", "steps", 200),
    ("train", "dataset_type=synthetic", "steps", 150001),
    ("train_compile", "", "debug_sharding", True),
    ("train_compile", "debug_sharding=false", "debug_sharding", False),
    ("decode", "", "log_config", False),
    ("decode", "", "decode_sampling_strategy", "greedy"),
    ("decode", "decode_sampling_temperature=1.0", "decode_sampling_strategy", "composite"),
    ("decode", "decode_sampling_top_k=3 decode_sampling_strategy=greedy", "decode_sampling_strategy", "greedy"),
  ],
)
def test_auto_follows_the_other_keys_wherever_it_is_written(command, keys, key, expected):
  assert load_config(words(keys), command)[key] == expected
  assert load_config(words(f"{key}=auto", keys), command)[key] == expected


def test_the_keys_that_take_auto_are_those_that_base_yml_gives_it():
  assert {key for key, value in BASE.items() if value == "auto"} == USUAL.keys()


def test_only_the_planner_and_inheritance_ask_who_set_a_key():
  package = ROOT / "MaxText"
  asking = [path for path in package.rglob("*.py") if re.search(r"config\.is_set\b", path.read_text())]
  names = {path.relative_to(package).as_posix() for path in asking if package / "config" not in path.parents}
  inheriting = {
    f"training/{name}.py" for name in ("compatibility", "cooldown", "reference", "lora/keys", "lora/peft_import")
  }
  assert names == {"analysis/search_space.py", *inheriting}


def test_a_copy_takes_a_checkpoints_model_and_samples_as_asked(train, decode):
  write_corpus()
  train(DENSE, "dataset_path=corpus.jsonl steps=1 run_name=a enable_tensorboard=false")
  keys = {"run_name": "a", "max_new_tokens": 5, "prompt": "the", "decode_sampling_temperature": 2}
  typed = decode(*(f"{key}={value}" for key, value in keys.items()))
  copied = decode(write_copy(**keys))
  assert copied.out == typed.out
  assert "Config param" not in copied.err and "warning" not in copied.err
