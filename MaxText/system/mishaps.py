"""Messages for what can go wrong at any point of any command: a disk, a permission, memory or a server."""

import errno
import os
import re

from MaxText.system import storage
from MaxText.system.errors import RunError, first_line

NO_WORKING_FOLDER = "The working folder no longer exists. Change to one that does."

_LESS_MEMORY = "Close other programs, or lower per_device_batch_size or max_target_length."
_REMEDIES = {
  errno.ENOSPC: "Make room on that disk, or on the one for temporary files, which TMPDIR names.",
  errno.EDQUOT: "Make room within your quota.",
  errno.EFBIG: "Raise the limit on a file's size (ulimit -f).",
  errno.EACCES: "Change its permissions, or name another path.",
  errno.EPERM: "Change its permissions, or name another path.",
  errno.EROFS: "Name a path on a disk that can be written.",
  errno.EISDIR: "Name a file.",
  errno.EMFILE: "Raise the limit on open files (ulimit -n).",
  errno.ENOMEM: _LESS_MEMORY,
}
_OUT_OF_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|[Oo]ut of memory|bad_alloc|can't start new thread")


def has_working_folder() -> bool:
  try:
    os.getcwd()
  except FileNotFoundError:
    return False
  return True


def _of_system(error: BaseException) -> str:
  if isinstance(error, FileNotFoundError) and not has_working_folder():
    return NO_WORKING_FOLDER
  path = getattr(error, "filename", None)
  remedy = _REMEDIES.get(storage.system_code(error) or 0, "Check the paths that the command names, and their disks.")
  return f"Cannot use {path or 'a file'}: {storage.reason(error)}. {remedy}"


def as_failure(error: BaseException) -> RunError | None:
  """The message for an error that the surroundings caused. None for any other, which is a bug and needs a traceback."""
  if isinstance(error, OSError) and error.filename and not storage.is_remote(error.filename):
    return RunError(_of_system(error))  # even a timeout, as of a network disk
  if trouble := storage.remote_trouble(error):
    return RunError(f"Cannot use a bucket or the hub: {trouble}. Run the same command again later.")
  if storage.is_denied(error) or type(error).__module__.startswith(("gcsfs", "google.api_core")):
    return RunError(f"Cannot use a bucket or the hub: {storage.reason(error)}. Check the name and your credentials.")
  if isinstance(error, OSError) or "os_error_code=" in str(error):  # the latter is TensorStore's
    return RunError(_of_system(error))
  if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))):
    return RunError(f"Ran out of memory: {first_line(error)[:300].rstrip('.')}.\n{_LESS_MEMORY}")
  return as_failure(error.__cause__) if error.__cause__ else None
