"""Hopeless sizes, and configs that expand without bound, are refused at once."""

from pathlib import Path

import pytest

from MaxText.config import load_config
from MaxText.config.limits import LIMITS
from MaxText.system.errors import UsageError
from tests.helpers import DENSE, python, words

# Nine levels of nine aliases each.
BOMB = "[&a0 [x], " + ", ".join(f"&a{n + 1} [{', '.join([f'*a{n}'] * 9)}]" for n in range(9)) + "]"
LONG_BOMB = f"[&a {'x' * 100_000}, {', '.join(['*a'] * 1000)}]"
DEEP = "[" * 50_000 + "]" * 50_000


def refusal(*arguments, command="train_compile"):
  with pytest.raises(UsageError) as caught:
    load_config(arguments, command)
  return str(caught.value)


@pytest.mark.parametrize("key", LIMITS)
def test_each_limit_is_refused_with_its_key(key):
  assert f"{key}={2 * LIMITS[key]} (command line) is above the limit" in refusal(f"{key}={2 * LIMITS[key]}")


@pytest.mark.parametrize(
  ("keys", "phrase"),
  [
    ("compile_topology=cpu-100000", "limit of 4,096"),
    ("compile_topology=cpu-8 compile_topology_num_slices=1e5", "lower compile_topology_num_slices"),
    ("compile_topology=h100-80000000", "limit of 262,144"),
    ("compile_topology=v5p-128 compile_topology_num_slices=1e9", "limit of 262,144"),
    ("max_target_length=10000000", "limit of 4,194,304"),
    ("base_num_decoder_layers=1e6", "limit of 4,096"),
    ("base_num_decoder_layers=2000 scan_layers=false", "scan_layers=true"),
    ("base_num_decoder_layers=2000 global_parameter_scale=4096", "32,000 layers"),
    ("num_epoch=1e18", "num_epoch=1e18 (command line) is above the limit"),
  ],
)
def test_hopeless_sizes(keys, phrase):
  assert phrase in refusal(*words(keys))


@pytest.mark.parametrize("key", ["cpu_devices=100000", "ici_fsdp_parallelism=100000"])
def test_too_many_simulated_devices(key):
  errors = python("-m", "MaxText.train", *words(DENSE, "dataset_type=synthetic cpu_devices=0", key), status=2).err
  assert key in errors and "limit of 4,096" in errors


def test_a_row_too_long_for_a_cpu(train):
  train.refuses(DENSE, "dataset_type=synthetic max_target_length=1e6", saying=["262,144 for training on a CPU"])


def test_the_largest_real_runs_pass():
  load_config(words("model_name=kimi-k2-1t compile_topology=h100-200000 max_target_length=2097152"), "plan")
  load_config(words("base_num_decoder_layers=1000 scan_layers=false num_epoch=1e9 checkpoint_period=1e12"))


@pytest.mark.parametrize("value", [BOMB, LONG_BOMB, DEEP, "&a [*a]"], ids=["wide", "long", "deep", "endless"])
def test_yaml_that_expands_without_bound(value):
  assert "mesh_axes=" in refusal(f"mesh_axes={value}")
  assert "quantization=" in refusal(f"quantization={value}")
  for line in (f"mesh_axes: {value}", f"? {value}\n: 1", f"mesh_axes: '{value}'"):
    Path("a.yml").write_text(f"steps: 1\n{line}\n")
    assert "a.yml:2" in refusal("a.yml")


def test_ordinary_aliases_work():
  Path("a.yml").write_text("logical_axis_rules:\n- [embed, &axes [fsdp, tensor]]\n- [mlp, *axes]\n")
  assert load_config(["a.yml"])["logical_axis_rules"][1] == ("mlp", ("fsdp", "tensor"))


def test_a_chain_of_files_has_an_end():
  for index in range(2000):
    Path(f"{index}.yml").write_text(f"base_config: {index - 1}.yml\n" if index else "steps: 7\n")
  assert load_config(["99.yml"]).steps == 7
  assert "more than 100 files" in refusal("1999.yml")


def test_a_data_file_is_not_read_as_a_config():
  Path("corpus.jsonl").write_text('{"text": "a"}\n' * 400_000)
  assert "no config" in refusal("corpus.jsonl")
