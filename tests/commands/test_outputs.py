"""No command replaces a file that holds something else."""

import json
import os
from pathlib import Path

import pytest

from MaxText.commands.output_guard import check_outputs
from MaxText.config import load_config
from MaxText.system.errors import UsageError
from tests.helpers import DENSE, QUIET, python, read_metrics, words, write_corpus

SYNTHETIC = f"{DENSE} dataset_type=synthetic steps=1"
WRITERS = {
  "metrics": ("train", f"{SYNTHETIC} {QUIET} metrics_file={{}}", "out.json"),
  "evaluation": ("evaluate", f"{DENSE} dataset_type=synthetic eval_steps=1 metrics_file={{}}", "out.json"),
  "completions": ("decode", f"{DENSE} max_new_tokens=1 prompt=a completions_file={{}}", "out.json"),
  "report": ("train_compile", f"{DENSE} skip_compile=true sharding_report={{}}", "out.json"),
  "page": ("train_compile", f"{DENSE} skip_compile=true sharding_report={{}}", "out.html"),
  "plans": ("plan", f"{DENSE} plan_file={{}}", "out.json"),
  "step": ("train_compile", f"{DENSE} compiled_trainstep_file={{}}", "out.json"),
  "lowered": ("train_compile", f"{DENSE} dump_hlo=true dump_hlo_local_dir=.", "jit_train_step.stablehlo.txt"),
  "compiled": ("train_compile", f"{DENSE} dump_hlo=true dump_hlo_gcs_dir=.", "jit_train_step.compiled.txt"),
}
FOREIGN = [
  b"steps: 5\n",
  b"\n\nnotes below two empty lines\n",
  b'{"prompt": "a", "completion": "b"}\n',
  b'{"step": 1, "run_name": "theirs", "text": "a record"}\n',
  b'{"version": "1.0", "model": {"vocab": {}}}',
  b'[{"instruction": "a", "output": "b"}]',
  b"<!doctype html><title>Mine</title>",
  b"\0\0\0\0 a binary file\n that starts with zeros",
  b"\x80\0\0\0\0\0\0\0\xff",
]


@pytest.mark.parametrize("writer", WRITERS)
def test_an_output_replaces_its_own_kind_and_no_other(writer, request):
  name, keys, path = WRITERS[writer]
  command = request.getfixturevalue(name)
  for content in FOREIGN:
    Path(path).write_bytes(content)
    result = command.refuses(keys.format(path), saying=["holds something other than"])
    assert Path(path).read_bytes() == content and not result.out

  Path(path).write_bytes(b"")
  command(keys.format(path))
  assert Path(path).read_bytes()
  command(keys.format(path))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_an_input_is_kept_even_if_it_looks_like_the_output(link, decode):
  Path("earlier.jsonl").write_text(json.dumps({"prompt": "a", "completion": "b", "tokens": [98]}) + "\n")
  Path("empty.yml").touch()
  link("earlier.jsonl", "first")
  link("empty.yml", "second")

  decode.refuses(DENSE, "prompts_file=earlier.jsonl completions_file=first", saying=["an input", "prompts_file"])
  decode.refuses("empty.yml", DENSE, "completions_file=second", saying=["an input", "empty.yml"])


def test_metrics_may_lie_among_the_data_but_replace_none(train):
  Path("data").mkdir()
  write_corpus("data/corpus.jsonl")
  keys = f"{DENSE} dataset_path=data run_name=a"
  train(keys, "steps=1 metrics_file=data/metrics.json")

  assert "Resuming at step 1" in train(keys, "steps=2 metrics_file=data/metrics.json").out
  train.refuses(keys, "metrics_file=data/corpus.jsonl", saying=["other than metrics"])


def test_metrics_that_a_power_loss_has_zeroed_block_no_resume(train):
  keys = f"{SYNTHETIC} run_name=a metrics_file=m"
  train(keys, "steps=2")
  whole = Path("m").read_bytes()
  for count in (1, 100, whole.index(b"\n"), whole.index(b"\n") + 30, len(whole)):
    Path("m").write_bytes(bytes(count) + whole[count:])
    check_outputs(load_config(words(keys)))

  train(keys, "steps=3")
  assert [line["step"] for line in read_metrics("m")] == [2]


def test_a_file_named_lock_is_kept(train):
  lock = Path("maxtext_output/a/lock")
  lock.parent.mkdir(parents=True)
  lock.write_text("my notes")

  train.refuses(SYNTHETIC, "run_name=a", saying=["other than a run's lock"])
  assert lock.read_text() == "my notes"


