"""Keeps a dry run from the network: it reads what is on this host, the hub's cache included, and nothing else."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from MaxText.system import storage
from MaxText.system.errors import OutOfReach

if TYPE_CHECKING:
  from etils import epath

_is_confined = contextvars.ContextVar("is_confined", default=False)


@contextlib.contextmanager
def this_host_only() -> Iterator[None]:
  """Within the block, a model or a checkpoint that is not on this host raises OutOfReach."""
  before = _is_confined.set(True)
  try:
    yield
  finally:
    _is_confined.reset(before)


def is_confined() -> bool:
  return _is_confined.get()


def is_here(path: object) -> bool:
  return not storage.is_remote(path) and os.path.exists(os.path.expanduser(str(path)))


def exists(path: "epath.Path") -> bool:
  """Within `this_host_only`, no bucket is asked."""
  return is_here(path) if is_confined() else path.exists()


def require(path: object, cited: str) -> None:
  """Call it before reading a path. The host that runs the job may have what this one lacks, so that is no refusal."""
  if is_confined() and not is_here(path):
    raise OutOfReach(f"{cited}, which is not on this host")
