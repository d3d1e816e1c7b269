"""Ends a run early: when a signal asks for it, and when it hangs."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from MaxText.config import Config
from MaxText.system import job, streams
from MaxText.system.errors import Interrupted

# SIGUSR1 is Slurm's usual warning of a time limit, and SIGHUP comes when the terminal closes.
_STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
_SLOW_WORK = 6  # times the timeout, for a save and for the first step


class Signals:
  """Until training begins there is nothing to save, and a signal ends the run at once."""

  def __init__(self) -> None:
    self.defer = False
    self._received = 0
    self._earlier_vote: jax.Array | None = None

  def _handle(self, number: int, _: Any) -> None:
    is_repeated = self._received == number
    self._received = number  # first, since Python drops what is raised during a garbage collection
    if number == signal.SIGINT and (is_repeated or not self.defer):
      raise KeyboardInterrupt
    if not self.defer:
      name = signal.Signals(number).name
      raise Interrupted(f"Stopped by {name} before the first step. The same command starts again.")
    streams.abandon_stalled()

  @contextlib.contextmanager
  def caught(self) -> Iterator["Signals"]:
    numbers = _STOPPING if threading.current_thread() is threading.main_thread() else ()
    with contextlib.ExitStack() as restoring:
      for number in numbers:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:  # under nohup
          continue
        restoring.callback(signal.signal, number, signal.signal(number, self._handle) or signal.SIG_DFL)
      yield self

  def asks_to_stop(self, mesh: Mesh) -> str | None:
    """The signal's name. Called once a step, it gives every process the same answer at the same step."""
    number = self._received
    if jax.process_count() > 1:
      each = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
      votes = jax.make_array_from_callback((mesh.size,), each, lambda _: np.array([number], np.int32))
      # Read a step late, like the metrics, so that the devices never wait for the host.
      earlier, self._earlier_vote = self._earlier_vote, _largest(votes)
      number = 0 if earlier is None else int(earlier)
      if number:  # the signal may have come to another process
        streams.abandon_stalled()
    return signal.Signals(number).name if number else None


_largest = jax.jit(jnp.max)


class Watchdog:
  """Ends the job if the next process falls silent, or if the loop stands still although all of them live."""

  def __init__(self, config: Config) -> None:
    self._config, self._is_over = config, threading.Event()
    self._waited = self._longest = 0  # in ticks, which do not count a suspended laptop
    self._is_slow_work = True
    self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

  def beat(self, slow_work_follows: bool = False) -> None:
    self._longest = max(self._longest, 0 if self._is_slow_work else self._waited)
    self._waited, self._is_slow_work = 0, slow_work_follows

  def _give_up(self, what: str, key: str) -> None:
    remedy = f"The same command resumes the run. If it was only slow, raise {self._config.cite(key)}."
    job.end(Interrupted.status, f"{what}\n{remedy}")

  def _watch(self) -> None:
    keys, ticks, last_pulse, heard_at = self._config.failures, 0, None, 0
    while not self._is_over.wait(1):
      ticks, self._waited = ticks + 1, self._waited + 1
      if (pulse := job.exchange_pulse(ticks)) is None or pulse != last_pulse:
        last_pulse, heard_at = pulse, ticks
      elif ticks - heard_at >= keys.heartbeat_timeout_seconds:
        silent = (jax.process_index() + 1) % jax.process_count()
        self._give_up(f"Process {silent} has been silent for {ticks - heard_at} s.", "heartbeat_timeout_seconds")
      timeout = keys.hang_timeout_seconds * (_SLOW_WORK if self._is_slow_work else 1)
      if timeout and self._waited > max(timeout, 10 * self._longest):
        self._give_up(f"Nothing has moved for {self._waited} s: a host, device or disk hangs.", "hang_timeout_seconds")
    job.exchange_pulse(None)

  def __enter__(self) -> "Watchdog":
    self._thread.start()
    return self

  def __exit__(self, *_: object) -> None:
    self._is_over.set()
    self._thread.join()
