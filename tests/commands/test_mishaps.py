"""Logs and metrics that cannot be written, errors of the surroundings, and secrets."""

import contextlib
import errno
import fcntl
import os
import resource
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import pytest

from MaxText.system.errors import Interrupted
from MaxText.system.secrets import without_tokens
from MaxText.training.hooks.journal import Journal
from MaxText.training.hooks.signals import Signals
from tests.helpers import DENSE, python, words

RUN = f"{DENSE} dataset_type=synthetic run_name=a save_checkpoint_on_start=false checkpoint_period=999999"
TOKEN = "hf_" + "aBcDEfgHIjkLMNopqRStuvWXyzABCdefGH"


def saved_steps():
  return sorted(int(path.name) for path in Path("maxtext_output/a/checkpoints").iterdir())


def shell(line, **options):
  """Runs a line in which `run` stands for `python -m`."""
  script = f'run() {{ {shlex.quote(sys.executable)} -m "$@"; }}; {line}'
  return subprocess.run(["sh", "-c", script], capture_output=True, text=True, timeout=600, check=False, **options)


def count_steps():
  return Path("metrics.jsonl").read_text().count("\n") if Path("metrics.jsonl").exists() else 0


@contextlib.contextmanager
def training(output):
  """A run that has done some steps."""
  command = [sys.executable, "-m", "MaxText.train", *words(RUN, "steps=999999 metrics_file=metrics.jsonl")]
  with subprocess.Popen(["env", "--default-signal=HUP", *command], stdout=output, stderr=output) as process:
    try:
      while count_steps() < 3:
        assert process.poll() is None
        time.sleep(0.02)
      yield process
    finally:
      process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_stop_saves_when_the_reader_of_the_log_has_gone(number):
  with training(subprocess.PIPE) as process:
    process.stdout.close()
    process.stderr.close()
    process.send_signal(number)
    assert process.wait(300) == 75

  assert saved_steps() == [count_steps() - 1]


def test_a_stop_saves_when_the_log_is_on_a_full_disk():
  with open("/dev/full", "w") as full, training(full) as process:
    process.terminate()
    assert process.wait(300) == 75

  assert saved_steps() == [count_steps() - 1]


def test_a_stop_saves_when_nobody_reads_the_log():
  reader, writer = os.pipe()
  fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
  with open(reader), open(writer, "w") as pipe, training(pipe) as process:
    process.terminate()
    assert process.wait(300) == 75

  assert saved_steps() == [count_steps() - 1]


def test_a_stop_saves_when_nobody_reads_the_metrics():
  command = [sys.executable, "-m", "MaxText.train", *words(RUN, "steps=999999 metrics_file=/dev/stdout")]
  with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, pipesize=4096) as process:
    try:
      next(line for line in process.stdout if line.startswith(b"completed step: 3,"))
      process.terminate()
      assert process.wait(300) == 75
    finally:
      process.kill()

  assert len(saved_steps()) == 1


@pytest.mark.parametrize("most_waiting", [2**26, 5000])
def test_a_reader_that_pauses_holds_up_no_flush_and_gets_every_line(most_waiting, monkeypatch):
  lines = [b"%099d\n" % number for number in range(2000)]
  reader, writer = os.pipe()
  journal = Journal(f"/dev/fd/{writer}", "m")
  for line in lines[:1000]:
    journal.add(line)
    journal.flush()
  assert os.get_blocking(writer)
  os.close(writer)

  monkeypatch.setattr("MaxText.training.hooks.journal._MOST_WAITING_BYTES", most_waiting)
  with open(reader, "rb") as pipe:
    got = []
    reading = threading.Thread(target=lambda: got.extend(pipe))
    reading.start()
    for line in lines[1000:]:
      journal.add(line)
    journal.close()
    reading.join()
  assert got == lines


def test_an_early_signal_whose_error_is_swallowed_still_stops_the_run():
  signals = Signals()
  with contextlib.suppress(Interrupted):
    signals._handle(signal.SIGTERM, None)
  assert signals.asks_to_stop(mesh=None) == "SIGTERM"


def test_a_run_without_streams_finishes():
  assert shell(f"run MaxText.train {RUN} steps=2 <&- >&- 2>&-").returncode == 0
  assert saved_steps() == [1]


def test_metrics_events_and_a_profile_that_cannot_be_written_cost_no_checkpoint():
  Path("maxtext_output/a").mkdir(parents=True)
  Path("maxtext_output/a/tensorboard").touch()
  profile = "profiler=xplane skip_first_n_steps_for_profiler=1 profiler_steps=1"
  # In a process of its own, since JAX starts no other profile after one has failed.
  result = python("-m", "MaxText.train", *words(RUN, "steps=3 metrics_file=/dev/full", profile))

  assert "No space left on device" in result.err and "lacks the last steps" in result.err
  assert "cannot write TensorBoard's file" in result.err and "cannot write the profile" in result.err
  assert saved_steps() == [2]


def test_a_bucket_that_takes_no_metrics_costs_no_checkpoint(train, bucket, monkeypatch):
  def time_out(*_):
    raise TimeoutError

  monkeypatch.setattr(bucket, "put_file", time_out)

  assert "too slow" in train(RUN, "steps=2 metrics_file=gs://b/m.jsonl").err
  assert saved_steps() == [1]


