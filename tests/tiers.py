"""A pytest plugin that runs one tier of the tests, and in CI fails unexpected skips. tiers.toml has the lists."""

import tomllib
from collections import defaultdict
from pathlib import Path

import pytest

TIERS = ("quick", "slow", "all", "newest-jax")
TABLES = ("quick-only", "quick-except", "newest-jax")
LISTS = pytest.StashKey[dict]()
STALE_ENTRIES = pytest.StashKey[list[str]]()


def pytest_addoption(parser):
  group = parser.getgroup("tiers")
  group.addoption("--tier", choices=TIERS, help="the default is quick, or all where a path or -k picks the tests")
  group.addoption("--all", dest="tier", action="store_const", const="all", help="the same as --tier=all")
  group.addoption("--strict-skips", action="store_true", help="fail a skip whose reason is not in tests/tiers.toml")


def _folder(config):
  return config.rootpath / "tests"


def pytest_configure(config):
  config.stash[LISTS] = tomllib.loads((_folder(config) / "tiers.toml").read_text())


def chosen_tier(config):
  picks_tests = config.option.file_or_dir or config.option.keyword
  return config.option.tier or ("all" if picks_tests else "quick")


def _file_of(item):
  return item.nodeid.partition("::")[0].removeprefix("tests/")


def _matches(pattern, name):
  """Each word of the pattern is somewhere in the test's name, which includes its parameters."""
  return all(word in name for word in pattern.split())


def _is_in(tier, item, lists):
  file = _file_of(item)

  def is_listed(table):
    return any(_matches(pattern, item.name) for pattern in lists[table].get(file, []))

  is_quick = is_listed("quick-only") if file in lists["quick-only"] else not is_listed("quick-except")
  return {"quick": is_quick, "slow": not is_quick, "all": True, "newest-jax": is_listed("newest-jax")}[tier]


def _stale_entries(config, items):
  """The entries that name no file, or no test of a file that was collected whole."""
  names = defaultdict(list)
  for item in items:
    names[_file_of(item)].append(item.name)
  partly_collected = {Path(argument.partition("::")[0]).name for argument in config.args if "::" in argument}

  stale = []
  for table in TABLES:
    for file, patterns in config.stash[LISTS][table].items():
      if not (_folder(config) / file).is_file():
        stale.append(f"[{table}] {file}")
      elif file in names and Path(file).name not in partly_collected:
        unmatched = [pattern for pattern in patterns if not any(_matches(pattern, name) for name in names[file])]
        stale += [f"[{table}] {file}: {pattern}" for pattern in unmatched]
  return stale


@pytest.hookimpl(tryfirst=True)  # to see the tests that -k is about to drop
def pytest_collection_modifyitems(config, items):
  config.stash[STALE_ENTRIES] = _stale_entries(config, items)

  tier = chosen_tier(config)
  lists = config.stash[LISTS]
  config.hook.pytest_deselected(items=[item for item in items if not _is_in(tier, item, lists)])
  items[:] = [item for item in items if _is_in(tier, item, lists)]


def _with_strict_skips(report, config):
  if not (config.option.strict_skips and report.skipped) or hasattr(report, "wasxfail"):
    return report

  reason = report.longrepr[2].removeprefix("Skipped: ")
  if not reason.startswith(tuple(config.stash[LISTS]["allowed-skips"])):
    report.outcome = "failed"
    report.longrepr = f"Skipped, for a reason that is not among allowed-skips in tests/tiers.toml: {reason}"
  return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
  return _with_strict_skips((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
  return _with_strict_skips((yield), collector.config)


def pytest_terminal_summary(terminalreporter, config):
  if chosen_tier(config) == "quick":
    terminalreporter.write_line("That was the quick tier. `pytest --all` runs every test.")
