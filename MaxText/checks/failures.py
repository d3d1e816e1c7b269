"""What a check says when it fails, and how the host reports it."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

import jax
import numpy as np

# A check's outcome is one int32, its code: the index of a message, or this. A minimum combines shards and batches.
PASSED = np.int32(np.iinfo(np.int32).max)


class CheckError(RuntimeError):
  """A runtime check failed."""


@dataclass(frozen=True)
class Check:
  """The static part of a check. Equal checks, such as those of one line in a Python loop, are reported as one."""

  messages: tuple[str, ...] = field(repr=False)
  raises: bool
  file: str
  line: int

  @property
  def place(self) -> str:
    return f"{self.file}:{self.line}"

  def message(self, code: int) -> str:
    if code < len(self.messages):
      return self.messages[code]
    return f"A check failed, with an index outside its {len(self.messages)} messages."


def report(outcomes: Iterable[tuple[Check, int]]) -> None:
  """Warns of the failed checks that warn, then raises for those that raise."""
  errors = []
  for check, code in outcomes:
    if code == PASSED:
      continue
    if check.raises:
      errors.append(f"{check.message(code)}\n  checked at {check.place}")
    else:
      warnings.warn_explicit(check.message(code), RuntimeWarning, check.file, check.line)
  if errors:
    raise CheckError("\n".join(errors))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Failures:
  """The outcome of each check in one call of a `checked` function. Its methods wait for that call to end."""

  codes: jax.Array  # [checks], replicated. vmap and scan around the call put dimensions in front
  checks: tuple[Check, ...] = field(metadata={"static": True})

  def messages(self) -> list[str]:
    """The messages of the raising checks that failed, in program order."""
    return [check.message(code) for check, code in self._outcomes() if check.raises and code != PASSED]

  def raise_if_failed(self) -> None:
    """Emits the warnings, then raises a `CheckError` if a raising check failed."""
    report(self._outcomes())

  def _outcomes(self) -> list[tuple[Check, int]]:
    if isinstance(self.codes, jax.core.Tracer):
      raise TypeError(
        "Failures can only be read on the host. Return them from the transformed function, or call `checked` "
        "without deferred=True, which passes them on."
      )

    codes = np.asarray(self.codes)
    mapped_dims = tuple(range(codes.ndim - 1))
    return list(zip(self.checks, codes.min(mapped_dims, initial=PASSED).tolist()))
