"""Keeps a dry run from the network: the hub's files then come from its cache, or not at all."""

import contextlib
import contextvars
from collections.abc import Iterator

_is_confined = contextvars.ContextVar("is_confined", default=False)


@contextlib.contextmanager
def this_host_only() -> Iterator[None]:
  """Within the block, a model's file that is not on this host raises OutOfReach."""
  before = _is_confined.set(True)
  try:
    yield
  finally:
    _is_confined.reset(before)


def is_confined() -> bool:
  return _is_confined.get()
