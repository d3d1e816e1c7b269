"""The training loop. The host stays one step behind the devices, so that they never wait for it."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax

from MaxText.config import Config
from MaxText.data.batches import Batch
from MaxText.sharding.weights import Params
from MaxText.system.errors import Diverged, first_line
from MaxText.system.log import log, warn
from MaxText.training.guard import BAD_TOKEN
from MaxText.training.hooks.metrics import MetricsWriter
from MaxText.training.hooks.stopping import Watchdog
from MaxText.training.step import Metrics, State


@dataclass
class Loop:
  config: Config
  train_step: Callable[[State, Batch], tuple[tuple[State, Metrics], Any]]  # and the failures of its checks
  evaluate: Callable[[Params], tuple[float, int]] | None  # the mean loss, and over how many tokens
  save: Callable[[int, State, int], None]  # the step, the state and the count of skipped steps
  asks_to_stop: Callable[[], str | None]
  writer: MetricsWriter
  watchdog: Watchdog
  profile_folder: str
  skipped: int = 0
  _skipped_in_a_row: int = field(default=0, init=False)
  _has_profile: bool = field(default=False, init=False)
  _clock: float = field(default=0.0, init=False)

  def _diverged(self, what: str, remedy: str = "") -> Diverged:
    remedy = remedy or f"Lower {self.config.cite('learning_rate')}, or lengthen the warm-up."
    return Diverged(f"{what}.\nNo checkpoint holds this step or a later one; earlier ones are kept. {remedy}")

  def _report(self, step: int, metrics: Metrics, failures: Any) -> dict[str, float]:
    """Waits for a step to end, and logs it."""
    learning = {name: value.item() for name, value in jax.device_get(metrics).items()}
    self.watchdog.beat()
    started, self._clock = self._clock, time.perf_counter()
    was_skipped, problems = learning.pop("skipped"), failures.messages()
    self.skipped += was_skipped
    self._skipped_in_a_row = self._skipped_in_a_row + 1 if was_skipped else 0
    figures = self.writer.log_step(step, self._clock - started, learning | {"skipped_steps": self.skipped})
    sizes = f"loss {learning['loss']:.4g}, gradient norm {learning['raw_grad_norm']:.4g}"
    if BAD_TOKEN in problems:
      remedy = "Check that the data's files are as they were, and delete their token cache."
      raise self._diverged(f"Step {step} failed: {BAD_TOKEN}, of {self.config.cite('vocab_size')}", remedy)
    if problems:
      raise self._diverged(f"Step {step} is not finite ({sizes}): {'; '.join(problems)}")
    if self._skipped_in_a_row >= self.config.failures.skip_step_interval:
      raise self._diverged(f"Step {step} is the last of {self._skipped_in_a_row} in a row that had to be skipped")
    if was_skipped:
      log(f"Skipped the update of step {step} ({sizes}); {self.skipped} skipped so far.")
    return figures

  def _saves_after(self, step: int) -> bool:
    keys = self.config.checkpoints
    return keys.enable_checkpointing and (step % keys.checkpoint_period == 0 if step else keys.save_checkpoint_on_start)

  def _evaluation(self, step: int, state: State) -> dict[str, float]:
    assert self.evaluate
    loss, tokens = self.evaluate(state["params"])
    log(f"eval metrics after step: {step}, loss={loss:.3f}, total_weights={tokens}")
    return {"eval/avg_loss": loss, "eval/total_weights": tokens}

  @contextlib.contextmanager
  def _profiling(self) -> Iterator[None]:
    """A profile that cannot be written must not cost a checkpoint."""
    jax.profiler.start_trace(self.profile_folder)
    try:
      yield
    finally:
      try:
        jax.profiler.stop_trace()
      except (OSError, RuntimeError) as error:
        warn(f"cannot write the profile under {self.profile_folder}: {first_line(error)}. The run goes on.")
      else:
        self._has_profile = True

  def run(self, state: State, batches: Iterator[Batch], steps: range) -> tuple[State, str | None]:
    """The last state, and why, if a signal stopped it before its end."""
    keys, logging = self.config.run, self.config.logging
    profiled = (
      steps[logging.skip_first_n_steps_for_profiler :][: logging.profiler_steps] if logging.profiler else range(0)
    )
    unreported: tuple[int, Metrics, Any] | None = None
    batches = itertools.chain([next(batches)], batches)  # the first step's time is not the first read's
    self._clock = time.perf_counter()
    with contextlib.ExitStack() as profile:
      for step, batch in zip(steps, batches):
        if step in profiled[:1]:
          profile.enter_context(self._profiling())
          self._clock = time.perf_counter()
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
          (state, metrics), failures = self.train_step(state, batch)
        if unreported:
          self.writer.write(unreported[0], self._report(*unreported))
        unreported, signal = (step, metrics, failures), self.asks_to_stop()

        is_last, evaluates = step == steps[-1], keys.eval_interval > 0 and (step + 1) % keys.eval_interval == 0
        profile_turns = step + 1 in profiled[:1] or step in profiled[-1:]
        if not (is_last or evaluates or profile_turns or signal or self._saves_after(step)):
          continue
        # What follows needs this step's result, which must be known to be sound.
        figures, unreported = self._report(*unreported), None
        self.watchdog.beat(slow_work_follows=True)
        if step in profiled[-1:]:
          profile.close()
          if self._has_profile:
            log(f"Wrote a profile of steps {profiled[0]} to {step} under {self.profile_folder}.")
        # After a signal, the time that is left goes to the checkpoint.
        figures |= self._evaluation(step, state) if evaluates and (is_last or not signal) else {}
        self.writer.write(step, figures)
        reached = 0 < keys.target_eval_loss >= figures.get("eval/avg_loss", float("inf"))
        ends_well = (is_last or reached) and self.config.checkpoints.save_checkpoint_on_completion
        if self._saves_after(step) or ends_well or signal:
          self.watchdog.beat(slow_work_follows=True)
          self.save(step, state, self.skipped)
        if reached:
          log(f"Stopping: the evaluation loss has reached target_eval_loss={keys.target_eval_loss:g}.")
          return state, None
        if signal and not is_last:
          return state, f"Stopped by {signal} after step {step}."
        self._clock = time.perf_counter()
    return state, None
