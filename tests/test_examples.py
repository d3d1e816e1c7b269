"""Each script in examples/ runs alone, in a process of its own, and leaves nothing behind."""

import re
from pathlib import Path

import pytest

from tests.helpers import ROOT, python

SAYS = {
  "own_model": r"(?s)params/blocks/0/up/kernel.*split as \w*P\w*\('fsdp', 'tensor'\)",
  "own_loss": r"The plain cross-entropy ends at [01]\.",
  "own_optimizer": r"An MLP moved by up to 0\.(?!000)\d+, and the frozen embedding by 0\.\n",
  "own_hook": r"(?s)Stopping: the loss is below 1\.5\..*It took \d0 of 200 steps",
  "shard_a_function": r"(?s)dim 1 \(1024\): tensor.*values agree.*On 8 devices, the loss fell to 0\.0",
}


def test_every_example_is_run():
  assert {path.stem for path in (ROOT / "examples").glob("[a-z]*.py")} == set(SAYS)


@pytest.mark.parametrize("name", SAYS)
def test_it_runs_alone(name):
  result = python(ROOT / "examples" / f"{name}.py")
  assert re.search(SAYS[name], result.out), result.out
  assert "warning" not in result.err
  assert not list(Path().iterdir())
  if name.startswith("own_"):
    first, last = map(float, re.search(r"The loss fell from (\S+) to (\S+)\.\n", result.out).groups())
    assert last < 0.6 * first
