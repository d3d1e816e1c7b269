"""The plugin of tiers.py, on a small suite of its own; and the lists of this one."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiers
from tests.helpers import ROOT

LISTS = """
allowed-skips = ["no such chip"]
[quick-only]
"test_listed.py" = ["sizes small"]
[quick-except]
"test_light.py" = ["heavy"]
[newest-jax]
"test_listed.py" = ["large"]
"""
LISTED = """
import pytest
@pytest.mark.parametrize("size", ["small", "large"])
def test_sizes(size): pass
def test_small_things(): pass
"""
SKIPPING = """
import pytest
@pytest.mark.skip(reason="no such chip here")
def test_allowed(): pass
@pytest.mark.skip(reason="forgotten")
def test_marked(): pass
def test_within(): pytest.importorskip("absent_library")
"""
CHECK = """
from tiers import STALE_ENTRIES
def test_check(request): print("STALE", request.config.stash[STALE_ENTRIES])
"""


@pytest.fixture(autouse=True)
def suite(working_folder):
  Path("tests").mkdir()
  Path("pytest.ini").write_text("[pytest]\ntestpaths = tests\n")
  Path("tests/tiers.toml").write_text(LISTS)
  Path("tests/test_listed.py").write_text(LISTED)
  Path("tests/test_light.py").write_text("def test_light(): pass\ndef test_heavy(): pass")
  Path("tests/test_unlisted.py").write_text("def test_new(): pass")


def run(*arguments):
  environment = {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
  command = [sys.executable, "-m", "pytest", "-p", "tiers", "-rA", *arguments]
  return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def with_outcome(outcome, done):
  lines = [line for line in done.stdout.splitlines() if line.startswith(f"{outcome} tests/")]
  return {line.split()[1].rpartition("test_")[2] for line in lines}


def test_every_entry_of_the_lists_names_a_test(request):
  assert request.config.stash[tiers.STALE_ENTRIES] == [], "Mend or remove these in tests/tiers.toml."


@pytest.mark.parametrize(
  ("arguments", "expected"),
  [
    ("", "sizes[small] light new"),
    ("--tier=slow", "sizes[large] small_things heavy"),
    ("--all", "sizes[small] sizes[large] small_things light heavy new"),
    ("--tier=newest-jax tests", "sizes[large]"),
    ("tests/test_listed.py", "sizes[small] sizes[large] small_things"),
    ("-k things", "small_things"),
  ],
)
def test_the_tests_that_run(arguments, expected):
  assert with_outcome("PASSED", run(*arguments.split())) == set(expected.split())


def test_stale_entries_are_found():
  Path("tests/tiers.toml").write_text(LISTS.replace('"large"', '"large", "renamed"') + '"test_moved.py" = []')
  Path("tests/test_check.py").write_text(CHECK)
  assert "STALE ['[newest-jax] test_listed.py: renamed', '[newest-jax] test_moved.py']" in run().stdout


def test_strict_skips_allow_only_the_listed_reasons():
  Path("tests/test_skipping.py").write_text(SKIPPING)
  Path("tests/test_whole_file.py").write_text("import pytest; pytest.importorskip('absent_library')")
  assert run().returncode == 0

  strict = run("--strict-skips", "--continue-on-collection-errors")
  assert strict.returncode == 1
  assert with_outcome("ERROR", strict) | with_outcome("FAILED", strict) == {"marked", "within", "whole_file.py"}
  assert "1 skipped" in strict.stdout
