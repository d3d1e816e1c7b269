"""Names the parts of a model while it is traced, and notes the activations that they constrain."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import jax


class Activation(NamedTuple):
  scopes: tuple[str, ...]
  shape: tuple[int, ...]
  dtype: Any
  logical_axes: tuple[str | None, ...]


# JAX's own stack of names starts anew inside each scan and remat.
_scopes: ContextVar[tuple[str, ...]] = ContextVar("scopes", default=())
_noted: ContextVar[list[Activation] | None] = ContextVar("noted", default=None)


@contextlib.contextmanager
def scope(name: str) -> Iterator[None]:
  """Names a part of the model. The name also reaches the compiled program, and so its collectives and profiles."""
  token = _scopes.set((*_scopes.get(), name))
  try:
    with jax.named_scope(name):
      yield
  finally:
    _scopes.reset(token)


def note(shape: Sequence[int], dtype: Any, names: Sequence[str | None]) -> None:
  """Adds an activation to the list of the `noting` around it, if there is one."""
  noted = _noted.get()
  if noted is not None:
    noted.append(Activation(scopes=_scopes.get(), shape=tuple(shape), dtype=dtype, logical_axes=tuple(names)))


@contextlib.contextmanager
def noting() -> Iterator[list[Activation]]:
  """Gives a list that collects the activations that are constrained meanwhile."""
  noted: list[Activation] = []
  token = _noted.set(noted)
  try:
    yield noted
  finally:
    _noted.reset(token)