def test_metrics_catch_up_once_there_is_room(capsys):
  journal = Journal("m", "m")
  limits = resource.getrlimit(resource.RLIMIT_FSIZE)
  resource.setrlimit(resource.RLIMIT_FSIZE, (3, limits[1]))
  try:
    journal.add(b"first\n")
    journal.flush()
  finally:
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
  journal.add(b"second\n")
  journal.close()

  assert Path("m").read_text() == "first\nsecond\n"
  assert capsys.readouterr().err.count("warning") == 1


@pytest.mark.parametrize("command", ["MaxText.prepare_data dataset_path=a.txt", "MaxText.train --help"])
def test_other_commands_need_their_output(command):
  Path("a.txt").write_text("some text")
  for redirection, cause in ((">/dev/full", "No space left on device"), (">&-", "Bad file descriptor")):
    done = shell(f"run {command} {redirection}")
    assert done.returncode == 1
    assert done.stderr == f"error: Cannot write to standard output: {cause}. Make room, or send it elsewhere.\n"

  reader, writer = os.pipe()
  os.close(reader)
  with open(writer, "w") as pipe:
    done = subprocess.run([sys.executable, "-m", *command.split()], stdout=pipe, stderr=subprocess.PIPE, check=False)
  assert (done.returncode, done.stderr) == (141, b"")


def test_a_lost_comparison_is_not_taken_for_a_difference():
  Path("r.json").write_text('{"version": 1, "mesh": {}, "params": []}')

  assert shell("run MaxText.sharding_diff r.json r.json >/dev/full").returncode == 2


def test_text_that_the_locale_lacks_is_escaped():
  Path("試験.txt").write_text("some text")

  assert "\\u8a66" in python("-m", "MaxText.prepare_data", "dataset_path=試験.txt", PYTHONIOENCODING="ascii").out


def test_a_deleted_working_folder():
  done = shell("mkdir gone; cd gone; rmdir ../gone; run MaxText.train")

  assert done.returncode == 2 and "The working folder no longer exists" in done.stderr


@pytest.mark.parametrize(
  ("error", "saying"),
  [
    (PermissionError(errno.EACCES, "denied", "weights"), "Cannot use weights: Permission denied. Change"),
    (OSError(errno.ENOSPC, "full"), "No space left on device. Make room"),
    (ValueError("RESOURCE_EXHAUSTED: Error writing [os_error_code='28']"), "No space left on device. Make room"),
    (MemoryError(), "Ran out of memory"),
    (jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 8 bytes."), "Ran out of memory"),
    (ConnectionRefusedError(errno.ECONNREFUSED, "refused"), "the server is down"),
    (TimeoutError(errno.ETIMEDOUT, "timed out", "/mnt/nfs/x"), "Cannot use /mnt/nfs/x"),
    (OSError("Forbidden: b/o"), "your credentials"),
  ],
)
def test_a_mishap_anywhere_ends_in_a_message(error, saying, evaluate, monkeypatch):
  def fail(_):
    raise error

  monkeypatch.setattr("MaxText.commands.opening.find_weights", fail)
  result = evaluate(DENSE, "dataset_type=synthetic eval_steps=1", status=1)

  assert saying in result.err and "Traceback" not in result.err


def test_a_bug_keeps_its_traceback_but_no_token(evaluate, monkeypatch):
  monkeypatch.setattr("MaxText.commands.opening.find_weights", lambda _: {}["open sesame"])
  result = evaluate(DENSE, "dataset_type=synthetic eval_steps=1 'hf_access_token=open sesame'", status=1)

  assert "Traceback" in result.err and "KeyError: '***'" in result.err


@pytest.mark.parametrize(
  "name",
  [
    "hf_finetuneRun2024",
    "hf_SmolLM2135MInstructSFTChatEpoch1",
    "hf_smollm2instructchatfinetunerun01",
    "hf_" + "0a" * 20,
  ],
)
def test_a_name_is_no_token(name):
  assert without_tokens(f"in out/{name}.") == f"in out/{name}."


def test_a_runs_name_is_masked_only_if_it_is_a_known_secret(train_compile):
  keys = f"{DENSE} skip_compile=true log_config=true run_name={TOKEN}"

  assert f"run_name: {TOKEN}" in train_compile(keys).err
  assert TOKEN not in train_compile(keys, f"hf_access_token={TOKEN}").err


@pytest.mark.parametrize("text", [TOKEN, f"run_{TOKEN}", f"https://me:{TOKEN}@host", f"Bearer {TOKEN}\\n"])
def test_a_token_is_masked_wherever_it_stands(text):
  assert without_tokens(text) == text.replace(TOKEN, "***")


def test_the_tokens_in_use_reach_no_log_or_report(train_compile, monkeypatch):
  monkeypatch.setenv("HF_TOKEN", "from.the+environment\n")
  Path("run.yml").write_text("hf_access_token: in-a-file\n")
  stray = f"prompt={TOKEN} run_name=from.the+environment explain_sharding=in-a-file"
  result = train_compile("run.yml", DENSE, stray, "log_config=true sharding_report=r.json", status=2)

  seen = result.out + result.err + Path("r.json").read_text()
  assert "explain_sharding=***" in Path("r.json").read_text()
  assert not any(secret in seen for secret in (TOKEN, "from.the+environment", "in-a-file"))
