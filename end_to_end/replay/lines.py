"""MaxText's recorded command lines, and what our commands answer to them."""

import contextlib
import io
import json
import re
import runpy
import shlex
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

DECEMBER = "December 2025"
AUGUST = "August 2026"
RECIPES = "recipes"
_ENTRIES = ("train", "train_compile", "sft_trainer", "decode")
_DATE_OF_COMMIT = {"36029ceb9": DECEMBER, "e591f30cb": AUGUST}

_ORIGIN = (
  r" \((?:command line[^()]*|[^()]*:\d+|environment variable \w+|(?:from|implied|for|the|made|config\.json) [^()]*)\)"
)
_CITATION = re.compile(rf"([\w.]+)=((?:(?! [\w.]+=).)*?){_ORIGIN}")
_NAMES_ITS_VALUE = ("model_name", "decoder_block")  # each value is a cause of its own


@dataclass(frozen=True)
class Line:
  number: int  # in its file, from 1
  source: str
  entry: str
  config: str | None
  args: tuple[str, ...]

  @property
  def group(self) -> str:
    repository, _, commit = self.source.partition("@")
    return RECIPES if "recipes" in repository else _DATE_OF_COMMIT.get(commit, self.source)

  @property
  def arguments(self) -> list[str]:
    return [*([self.config] if self.config else []), *self.args]

  def __str__(self) -> str:
    return f"python -m MaxText.{self.entry} {shlex.join(self.arguments)}"


def _parsed(number: int, text: str) -> Line:
  try:
    record = json.loads(text)
    line = Line(number, record["source"], record["entry"], record["config"], tuple(record["args"]))
  except (ValueError, KeyError, TypeError) as error:
    raise ValueError(f"Line {number} must be a JSON object with source, entry, config and args: {error!r}") from error
  if line.entry not in _ENTRIES:
    raise ValueError(f"Line {number} has the entry {line.entry!r}, which must be one of {', '.join(_ENTRIES)}.")
  return line


def read_lines(path: Path) -> list[Line]:
  return [_parsed(number, text) for number, text in enumerate(path.read_text().splitlines(), 1) if text.strip()]


def _cause(problem: str) -> str:
  """The first sentence, without the values and figures that differ from line to line."""
  sentence = _CITATION.sub(
    lambda cited: f"{cited[1]}={cited[2]}" if cited[1] in _NAMES_ITS_VALUE else cited[1], problem
  )
  return re.sub(r"(?<![\w./-])\d[\d,.]*\b", "N", re.split(r"(?<=\w)\. ", sentence)[0]).rstrip(".")


@dataclass(frozen=True)
class Answer:
  line: Line
  status: int
  output: str  # both streams

  @property
  def passes(self) -> bool:
    return self.status == 0

  @property
  def causes(self) -> list[str]:
    """Of a refusal. A line of it that cites no key goes on from the one before."""
    if self.status != 2:
      return [] if self.passes else [f"status {self.status}: {self.output.strip().splitlines()[-1]}"]
    first, *rest = (text.strip() for text in self.output.rpartition("error: ")[2].splitlines())
    return list(dict.fromkeys(map(_cause, [first, *filter(_CITATION.search, rest)])))

  @property
  def keys_without_effect(self) -> list[tuple[str, str]]:
    """Each with the words that the warning gives as the reason."""
    found = []
    for text in self.output.splitlines():
      if listed := re.match(r"warning: (no effect[^:]*): (.*)", text):
        found += [(cited[1], listed[1]) for cited in _CITATION.finditer(listed[2])]
      elif "no effect" in text and (cited := _CITATION.search(text)):
        found.append((cited[1], "no effect, with a warning of its own"))
    return list(dict.fromkeys(found))


def dry_run(line: Line) -> Answer:
  """Runs the line's module as `python -m` would, but within this process."""
  output = io.StringIO()
  status = 0
  with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output), warnings.catch_warnings():
    warnings.simplefilter("ignore", RuntimeWarning)  # of runpy, for a module that is run twice
    try:
      with mock.patch("sys.argv", ["", *line.arguments, "dry_run=true"]):
        runpy.run_module(f"MaxText.{line.entry}", run_name="__main__")
    except SystemExit as stop:
      status = int(stop.code or 0)
  return Answer(line, status, output.getvalue())
