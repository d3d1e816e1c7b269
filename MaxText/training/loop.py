"""The training loop. The host stays one step behind the devices, so that they never wait for it."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import jax

from MaxText.config import Config
from MaxText.data.rows import Batch
from MaxText.messages import Failure, log
from MaxText.training.metrics import MetricsWriter
from MaxText.training.step import Metrics, State


@dataclass
class Loop:
  config: Config
  train_step: Callable[[State, Batch], tuple[State, Metrics]]
  evaluate: Callable[[State], tuple[float, int]]  # the mean loss, and over how many tokens
  save: Callable[[int, State], None]
  writer: MetricsWriter
  profile_folder: Path
  _clock: float = field(default=0.0, init=False)

  def _report(self, step: int, metrics: Metrics) -> dict[str, float]:
    """Waits for a step to end, and logs it."""
    learning = {name: value.item() for name, value in jax.device_get(metrics).items()}
    started, self._clock = self._clock, time.perf_counter()
    figures = self.writer.log_step(step, self._clock - started, learning)
    if broken := [f"{name} is {value}" for name, value in learning.items() if not math.isfinite(value)]:
      raise Failure(
        f"Step {step} is not finite: {', '.join(broken)}. No checkpoint holds this step or a later one.\n"
        f"Lower {self.config.cite('learning_rate')}, or lengthen the warm-up."
      )
    return figures

  def _saves_after(self, step: int) -> bool:
    keys = self.config.checkpoints
    return keys.enable_checkpointing and (step % keys.checkpoint_period == 0 if step else keys.save_checkpoint_on_start)

  def _evaluation(self, step: int, state: State) -> dict[str, float]:
    loss, tokens = self.evaluate(state)
    log(f"eval metrics after step: {step}, loss={loss:.3f}, total_weights={tokens}")
    return {"eval/avg_loss": loss, "eval/total_weights": tokens}

  def run(self, state: State, batches: Iterator[Batch], steps: range) -> None:
    keys, logging = self.config.run, self.config.logging
    profiled = (
      steps[logging.skip_first_n_steps_for_profiler :][: logging.profiler_steps] if logging.profiler else range(0)
    )
    unreported: tuple[int, Metrics] | None = None
    batches = itertools.chain([next(batches)], batches)  # the first step's time is not the first read's
    self._clock = time.perf_counter()
    with contextlib.ExitStack() as profile:
      for step, batch in zip(steps, batches):
        if step in profiled[:1]:
          profile.enter_context(jax.profiler.trace(self.profile_folder))
          self._clock = time.perf_counter()
        with jax.profiler.StepTraceAnnotation("train", step_num=step):
          state, metrics = self.train_step(state, batch)
        if unreported:
          self.writer.write(unreported[0], self._report(*unreported))
        unreported = (step, metrics)

        is_last, evaluates = step == steps[-1], keys.eval_interval > 0 and (step + 1) % keys.eval_interval == 0
        profile_turns = step + 1 in profiled[:1] or step in profiled[-1:]
        if not (is_last or evaluates or profile_turns or self._saves_after(step)):
          continue
        # What follows needs this step's result, which must be known to be sound.
        figures, unreported = self._report(step, metrics), None
        if step in profiled[-1:]:
          profile.close()
          log(f"Wrote a profile of steps {profiled[0]} to {step} under {self.profile_folder}.")
        figures |= self._evaluation(step, state) if evaluates else {}
        self.writer.write(step, figures)
        reached = evaluates and keys.target_eval_loss > 0 and figures["eval/avg_loss"] <= keys.target_eval_loss
        if self._saves_after(step) or ((is_last or reached) and self.config.checkpoints.save_checkpoint_on_completion):
          self.save(step, state)
        if reached:
          log(f"Stopping: the evaluation loss has reached target_eval_loss={keys.target_eval_loss:g}.")
          return
        self._clock = time.perf_counter()