@pytest.mark.parametrize("failures", [1, 99])
def test_a_bucket_in_an_outage_refuses_no_run_and_loses_no_file(failures, train, bucket, monkeypatch):
  errors = [TimeoutError() for _ in range(failures)]

  def fail(_):
    if errors:
      raise errors.pop()

  (bucket.root / "b").mkdir()
  (bucket.root / "b/notes").write_text("mine")
  monkeypatch.setattr(bucket, "before_request", staticmethod(fail))

  assert "goes on without it" in train(SYNTHETIC, QUIET, "metrics_file=gs://b/notes").err
  assert (bucket.root / "b/notes").read_text() == "mine"


def test_an_export_does_not_pose_as_a_step_of_a_run():
  Path("run/checkpoints/5/items").mkdir(parents=True)
  for folder in ("run/checkpoints/5/hf", "run/checkpoints/hf", "exports/checkpoints/7"):
    check_outputs(load_config(["load_parameters_path=run", f"convert_output={folder}"], "convert"))

  for folder in ("run/checkpoints/7", "run/checkpoints/7/hf"):
    with pytest.raises(UsageError, match="checkpoint of step 7"):
      check_outputs(load_config(["load_parameters_path=run", f"convert_output={folder}"], "convert"))


def test_only_an_import_needs_a_folder_that_orbax_can_use():
  check_outputs(load_config(["load_parameters_path=run", "convert_output=logs:"], "convert"))

  with pytest.raises(UsageError, match="Orbax"):
    check_outputs(load_config(["hf_model_path=model", "convert_output=logs:"], "convert"))


@pytest.mark.parametrize(
  ("keys", "saying"),
  [
    ("metrics_file=r.json sharding_report=here/r.json", "the same file"),
    ("metrics_file=maxtext_output/a/sharding_report.json", "the same file"),
    ("metrics_file=maxtext_output/a", "needs a folder there"),
    ("metrics_file=maxtext_output/a/lock", "the run's own lock"),
    ("metrics_file=maxtext_output/a/checkpoints/7", "the run's own checkpoints"),
    ("metrics_file=folder", "it is a folder"),
    ("metrics_file=file/metrics", "Not a directory"),
    ("base_output_directory=. run_name=folder", "other than a sharding report"),
  ],
)
def test_outputs_that_clash_are_refused_before_any_work(keys, saying, train):
  os.symlink(".", "here")
  Path("folder").mkdir()
  Path("folder/sharding_report.html").write_text("mine")
  Path("file").touch()

  train.refuses(SYNTHETIC, "run_name=a", keys, saying=[saying])
  assert sorted(os.listdir()) == ["file", "folder", "here"]


def test_a_file_in_a_bucket_is_guarded_too(train, bucket, monkeypatch):
  (bucket.root / "b").mkdir()
  write_corpus(bucket.root / "b/corpus.jsonl")
  train(SYNTHETIC, QUIET, "metrics_file=gs://b/m.jsonl")
  monkeypatch.delattr(bucket, "_open")  # for fsspec's own kind of file, which gcsfs gives
  monkeypatch.setattr(bucket, "put_file", lambda *_: None)

  train(SYNTHETIC, QUIET, "metrics_file=gs://b/m.jsonl")
  train.refuses(SYNTHETIC, "metrics_file=gs://b/corpus.jsonl", saying=["other than metrics"])


def test_convert_needs_a_new_folder(convert):
  Path("model").mkdir()
  Path("model/notes").touch()

  convert.refuses("load_parameters_path=absent convert_output=model", saying=["is not empty"])
  convert.refuses("load_parameters_path=absent convert_output=model/notes/new", saying=["Not a directory"])


def test_a_link_leads_to_the_new_file(train_compile):
  os.symlink("elsewhere.json", "r.json")
  train_compile(DENSE, "skip_compile=true sharding_report=r.json")

  assert Path("r.json").is_symlink() and json.loads(Path("elsewhere.json").read_text())["params"]


def test_a_descriptor_that_leads_to_a_file_is_written_on(train, decode):
  with Path("log").open("w", buffering=1) as log:
    print('{"before": 1}', file=log)
    train(SYNTHETIC, QUIET, f"metrics_file=/dev/fd/{log.fileno()}")
    decode(DENSE, f"max_new_tokens=1 prompt=a completions_file=/dev/fd/{log.fileno()}")
    print('{"after": 1}', file=log)

  assert [next(iter(line)) for line in read_metrics("log")] == ["before", "step", "prompt", "after"]


def test_standard_output_and_the_null_device_take_outputs(train):
  train(SYNTHETIC, QUIET, "metrics_file=/dev/null")

  assert '"step_seconds"' in python("-m", "MaxText.plan", *words(DENSE, "plan_file=/dev/stdout")).out
