"""An attention kernel as the table lists it: with what the automatic choice needs to know besides."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.protocol import AttentionKernel, AttentionProblem

Gather = Callable[[Any], list[Any]]  # from this process's value to every process's
NO_SINKS = "the model has attention sinks, and the kernel does not say takes_sinks=True"


def alone(value: Any) -> list[Any]:
  """The `Gather` of a job of one process."""
  return [value]


class Unusable(Exception):
  """A kernel cannot serve a run, for the reason given."""


def _any_split(length: int, shards: int) -> bool:
  return True


@dataclass(frozen=True, kw_only=True)
class KernelEntry(AttentionKernel):
  platform: str | None = None  # the only one on which it runs
  holds_scores: bool = False  # so that its memory grows with the square of the length
  # A loaded model is called with sequences of any length, so this is asked anew in each trace.
  takes_split: Callable[[int, int], bool] = _any_split  # (length, shards)
  # Runs it on this job's devices and returns the form that passed, or raises `Unusable`.
  trial: Callable[[AttentionProblem, Gather], Form] | None = None
  title: str = ""  # if it has one, an automatic choice that passes it over says so

  def runs_on(self, platform: str) -> bool:
    return self.platform in (None, platform)

  def prepare(self, problem: AttentionProblem, gather: Gather = alone) -> Form:
    """The form in which the kernel serves the problem. Raises `Unusable` if it cannot."""
    if self.platform and self.platform != problem.platform:
      raise Unusable(f"it needs a {self.platform.upper()}, and these devices are {problem.platform.upper()}s")

    if not self.takes_sinks and any(heads.has_sinks for heads in problem.heads):
      raise Unusable(NO_SINKS)

    reason = self.obstacle(problem)
    if reason:
      raise Unusable(reason)
    return self.trial(problem, gather) if self.trial else Form()
