"""The reference page is current, and each key does what its status there says."""

import json
import re
from pathlib import Path

import pytest
import yaml

from MaxText.config import load_config, reference, unsupported
from MaxText.config.resolve import asked_axis_sizes
from MaxText.config.schema import SECTION_OF
from MaxText.config.sources import COMMAND_LINE, CONFIGS, Setting
from MaxText.system.errors import UsageError
from tests.config.key_reads import keys_read
from tests.helpers import ROOT, needs_recordings, recorded

# MaxText's defaults that this project changes on purpose.
CHANGED = {"dataset_type", "tokenizer_type", "tokenizer_path", "max_segments_per_seq", "base_output_directory"}
CHANGED |= {"run_name", "compile_topology_num_slices"}

# These modules check a key, translate it or warn of it, which does not make it work.
ONLY_CHECK = ("config/copies", "config/datasets", "config/families", "config/hf", "config/limits")
ONLY_CHECK += ("config/model_checks", "config/unused", "config/validation")
# Code loops over the keys of these sections. The tests of the kernels, of the stack and of axis sizes cover them.
READ_WHOLE = ("tiles", "remat", "parallelism")
READ_BY_A_CHOSEN_NAME = ("grouped_matmul", "expert_exchange", "eval_dataset_name", "train_split", "eval_split")
# Into a config.json, which tests/checkpoint/hf/test_torch_step.py and tests/model/test_families.py cover.
ONLY_TRANSLATED = {"query_pre_attn_scalar", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"}


def maxtext_defaults():
  return {key: value for era in recorded("keys.json").values() for key, value in era.items()}


def statuses():
  rows = re.findall(r"^\| (`.*?`) \| (works|no effect|refused) \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
  return {key: status for keys, status in rows for key in re.findall(r"`([\w.]+)`", keys)}


def test_the_page_is_current():
  assert (ROOT / "docs/config.md").read_text() == reference.markdown() + "\n"


def test_base_yml_holds_exactly_the_keys_that_work():
  written = yaml.safe_load((CONFIGS / "base.yml").read_text())
  nested = {f"{group}.{key}" for group in ("lora", "dpo") for key in written.pop(group)}
  assert written.keys() | nested == SECTION_OF.keys()


def test_every_key_that_works_is_read():
  package = ROOT / "MaxText"
  paths = [path for path in package.rglob("*.py") if not path.relative_to(package).as_posix().startswith(ONLY_CHECK)]
  sources = [path.read_text() for path in paths]
  read = ONLY_TRANSLATED.union(*map(keys_read, sources))
  read |= {key for key in READ_BY_A_CHOSEN_NAME if any(f'"{key}"' in text and "config[" in text for text in sources)}
  assert [key for key in SECTION_OF if key not in read and SECTION_OF[key] not in READ_WHOLE] == []


def test_a_mention_of_a_key_is_no_read():
  mentions = 'KEYS = ("packing",); config.cite("add_eos"); x.dtype; keys = config.run; keys.prompt; self.steps = 1'
  assert keys_read(mentions) == set()
  reads = 'config.data.packing; config["add_eos"]; keys = config.run; keys.steps\ndef f(own: DecodeKeys): own.prompt'
  assert keys_read(reads) == {"packing", "add_eos", "steps", "prompt"}


@pytest.mark.parametrize("network", ["ici", "dcn"])
def test_every_axis_size_is_read(network):
  keys = [key for key in SECTION_OF if re.fullmatch(f"{network}_.*_parallelism", key)]
  sizes = {key: size for size, key in enumerate(keys, 2)}
  config = load_config([f"{key}={size}" for key, size in sizes.items()], "train_compile")
  expected = {key[4:-12].replace("pipeline", "stage"): size for key, size in sizes.items()}
  assert len(expected) == 12 and asked_axis_sizes(config, network, 8) == expected


def test_every_other_key_warns_or_is_refused_as_the_page_says(capsys):
  for key, status in statuses().items():
    if status == "refused":
      with pytest.raises(UsageError, match=f"{key}=77"):
        unsupported.screen([Setting(key, "77", COMMAND_LINE)], reads_text=True)
    elif status == "no effect":
      unsupported.screen([Setting(key, "77", COMMAND_LINE)], reads_text=True)
      assert f"{key}=77" in capsys.readouterr().err


def test_tuning_keys_share_one_warning(capsys):
  load_config(["sa_q_layout=SEQ_MINOR", "gcs_metrics=true"])
  (warning,) = capsys.readouterr().err.splitlines()
  assert all(key in warning for key in ("sa_q_layout", "gcs_metrics"))


@needs_recordings
def test_every_maxtext_key_has_a_status():
  assert maxtext_defaults().keys() <= statuses().keys()


@needs_recordings
@pytest.mark.parametrize("source", ["arguments", "yaml"])
def test_maxtexts_defaults_are_ours_and_pass_silently(source, capsys):
  defaults = {key: value for key, value in maxtext_defaults().items() if key not in CHANGED} | recorded("rules.json")
  Path("all.yml").write_text(yaml.safe_dump(defaults))
  arguments = [f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in defaults.items()]
  theirs = load_config(["all.yml"] if source == "yaml" else ["override_logical_axis_rules=true", *arguments]).to_dict()
  ours = load_config(["quickstart=false"]).to_dict()
  assert capsys.readouterr().err == ""
  if source == "yaml":
    assert ours["logical_axis_rules"] == [*theirs["logical_axis_rules"], ["router_exp", []]]
  differing = {key for key in ours if ours[key] != theirs[key]}
  assert differing - {"steps", "log_config"} == {"run_name", "quickstart", "logical_axis_rules"}
  assert theirs["steps"] == ("auto" if source == "yaml" else 150001)
  assert theirs["log_config"] == (source != "yaml")


def test_help(train):
  assert all(word in train("--help").out for word in ("Usage", "ici_tensor_parallelism", "llama3.1-8b"))
  assert "checkpoint_period=10000" in train("--help checkpoint").out
