"""What runs between two steps."""

from dataclasses import dataclass, field
from typing import Protocol

from MaxText.training.state import TrainState


@dataclass(frozen=True)
class Stop:
  """A hook returns this to end the run, which saves as it does after its last step."""

  reason: str = "a hook asked for it"
  is_interruption: bool = field(default=False, kw_only=True)  # the run is not done, and must be saved


class Hook(Protocol):
  def is_due(self, step: int, is_last: bool) -> bool:
    """Asked at every step. While no hook is due, the host stays a step behind the devices."""
    ...

  def __call__(self, step: int, state: TrainState, metrics: dict[str, float]) -> Stop | None:
    """Gets the state after the step, whose arrays the next step reuses. Numbers added to `metrics` are logged."""
    ...
