"""Replays MaxText's command lines through the dry run, with only the module's name changed.

    python -m end_to_end.replay_commands [FILE]       the shares that pass, the refusals, and the keys without effect
    python -m end_to_end.replay_commands --show 7 12  only those lines of the file, each with all that it printed
    python -m end_to_end.replay_commands --run 20     really runs so many lines that pass, shrunk to a CPU's size

It exits with 1 if a share is below its target, if a dry run ends with neither 0 nor 2, or if a real run fails.
"""

import argparse
import contextlib
import sys
import tempfile
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from end_to_end.replay.lines import AUGUST, DECEMBER, Answer, Line, dry_run, read_lines

RECORDED_LINES = Path(__file__).resolve().parents[2] / "shared" / "maxtext" / "commands.jsonl"
TARGETS = {DECEMBER: 0.85, AUGUST: 0.75}


def shares(answers: Sequence[Answer]) -> dict[str, float]:
  """The share of each group's lines that pass."""
  totals = Counter(answer.line.group for answer in answers)
  passed = Counter(answer.line.group for answer in answers if answer.passes)
  return {group: passed[group] / total for group, total in totals.items()}


def print_refusals(answers: Sequence[Answer]) -> None:
  by_cause: dict[str, list[Answer]] = defaultdict(list)
  for answer in answers:
    for cause in answer.causes:
      by_cause[cause].append(answer)

  print("Refusals by cause. A line may have several; `alone` counts those that have no other.")
  print(f"{'lines':>5} {'Dec':>4} {'Aug':>4} {'alone':>5}  cause (the first such lines)")
  for cause, refused in sorted(by_cause.items(), key=lambda item: -len(item[1])):
    groups = Counter(answer.line.group for answer in refused)
    alone = sum(len(answer.causes) == 1 for answer in refused)
    numbers = " ".join(str(answer.line.number) for answer in refused[:3])
    print(f"{len(refused):5} {groups[DECEMBER]:4} {groups[AUGUST]:4} {alone:5}  {cause} ({numbers})")


def print_keys_without_effect(answers: Sequence[Answer]) -> None:
  by_reason: dict[str, Counter[str]] = defaultdict(Counter)
  for answer in answers:
    for key, reason in answer.keys_without_effect if answer.passes else ():
      by_reason[reason][key] += 1

  print("\nKeys that are accepted without effect, each with its count of lines that pass:")
  for reason, keys in sorted(by_reason.items(), key=lambda item: -item[1].total()):
    listed = ", ".join(f"{key}:{count}" for key, count in keys.most_common())
    print(textwrap.fill(f"{reason}: {listed}", 120, initial_indent="  ", subsequent_indent="    "))


def print_shares(answers: Sequence[Answer]) -> None:
  print()
  totals = Counter(answer.line.group for answer in answers)
  for group, share in shares(answers).items():
    target = f" (at least {TARGETS[group]:.0%})" if group in TARGETS else ""
    print(f"{group}: {round(share * totals[group])} of {totals[group]} lines pass, {share:.1%}{target}")


def run_some(passing: Sequence[Line], count: int, seed: int) -> int:
  from end_to_end.replay import running  # loads the writers of data

  chosen = running.spread(passing, count, seed)
  failed = [line.number for line in chosen if not running.run_shrunk(line)]
  print(
    f"\n{len(chosen) - len(failed)} of {len(chosen)} shrunk lines ran.{f' These failed: {failed}' if failed else ''}"
  )
  return int(bool(failed) or not chosen)


def main() -> int:
  parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
  parser.add_argument("file", nargs="?", type=Path, default=RECORDED_LINES, help="one JSON object a line")
  parser.add_argument("--show", type=int, nargs="+", metavar="NUMBER", help="lines of the file, from 1")
  parser.add_argument("--run", type=int, metavar="COUNT", help="spread over the commands, dates and families")
  parser.add_argument("--seed", type=int, default=0, help="of the choice of the lines to run")
  options = parser.parse_args()
  if not options.file.is_file():
    parser.error(f"{options.file} does not exist. Name a file of recorded command lines.")
  try:
    lines = [line for line in read_lines(options.file) if not options.show or line.number in options.show]
  except ValueError as error:
    parser.error(f"{options.file}: {error}")
  if not lines:
    parser.error(f"{options.file} has no command lines{' with these numbers' if options.show else ''}.")

  with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # where no relative path exists
    answers = [dry_run(line) for line in lines]
  if options.run:
    return run_some([answer.line for answer in answers if answer.passes], options.run, options.seed)
  if options.show:
    print("\n".join(f"{one.line.number}: {one.line}\n{one.output}status {one.status}\n" for one in answers))
    return 0

  print_refusals(answers)
  print_keys_without_effect(answers)
  print_shares(answers)
  is_short = any(share < TARGETS.get(group, 0) for group, share in shares(answers).items())
  return int(is_short or any(answer.status not in (0, 2) for answer in answers))


if __name__ == "__main__":
  sys.exit(main())
