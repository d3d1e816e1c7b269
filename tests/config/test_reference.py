"""The reference page is current, and each key does what its status there says."""

import json
import re
from pathlib import Path

import pytest
import yaml

from MaxText.config import load_config, reference, unsupported
from MaxText.config.schema import SECTION_OF
from MaxText.config.sources import COMMAND_LINE, CONFIGS, Setting
from MaxText.system.errors import UsageError
from tests.helpers import ROOT, needs_recordings, recorded

# MaxText's defaults that this project changes on purpose.
CHANGED = {"dataset_type", "tokenizer_type", "tokenizer_path", "max_segments_per_seq", "base_output_directory"}
CHANGED |= {"run_name", "compile_topology_num_slices"}


def maxtext_defaults():
  return {key: value for era in recorded("keys.json").values() for key, value in era.items()}


def statuses():
  rows = re.findall(r"^\| (`.*?`) \| (works|no effect|refused) \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE)
  return {key: status for keys, status in rows for key in re.findall(r"`(\w+)`", keys)}


def test_the_page_is_current():
  assert (ROOT / "docs/config.md").read_text() == reference.markdown() + "\n"


def test_base_yml_holds_exactly_the_keys_that_work():
  assert yaml.safe_load((CONFIGS / "base.yml").read_text()).keys() == SECTION_OF.keys()


def test_every_key_that_works_is_read():
  source = "".join(path.read_text() for path in (ROOT / "MaxText").rglob("*.py") if path.name != "validation.py")
  unread = [
    key
    for key in SECTION_OF
    if not re.search(rf"[.\"']{key}\b", source) and not re.search("_parallelism|_tile_|^sa_", key)
  ]
  assert not unread


def test_every_other_key_warns_or_is_refused_as_the_page_says(capsys):
  for key, status in statuses().items():
    if status == "refused":
      with pytest.raises(UsageError, match=f"{key}=77"):
        unsupported.screen([Setting(key, "77", COMMAND_LINE)], reads_text=True)
    elif status == "no effect":
      unsupported.screen([Setting(key, "77", COMMAND_LINE)], reads_text=True)
      assert f"{key}=77" in capsys.readouterr().err


def test_tuning_keys_share_one_warning(capsys):
  load_config(["sa_q_layout=SEQ_MINOR", "gcs_metrics=true", "enable_dropout=false"])
  (warning,) = capsys.readouterr().err.splitlines()
  assert all(key in warning for key in ("sa_q_layout", "gcs_metrics", "enable_dropout"))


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
  assert differing - {"steps"} == {"run_name", "quickstart", "logical_axis_rules"}
  assert theirs["steps"] == ("auto" if source == "yaml" else 150001)


def test_help(train):
  assert all(word in train("--help").out for word in ("Usage", "ici_tensor_parallelism", "llama3.1-8b"))
  assert "checkpoint_period=10000" in train("--help checkpoint").out
