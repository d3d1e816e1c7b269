"""The batches of one run, and whether they have ended."""

from collections.abc import Iterator

import jax

from MaxText.data.batches import Batch
from MaxText.training.hooks.protocol import Stop
from MaxText.training.state import TrainState


class Feed:
  """A user's data may end or fail at any element, so it is read a batch ahead: its last step must be saved.

  It is also a hook, which stops the run after such a failure. `error` is for the caller to raise then.
  """

  def __init__(self, batches: Iterator[Batch], looks_ahead: bool) -> None:
    self._batches = batches
    self._looks_ahead = looks_ahead
    self.error: Exception | None = None
    self.has_run_out = False
    self._ahead = next(batches, None)  # now, so that the first step's time is not the first read's

  def __iter__(self) -> Iterator[Batch]:
    while not self.has_run_out:
      batch = self._ahead or next(self._batches, None)
      self._ahead = None
      if batch is None:
        self.has_run_out = True
      else:
        yield batch

  def has_ended(self) -> bool:
    """Whether the last batch has been taken. Without looking ahead, only the count of steps tells."""
    if not self._looks_ahead:
      return False
    try:
      self._ahead = next(self._batches, None)
    except Exception as error:
      if jax.process_count() > 1:  # the others may not have met it, and would not save
        raise
      self.error = error
    self.has_run_out = self._ahead is None
    return self.has_run_out

  def is_due(self, step: int, is_last: bool) -> bool:
    return self.error is not None

  def __call__(self, step: int, state: TrainState, metrics: dict[str, float]) -> Stop:
    return Stop("an error in the data", is_interruption=True)
