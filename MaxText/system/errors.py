"""The errors that commands report without a traceback, each with its exit status."""

import os

from MaxText.system.secrets import without_tokens


class UsageError(ValueError):
  """Input that cannot work. The message names the cause and the remedy; commands exit with `status`."""

  status = 2

  def __init__(self, message: str) -> None:
    super().__init__(without_tokens(message))


class OutOfReach(UsageError):
  """A dry run needs something that is not on this host. The message is a noun phrase that names it."""


class RunError(RuntimeError):
  """Work that began and could not finish. Commands print the message and exit with `status`."""

  status = 1

  def __init__(self, message: str) -> None:
    super().__init__(without_tokens(message))


class Diverged(RunError):
  """A step went wrong, and would again if the run were restarted as it is."""

  status = 3


class Interrupted(RunError):
  """The run was stopped from outside, and the same command will go on with it."""

  status = 75  # EX_TEMPFAIL


def first_line(error: BaseException) -> str:
  if isinstance(error, OSError) and error.errno:
    return os.strerror(error.errno)
  return (str(error).strip() or type(error).__name__).splitlines()[0]
