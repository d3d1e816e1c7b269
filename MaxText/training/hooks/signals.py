"""Ends a run early, with a checkpoint, when a signal asks for it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from MaxText.system.errors import Interrupted
from MaxText.training.hooks.protocol import Stop
from MaxText.training.state import TrainState

# SIGUSR1 is Slurm's usual warning of a time limit, and SIGHUP comes when the terminal closes.
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)

_largest = jax.jit(jnp.max)


class Signals:
  """Until training begins there is nothing to save, and a signal ends the run at once."""

  def __init__(self, on_stopping: Callable[[], None] = lambda: None) -> None:
    self.defer = False
    self._on_stopping = on_stopping
    self.received = 0  # the number of the last signal
    self._earlier_vote: jax.Array | None = None

  def _handle(self, number: int, _: Any) -> None:
    is_repeated = self.received == number
    self.received = number  # first, since Python drops what is raised during a garbage collection
    if number == signal.SIGINT and (is_repeated or not self.defer):
      raise KeyboardInterrupt
    if not self.defer:
      name = signal.Signals(number).name
      raise Interrupted(f"Stopped by {name} before the first step. The same command starts again.")
    self._on_stopping()

  @contextlib.contextmanager
  def caught(self) -> Iterator["Signals"]:
    """Handles the signals, and then gives them back to their earlier handlers."""
    numbers = _STOPPING if threading.current_thread() is threading.main_thread() else ()
    with contextlib.ExitStack() as restoring:
      for number in numbers:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # under nohup
          continue
        earlier = signal.signal(number, self._handle)
        restoring.callback(signal.signal, number, earlier or signal.SIG_DFL)
      yield self

  def asks_to_stop(self, mesh: Mesh) -> str | None:
    """The signal's name. Called once a step, it gives every process the same answer at the same step."""
    number = self.received
    if jax.process_count() > 1:
      each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
      votes = jax.make_array_from_callback((mesh.size,), each, lambda _: np.array([number], np.int32))
      # Read a step late, like the metrics, so that the devices never wait for the host.
      earlier = self._earlier_vote
      self._earlier_vote = _largest(votes)
      number = 0 if earlier is None else int(earlier)
      if number:  # the signal may have come to another process
        self._on_stopping()
    return signal.Signals(number).name if number else None


@dataclass
class StopOnSignal:
  """A hook. Its `checks` raise at any step at which more work could not be kept."""

  signals: Signals
  mesh: Mesh
  checks: Sequence[Callable[[], None]]
  name: str | None = None  # of the signal that stops the run

  def is_due(self, step: int, is_last: bool) -> bool:
    for check in self.checks:
      check()
    self.name = self.signals.asks_to_stop(self.mesh)
    return self.name is not None

  def __call__(self, step: int, state: TrainState, metrics: dict[str, float]) -> Stop:
    return Stop(f"Stopped by {self.name} after step {step}.", is_interruption=True)
