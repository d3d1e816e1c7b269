"""Ends a job that hangs."""

import threading

import jax

from MaxText.config import Config
from MaxText.system import job
from MaxText.system.errors import Interrupted

_SLOW_WORK = 6  # times the timeout, for a save and for the first step


class Watchdog:
  """Ends the job if the next process falls silent, or if the loop stands still although all of them live.

  It counts ticks of a second, which do not count a suspended laptop.
  """

  def __init__(self, config: Config) -> None:
    self._config = config
    self._waited = 0
    self._longest = 0
    self._is_slow_work = True
    self._is_over = threading.Event()
    self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)

  def beat(self, slow_work_follows: bool = False) -> None:
    if not self._is_slow_work:
      self._longest = max(self._longest, self._waited)
    self._waited = 0
    self._is_slow_work = slow_work_follows

  def _give_up(self, what: str, key: str) -> None:
    remedy = f"The same command resumes the run. If it was only slow, raise {self._config.cite(key)}."
    job.end(Interrupted.status, f"{what}\n{remedy}")

  def _watch(self) -> None:
    keys = self._config.failures
    ticks = 0
    heard_at = 0
    last_pulse = None
    while not self._is_over.wait(1):
      ticks += 1
      self._waited += 1

      pulse = job.exchange_pulse(ticks)
      if pulse is None or pulse != last_pulse:
        last_pulse = pulse
        heard_at = ticks
      elif ticks - heard_at >= keys.heartbeat_timeout_seconds:
        silent = (jax.process_index() + 1) % jax.process_count()
        self._give_up(f"Process {silent} has been silent for {ticks - heard_at} s.", "heartbeat_timeout_seconds")

      timeout = keys.hang_timeout_seconds * (_SLOW_WORK if self._is_slow_work else 1)
      if timeout and self._waited > max(timeout, 10 * self._longest):
        self._give_up(f"Nothing has moved for {self._waited} s: a host, device or disk hangs.", "hang_timeout_seconds")
        self._waited = 0  # under `fit`, a lone process only warns
    job.exchange_pulse(None)

  def __enter__(self) -> "Watchdog":
    self._thread.start()
    return self

  def __exit__(self, *_: object) -> None:
    self._is_over.set()
    self._thread.join()
