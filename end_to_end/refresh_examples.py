"""Reruns the examples of a docs page, and writes what they print into it.

Usage: python -m end_to_end.refresh_examples docs/budgeting.md

An example is a fenced block whose first line is `$ python -m MaxText.plan ...`. The rest of the block is its output.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

_EXAMPLE = re.compile(r"^```\n\$ python (-m MaxText\.plan [^\n]*)\n.*?^```$", re.MULTILINE | re.DOTALL)


def _rerun(example: re.Match[str]) -> str:
  done = subprocess.run([sys.executable, *shlex.split(example[1])], stdout=subprocess.PIPE, text=True, check=True)
  output = re.sub(r"(?m)^Searching: .*\n", "", done.stdout)  # which depends on this machine's speed
  return f"```\n$ python {example[1]}\n{output}```"


if __name__ == "__main__":
  page = Path(sys.argv[1])
  page.write_text(_EXAMPLE.sub(_rerun, page.read_text()))
