"""Writes a profile of some steps."""

import jax

from MaxText.config.sections.run import LoggingKeys
from MaxText.system.errors import first_line
from MaxText.system.log import log, warn
from MaxText.training.state import TrainState


def profiled_steps(keys: LoggingKeys, steps: range) -> range:
  return steps[keys.skip_first_n_steps_for_profiler :][: keys.profiler_steps] if keys.profiler else range(0)


class Profile:
  """Starts the trace with the first of its steps. As a hook, it has the host wait before that, and after the last."""

  def __init__(self, keys: LoggingKeys, steps: range, folder: str) -> None:
    self._steps = profiled_steps(keys, steps)
    self._folder = folder
    self._is_tracing = False

  def __enter__(self) -> "Profile":
    return self

  def __exit__(self, *_: object) -> None:
    self._stop()

  def is_due(self, step: int, is_last: bool) -> bool:
    return step + 1 in self._steps[:1] or step in self._steps[-1:]

  def __call__(self, step: int, state: TrainState, metrics: dict[str, float]) -> None:
    if self._stop():
      log(f"Wrote a profile of steps {self._steps[0]} to {step} under {self._folder}.")

  def of_step(self, step: int) -> jax.profiler.StepTraceAnnotation:
    if step in self._steps[:1]:
      jax.profiler.start_trace(self._folder)
      self._is_tracing = True
    return jax.profiler.StepTraceAnnotation("train", step_num=step)

  def _stop(self) -> bool:
    """Whether a profile was written. One that cannot be must not cost a checkpoint."""
    if not self._is_tracing:
      return False
    self._is_tracing = False
    try:
      jax.profiler.stop_trace()
    except (OSError, RuntimeError) as error:
      warn(f"cannot write the profile under {self._folder}: {first_line(error)}. The run goes on.")
      return False
    return True
