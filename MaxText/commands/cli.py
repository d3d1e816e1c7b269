"""What every command does around its work: help, reading the config, and errors without tracebacks."""

import contextlib
import functools
import json
import logging
import re
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from MaxText.commands.output_guard import check_outputs
from MaxText.config import Config, load_config, reference, summary
from MaxText.config.refusal import Refusal
from MaxText.config.schema import Command
from MaxText.system import garbage, mishaps, secrets, streams
from MaxText.system.errors import RunError, UsageError
from MaxText.system.hardware import gpu_compiler, host
from MaxText.system.live import terminal
from MaxText.system.log import print_error
from MaxText.system.secrets import without_tokens
from MaxText.system.transcript import transcribing

Work = Callable[[Config], None]
DryRun = Callable[[Config, Sequence[str]], None]

# These check their outputs once they have joined their job, so that one process's refusal ends the others too.
_RUN_AS_JOBS = ("train", "decode", "evaluate", "harness")
_HOLD_NO_ARRAYS = ("train_compile", "plan")


def _is_no_echo(record: logging.LogRecord) -> bool:
  """gcsfs and Orbax log what has failed for good with its traceback, from each thread, and then raise it too."""
  if not record.exc_info:
    return True
  # A record's own path is absl's, and not Orbax's, where our filter has made the logger before absl could.
  caught_in = [frame.filename for frame in traceback.extract_tb(record.exc_info[2], limit=1)]
  is_of_orbax = any("orbax" in text for text in (record.pathname, record.getMessage(), *caught_in))
  return not (record.name == "gcsfs" or is_of_orbax)


@functools.cache
def _quiet_libraries() -> None:
  """Once one read or write has failed, Orbax closes its event loop, and each of the others complains as it ends."""
  for name in ("gcsfs", "absl", "asyncio"):
    logging.getLogger(name).addFilter(_is_no_echo)

  noise = "Event loop is closed"
  unraisable = sys.unraisablehook
  uncaught = sys.excepthook
  sys.unraisablehook = lambda event: None if str(event.exc_value) == noise else unraisable(event)
  sys.excepthook = lambda kind, error, trace: None if str(error) == noise else uncaught(kind, error, trace)


def _report(error: BaseException) -> int:
  """Says what ended a command, and gives its exit status."""
  if isinstance(error, streams.LostOutput) and error.reader_has_gone:  # such as `head`, which has all that it wants
    return 141
  if isinstance(error, KeyboardInterrupt):
    print("Interrupted.", file=sys.stderr)
    return 130

  known = error if isinstance(error, UsageError | RunError) else mishaps.as_failure(error)
  if known is None:
    traceback.print_exception(error)  # here, where secrets are still masked
    return 1
  print_error(known)
  return known.status


def _finished(work: Callable[[], int]) -> int:
  if not mishaps.has_working_folder():
    raise UsageError(mishaps.NO_WORKING_FOLDER)
  if not host.has_gpu():
    gpu_compiler.hide()
  _quiet_libraries()

  try:
    status = work()
  except SystemExit:  # of argparse
    sys.stdout.flush()
    raise
  sys.stdout.flush()
  return status


def without_tracebacks(work: Callable[[], int], needs_output: bool = True, failure_status: int = 1) -> int:
  """Runs a command's work, and gives its exit status.

  Without `needs_output`, the work goes on when standard output cannot be written. `failure_status` is for a command
  whose status 1 has another meaning.
  """
  with secrets.own_secrets(), streams.guarded(needs_output) as losses:
    try:
      return _finished(work)
    except (Exception, KeyboardInterrupt) as error:
      # On its way here, a loss of the output may have been taken for an error of some file.
      status = _report(losses[0] if needs_output and losses else error)
      return failure_status if status == 1 else status


def _log_config(config: Config) -> None:
  for name, value in sorted(config.to_dict().items()):
    text = value if isinstance(value, str) else json.dumps(value)
    print(without_tokens(f"Config param {name}: {text}"), file=sys.stderr)


def configure(arguments: Sequence[str], command: Command, **of_fit: Any) -> Config:
  """Reads the config, with its secrets masked from the start, and logs it if it says so."""
  for word in arguments:
    name, _, value = word.partition("=")
    if name == "hf_access_token":
      secrets.keep_secret(value)
  config = load_config(arguments, command, **of_fit)
  secrets.keep_secret(config.data.hf_access_token.get_secret_value())
  secrets.show_name(config.run.run_name)

  if command not in _RUN_AS_JOBS and not config.run.dry_run:
    check_outputs(config)
  if config.logging.log_config:
    _log_config(config)
  elif command == "train_compile" and (differences := summary.differences(config)):  # `train` logs its own
    print(differences, file=sys.stderr)
  return config


def _work_or_check(arguments: Sequence[str], command: Command, work: Work, dry_run: DryRun | None) -> None:
  """A dry run goes on after a config's problems where it can, so that its refusal has those of the mesh too."""
  try:
    config = configure(arguments, command)
  except Refusal as refusal:
    if not (dry_run and refusal.config and refusal.config.run.dry_run):
      raise
    secrets.keep_secret(refusal.config.data.hf_access_token.get_secret_value())
    dry_run(refusal.config, refusal.messages)
    raise

  if dry_run and config.run.dry_run:
    dry_run(config, ())
  else:
    work(config)


def run(command: Command, usage: str, work: Work, arguments: Sequence[str], dry_run: DryRun | None = None) -> int:
  """Runs a command that takes a config, and returns its exit status. `dry_run` is called for the key of that name."""

  def show_help() -> int:
    topics = [word for word in arguments if re.fullmatch(r"[\w.]+", word) and not word.endswith((".yml", ".yaml"))]
    print(reference.explained(topics) if topics else f"{usage}\n{reference.where_to_look()}")
    return 0

  def configure_and_work() -> int:
    with contextlib.ExitStack() as watching:
      if command == "train":
        watching.enter_context(transcribing())
        watching.enter_context(terminal.live_display())
      _work_or_check(arguments, command, work, dry_run)
    return 0

  if {"-h", "--help"} & set(arguments):
    return without_tracebacks(show_help)
  garbage.leave_at_exit()
  with garbage.collected_seldom() if command in _HOLD_NO_ARRAYS else contextlib.nullcontext():
    return without_tracebacks(configure_and_work, needs_output=command != "train")
