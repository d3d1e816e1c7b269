"""Refuses, before a command does any work, an output that would replace something else or cannot be written."""

import errno
import itertools
import os
import stat
import tempfile
from pathlib import Path

from MaxText.config import Config, paths
from MaxText.config.paths import Output, is_same, real
from MaxText.system import file_kinds, storage
from MaxText.system.errors import UsageError
from MaxText.system.log import warn

_RUNS_OWN = ("checkpoints", "lock")


def _remedy(output: Output) -> str:
  return "Name another file." if output.is_named else "Move that file, or choose another folder."


def _check_inputs(config: Config, output: Output) -> None:
  """The files within a folder of data are told from outputs by their content."""
  for source in (*paths.input_files(config), *paths.data_patterns(config)):
    if is_same(output.path, source.path):
      raise UsageError(f"{output.cited} would replace an input, {source.cited}. {_remedy(output)}")


def _check_content(output: Output) -> None:
  """An empty file and an earlier output of the same kind may be replaced."""
  url = storage.resolved(storage.absolute(output.path))
  try:
    found = storage.file_system(url).info(url)
  except (FileNotFoundError, NotADirectoryError):
    return

  if found["type"] == "directory":
    raise UsageError(f"Cannot write {output.kind.written} to {output.cited}: it is a folder. {_remedy(output)}")
  if found["size"]:
    with storage.open_for_reading(url) as file:
      if not output.kind.recognizes(file):
        raise UsageError(f"{output.cited} holds something other than {output.kind.held}. {_remedy(output)}")


def _check_writable(path: Path) -> None:
  """Raises the error that writing would meet, and leaves nothing behind."""
  if path.is_file():
    path.open("ab").close()
  else:
    nearest = next(folder for folder in path.parents if folder.exists())
    tempfile.TemporaryFile(dir=nearest).close()


def check_lone_output(output: Output) -> None:
  """For a command that has no config, and writes only this file."""
  with storage.writing(f"{output.kind.written} to {output.cited}", _remedy(output)):
    _check_content(output)
    if not storage.is_remote(output.path):
      _check_writable(Path(storage.resolved(output.path)))


def _is_the_log(path: str) -> bool:
  """Whether the shell has sent standard output or error to this file."""
  try:
    status = os.stat(storage.absolute(path))
  except OSError:
    return False
  return stat.S_ISREG(status.st_mode) and any(os.path.samestat(status, os.fstat(stream)) for stream in (1, 2))


def _check_file(config: Config, output: Output, writes: bool) -> None:
  try:
    _check_content(output)
    _check_inputs(config, output)
    if writes and output.is_named and not storage.is_remote(output.path):
      _check_writable(Path(real(output.path)))
  except UsageError:
    raise
  except Exception as error:  # a bucket's errors have many types
    if output.kind == file_kinds.METRICS and storage.is_remote(output.path) and storage.remote_trouble(error):
      _check_inputs(config, output)
      warn(f"cannot check {output.cited}: {storage.reason(error)}. It is checked again before the first step.")
    elif output.is_named:  # trouble with a folder is told by whoever writes to it
      remedy = "Try again later." if storage.remote_trouble(error) else _remedy(output)
      raise UsageError(
        f"Cannot write {output.kind.written} to {output.cited}: {storage.reason(error)}. {remedy}"
      ) from None

  if _is_the_log(output.path):
    raise UsageError(f"{output.cited} and the command's own output name the same file. Rename one.")


def _check_apart(first: Output, second: Output) -> None:
  if is_same(first.path, second.path) and first.kind != second.kind:
    raise UsageError(f"{first.cited} and {second.cited} name the same file. Rename one.")
  if real(first.path) in real(second.path).parents:
    raise UsageError(f"{first.cited} names a file, but {second.cited} needs a folder there. Rename one.")


def _check_run_folder(config: Config, files: list[Output]) -> None:
  # As it was typed, since Orbax's own paths turn some of these folders into URLs.
  folder = os.path.join(storage.absolute(config.run.base_output_directory), config.run.run_name)
  for output, name in itertools.product(files, (*_RUNS_OWN, "base") if config.lora.enable_lora else _RUNS_OWN):
    if output.kind != file_kinds.LOCK and real(output.path).is_relative_to(real(os.path.join(folder, name))):
      raise UsageError(f"{output.cited} would take the place of the run's own {name}. {_remedy(output)}")

  if config.checkpoints.enable_checkpointing and (obstacle := storage.obstacle_to_checkpoints(folder)):
    keys = f"{config.cite('base_output_directory')} and {config.cite('run_name')}"
    raise UsageError(f"A run could not resume from {folder}, since {obstacle}.\nChange one of {keys}.")


def _is_new_step(path: Path) -> bool:
  """Whether it would be a numbered folder among a run's checkpoints."""
  is_numbered = path.name.isdigit() and path.parent.name == "checkpoints"
  return is_numbered and not (path / "items").exists() and any(path.parent.glob("*/items"))


def _check_new_folder(config: Config) -> None:
  folder = Path(real(config.convert.convert_output))
  cited = config.cite("convert_output")
  exports = config.stored_weights_key or config.convert.convert_average or not config.is_auto("run_name")
  writes_checkpoint = not exports or config.convert.convert_checkpoint
  if writes_checkpoint and (obstacle := storage.obstacle_to_checkpoints(str(folder))):
    raise UsageError(f"{cited} cannot be used, since {obstacle}. Name another folder.")

  try:
    if exports and (step := next(filter(_is_new_step, (folder, *folder.parents)), None)):
      raise UsageError(f"{cited} would be taken for the run's checkpoint of step {step.name}. Name another folder.")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
      raise UsageError(f"{cited} is not empty. Name a new folder.")
    if folder.is_mount():  # the finished folder is renamed into its place
      raise OSError(errno.EBUSY, "a mount point cannot be replaced")
    _check_writable(folder)
  except OSError as error:
    raise UsageError(f"Cannot write {cited}: {error.strerror}. Name a new folder that you may write.") from None


def check_outputs(config: Config, writes: bool = True) -> None:
  """Raises a UsageError unless each output replaces nothing but an earlier one of its kind. Devices and pipes pass.

  `writes` is false in a dry run and in the other processes of a job, whose hosts need not have the folders.
  """
  files = [output for output in paths.outputs(config) if not storage.is_stream(storage.absolute(output.path))]
  if config.command == "train":
    _check_run_folder(config, files)
  if config.command == "convert":
    _check_new_folder(config)

  for first, second in itertools.permutations(files, 2):
    _check_apart(first, second)
  for output in files:
    if not (config.run.dry_run and storage.is_remote(output.path)):
      _check_file(config, output, writes)


def other_use(config: Config, url: str, kind: file_kinds.Kind) -> str | None:
  """Why a run may not keep a file of its record here, as a phrase that follows "which"."""
  for output in paths.outputs(config):
    if is_same(url, output.path):
      return f"is {output.cited}"
  if storage.is_stream(url) or _is_the_log(url):
    return "gets the command's own output"
  try:
    _check_content(Output(url, url, kind))
  except UsageError:
    return f"holds something other than {kind.held}"
  return None
