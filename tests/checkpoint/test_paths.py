"""Every path that a run accepts, it can resume from."""

import contextlib
import errno
import shlex
import shutil
from pathlib import Path

import pytest
from etils import epath
from gcsfs.retry import HttpError

from MaxText.checkpoint.metadata import Damaged
from MaxText.checkpoint.restore import stored_tree
from MaxText.system.errors import Interrupted
from tests.helpers import DENSE

RUN = f"{DENSE} dataset_type=synthetic learning_rate_schedule_steps=9 save_checkpoint_on_start=false"
ODD = "lr[1e-3] *? 100%25 #1 試験 {a,b}|c~"


def key(name, value):
  return shlex.quote(f"{name}={value}")


@pytest.mark.parametrize(("base", "name"), [("out", ODD), (ODD, "a")])
def test_a_name_is_no_pattern(base, name, train):
  keys = [RUN, key("base_output_directory", base), key("run_name", name), "max_num_checkpoints_to_keep=1"]
  train(*keys, "steps=2")

  assert "Resuming at step 2" in train(*keys, "steps=3").out
  assert [path.name for path in Path(base, name, "checkpoints").iterdir()] == ["2"]
  assert "Resuming at step 3" in train(RUN, key("load_full_state_path", f"{base}/{name}"), "steps=4").out


def test_weights_go_out_and_in_through_odd_folders(train, convert, evaluate):
  train(RUN, key("run_name", ODD), "steps=1")
  convert(key("run_name", ODD), key("convert_output", f"model {ODD}"))
  convert(key("model_name", f"hf:model {ODD}"), key("convert_output", f"weights {ODD}"))

  keys = "dataset_type=synthetic eval_steps=1 max_target_length=16 dtype=float32 cpu_devices=1"
  sources = (key("run_name", ODD), key("load_parameters_path", f"weights {ODD}"))
  first, second = (evaluate(source, keys).out.partition("loss=")[2][:5] for source in sources)
  assert first and first == second


def test_a_checkpoint_that_an_earlier_release_left_without_its_index_opens(train, decode):
  def lose_index():
    (items / "manifest.ocdbt").unlink()
    shutil.rmtree(items / "d")

  train(RUN, "run_name=lr[1] steps=2")
  items = Path("maxtext_output/lr[1]/checkpoints/1/items")
  lose_index()
  with contextlib.suppress(Damaged):
    stored_tree(epath.Path(items.absolute()))
  assert not (items / "manifest.ocdbt").exists()

  assert "lacks the index" in decode("run_name=lr[1] tokenizer_type=bytes prompt=a max_new_tokens=1").err
  lose_index()
  assert "Resuming at step 2" in train(RUN, "run_name=lr[1] steps=3").out


def test_patterns_still_work_for_other_users_of_etils(train):
  train(RUN, "run_name=a steps=1")

  assert [path.name for path in epath.Path("maxtext_output/*").glob("check*")] == ["checkpoints"]


@pytest.mark.parametrize(
  "keys",
  [
    "base_output_directory=gs://b run_name=lr[1]",
    "base_output_directory=gs://b/#1",
    "base_output_directory=/hf/runs",
    "run_name=a.__lock",
    "run_name=logs:",
    "'run_name=a\\b'",
  ],
)
def test_a_folder_that_could_not_be_resumed_from_is_refused(keys, train, bucket):
  train.refuses(RUN, keys, saying=["could not resume", "run_name"])


def test_spaces_and_percent_signs_in_a_bucket(train, bucket):
  (bucket.root / "b").mkdir()
  keys = [RUN, "base_output_directory=gs://b", key("run_name", "試験 100%25")]
  train(*keys, "steps=1")

  assert "Resuming at step 1" in train(*keys, "steps=2").out


@pytest.mark.parametrize(
  ("error", "status", "saying"),
  [
    (HttpError({"code": 429, "message": "Slow down"}), 1, "limiting its rate"),
    (ValueError("UNAVAILABLE: Service Unavailable [HTTP code 503]"), 1, "is down"),
    (PermissionError(errno.EACCES, "denied"), 1, "Permission denied"),
    (HttpError({"code": 401, "message": "Invalid Credentials"}), 1, "Invalid Credentials"),
    (OSError("Forbidden: b/o\nno storage.objects.get access"), 1, "Forbidden"),
    (ValueError("PERMISSION_DENIED: Error reading [http_response_code='403']"), 1, "PERMISSION_DENIED"),
    (Interrupted("Stopped by SIGTERM"), 75, "SIGTERM"),
  ],
)
def test_passing_trouble_is_not_taken_for_damage(error, status, saying, train, monkeypatch):
  def fail(*_, **__):
    raise error

  train(RUN, "run_name=a steps=1")
  monkeypatch.setattr("orbax.checkpoint.PyTreeCheckpointHandler.restore", fail)

  assert saying in train(RUN, "run_name=a steps=2", status=status).err
  assert [path.name for path in Path("maxtext_output/a/checkpoints").iterdir()] == ["0"]
