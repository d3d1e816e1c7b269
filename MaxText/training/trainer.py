"""The training loop. The host stays one step behind the devices, so that they never wait for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from MaxText.data.batches import Batch
from MaxText.training.feed import Feed
from MaxText.training.gradients import Metrics
from MaxText.training.hooks.checkpoints import Checkpoints
from MaxText.training.hooks.profile import Profile
from MaxText.training.hooks.protocol import Hook, Stop
from MaxText.training.state import TrainState
from MaxText.training.step_log import StepLog


@dataclass(frozen=True)
class Trainer:
  train_step: Callable[[TrainState, Batch], tuple[tuple[TrainState, Metrics], Any]]  # and the failures of its checks
  log: StepLog
  hooks: Sequence[Hook]
  checkpoints: Checkpoints  # no hook, since it must hear of theirs that stop the run
  profile: Profile

  def run(self, state: TrainState, feed: Feed, steps: range) -> tuple[TrainState, Stop | None]:
    """Trains until the steps or the batches end, or a hook stops it. Returns the last state, and that hook's Stop."""
    self.log.restart_clock()
    for step, batch in zip(steps, feed):
      with self.profile.of_step(step):
        (state, pending), failures = self.train_step(state, batch)
      self.log.finish_previous()  # raises if that step diverged
      self.log.add(step, pending, failures)

      is_last = step == steps[-1] or feed.has_ended()
      due = [hook for hook in self.hooks if hook.is_due(step, is_last)]
      if not (due or is_last or self.checkpoints.is_due(step)):
        continue

      stop = self._pause(step, state, due, is_last)
      if stop and not (stop.is_interruption and is_last):
        return state, stop
      self.log.restart_clock()

    return state, None

  def _pause(self, step: int, state: TrainState, due: Sequence[Hook], is_last: bool) -> Stop | None:
    """Waits for the step, so that neither a hook nor a checkpoint sees a bad state; then runs them."""
    metrics = self.log.wait()
    stops = [hook(step, state, metrics) for hook in due]
    stop = next((stop for stop in stops if stop), None)

    self.log.write(step, metrics)  # with what the hooks added
    self.checkpoints.save_if_wanted(step, state, is_last, stop)
    return stop
