"""end_to_end/replay_commands.py, and the shares of MaxText's recorded command lines that pass."""

import json
from pathlib import Path

import pytest

from end_to_end import replay_commands
from end_to_end.replay import running, shrinking
from end_to_end.replay.lines import AUGUST, DECEMBER, RECIPES, dry_run, read_lines
from MaxText.config.loader import to_arguments
from tests.helpers import RECORDED, needs_recordings

BASE = "src/MaxText/configs/base.yml"


def lines_of(*commands):
  records = [
    {"source": source, "entry": entry, "config": BASE, "args": args.split()} for source, entry, args in commands
  ]
  Path("lines.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
  return read_lines(Path("lines.jsonl"))


def test_the_replay_counts_shares_causes_and_keys_without_effect(capsys, monkeypatch):
  lines = lines_of(
    ("maxtext@36029ceb9", "train", "dataset_type=synthetic gcs_metrics=true num_epoch=2"),
    ("maxtext@36029ceb9", "train", "stepz=1 steps=few"),
    ("maxtext@e591f30cb", "decode", "stepz=2"),
    ("tpu-recipes@c8cfe2f", "train_compile", "compile_topology=v5p-8"),
  )
  answers = [dry_run(line) for line in lines]
  assert replay_commands.shares(answers) == {DECEMBER: 0.5, AUGUST: 0, RECIPES: 1}
  assert [key for key, _ in answers[0].keys_without_effect] == ["gcs_metrics", "num_epoch"]
  assert [len(answer.causes) for answer in answers] == [0, 2, 1, 0]

  monkeypatch.setattr("sys.argv", ["", "lines.jsonl"])
  assert replay_commands.main() == 1
  assert "    2    1    1     1  stepz is not a known key (2 3)" in capsys.readouterr().out


@pytest.mark.parametrize(
  ("text", "saying"),
  [
    ("", "has no command lines"),
    ('\n{"entry": "train"}', "Line 2 must be a JSON object with source"),
    ('{"source": "", "entry": "fit", "config": null, "args": []}', "'fit', which must be one of train"),
  ],
)
def test_a_file_that_holds_no_lines_is_refused(text, saying, capsys, monkeypatch):
  Path("lines.jsonl").write_text(text)
  monkeypatch.setattr("sys.argv", ["", "lines.jsonl"])
  with pytest.raises(SystemExit, match="2"):
    replay_commands.main()
  assert saying in capsys.readouterr().err


def test_a_shrunk_line_runs_on_the_data_that_is_made_for_it(train, tmp_path):
  arguments = "model_name=llama2-7b dataset_path=/absent/bucket ici_fsdp_parallelism=256 enable_checkpointing=false"
  [line] = lines_of(("maxtext@36029ceb9", "train", arguments))
  overrides = shrinking.shrunk(running.config_of(line), tmp_path)
  assert "completed step: 2" in train(*line.arguments, *to_arguments(overrides)).out


@needs_recordings
def test_most_recorded_lines_pass():
  answers = [dry_run(line) for line in read_lines(RECORDED / "commands.jsonl") if line.group != RECIPES]
  assert {answer.status for answer in answers} == {0, 2}
  shares = replay_commands.shares(answers)
  assert shares[DECEMBER] >= 0.85
  assert shares[AUGUST] >= 0.75
