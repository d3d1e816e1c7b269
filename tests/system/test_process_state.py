"""The log, and what a run leaves behind in the process that called it."""

import csv
import logging
import os
import subprocess
import sys

import pytest

from MaxText.system import log, process_state, secrets, storage
from MaxText.system.errors import RunError
from MaxText.system.hardware import gpu_compiler


def test_the_log_is_printed_once_and_masked_whatever_the_root_logger_does():
  program = """
import logging
from MaxText.system import log, process_state
logger = logging.getLogger("MaxText")
assert not logger.handlers and not logging.root.handlers
logging.basicConfig(level=logging.DEBUG)
with process_state.restored():
  log.log("100% of my-long-secret")
  log.warn("careful")
assert (logger.handlers, logger.level, logger.propagate) == ([], logging.NOTSET, True)
"""
  environment = os.environ | {"HF_TOKEN": "my-long-secret", "PYTHONPATH": os.pathsep.join(sys.path)}
  result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
  assert (result.stdout, result.stderr) == ("100% of ***\n", "warning: careful\n")


def test_a_users_level_holds(capsys):
  logger = logging.getLogger("MaxText")
  logger.setLevel(logging.WARNING)
  try:
    log.log("hidden")
    log.warn("shown")
  finally:
    logger.setLevel(logging.INFO)
  assert capsys.readouterr() == ("", "warning: shown\n")


def test_a_silence_neither_mutes_the_process_nor_undoes_that(capsys):
  with process_state.restored():
    with log.silence():
      log.warn("silenced")
      assert not log.is_muted()
      log.mute()
    log.log("muted")
  log.log("heard")
  assert capsys.readouterr() == ("heard\n", "")


def test_the_process_is_restored_after_an_error(monkeypatch):
  monkeypatch.setenv("CHANGED", "before")
  monkeypatch.setenv("REMOVED", "before")
  monkeypatch.setattr(gpu_compiler, "_PLUGINS", ("absent_plugin",))

  def state():
    return dict(os.environ), set(sys.modules), csv.field_size_limit(), secrets.without_tokens("a-long-secret")

  before = state()
  with pytest.raises(KeyError), process_state.restored():
    os.environ.update(CHANGED="after", ADDED="after")
    del os.environ["REMOVED"]
    gpu_compiler.hide()
    csv.field_size_limit(7)
    secrets.keep_secret("a-long-secret")
    assert all(now != then for now, then in zip(state(), before))
    raise KeyError
  assert state() == before


def test_an_output_that_cannot_be_written_is_named():
  storage.write_output("a/b", b"content", "the plans")
  assert storage.read_bytes("a/b") == b"content"
  with pytest.raises(RunError, match=r"Cannot write the plans: Is a directory\. Name a file\."):
    storage.write_output("a", b"", "the plans", "Name a file.", RunError)
