"""Gives a program that calls us its process back as it was."""

import contextlib
import csv
import os
from collections.abc import Iterator

from MaxText.system import log, secrets, streams
from MaxText.system.hardware import gpu_compiler


@contextlib.contextmanager
def _restoring_environment() -> Iterator[None]:
  before = dict(os.environ)
  try:
    yield
  finally:
    for name in os.environ.keys() - before.keys():
      del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


@contextlib.contextmanager
def restored() -> Iterator[None]:
  """At the end, undoes what a run changes in the environment, the log, `sys.modules` and the standard library.

  What JAX and the C library have read or been told by then stays: the backend, and `host.keep_freed_memory`.
  """
  with contextlib.ExitStack() as stack:
    stack.enter_context(_restoring_environment())
    stack.enter_context(log.restoring_log())
    stack.enter_context(secrets.own_secrets())
    stack.enter_context(gpu_compiler.restoring_modules())
    stack.callback(streams.wait_for_readers)
    stack.callback(csv.field_size_limit, csv.field_size_limit())
    yield
