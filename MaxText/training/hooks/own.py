"""A user's hook, checked against the protocol as it is given and as it runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax

from MaxText.system import job
from MaxText.system.errors import UsageError
from MaxText.system.parts import check_protocol, name_of
from MaxText.training.hooks.protocol import Stop
from MaxText.training.state import TrainState

_METHODS = {"is_due": ("step", "is_last"), "__call__": ("step", "state", "metrics")}


class OwnHook:
  """If the hook raises, the run stops and saves, and `error` is for its caller to raise then."""

  def __init__(self, hook: Any) -> None:
    self._cited = f"The hook {name_of(hook)}"
    if isinstance(hook, type):
      raise UsageError(f"{self._cited} is a class. Pass an instance: hooks=[{hook.__name__}()].")
    check_protocol(hook, self._cited, "hook", _METHODS)
    self._hook = hook
    self.error: Exception | None = None

  def is_due(self, step: int, is_last: bool) -> bool:
    with self._keeping_errors():
      return bool(self._hook.is_due(step, is_last))
    return True

  def __call__(self, step: int, state: TrainState, metrics: dict[str, float]) -> Stop | None:
    with self._keeping_errors():
      stop = None if self.error else self._call(step, state, metrics)
    if self.error:
      return Stop(f"an error in {self._cited}", is_interruption=True)

    # All processes must stop at the same step.
    reasons = [reason for reason in job.gather(stop and stop.reason) if reason is not None]
    return Stop(reasons[0]) if reasons else None

  @contextlib.contextmanager
  def _keeping_errors(self) -> Iterator[None]:
    try:
      yield
    except Exception as error:
      if jax.process_count() > 1:  # the others may be waiting in the hook's collectives
        raise
      self.error = error

  def _call(self, step: int, state: TrainState, metrics: dict[str, float]) -> Stop | None:
    own = dict(metrics)
    stop = self._hook(step, state, own)
    if not (stop is None or isinstance(stop, Stop)):
      raise UsageError(f"{self._cited} returned {stop!r:.60}. Return None to go on, or MaxText.Stop(reason).")

    for tag in own.keys() - metrics.keys():
      try:
        metrics[str(tag)] = float(own[tag])
      except (TypeError, ValueError):
        raise UsageError(f"{self._cited} added the metric {tag!r}, which is no number. Add scalars only.") from None
    return stop
