"""The loss over a data set, and the hook that measures it during a run."""

from collections.abc import Callable
from dataclasses import dataclass

import jax

from MaxText.config.sections.run import RunKeys
from MaxText.data.batches import batches
from MaxText.data.dataset import Dataset
from MaxText.sharding.weights import Params
from MaxText.system.log import log
from MaxText.training.compile import compiler, memory
from MaxText.training.hooks.protocol import Stop
from MaxText.training.state import TrainState
from MaxText.training.step import StepFunctions


class Evaluator:
  """Compiles as it is made."""

  def __init__(self, steps: StepFunctions, dataset: Dataset) -> None:
    self._dataset = dataset
    self._like = steps.abstract_field(for_evaluation=True)
    self._most_batches = steps.config.run.eval_steps if steps.config.run.eval_steps > 0 else None
    self._eval_step = compiler.compile_to_fit(steps.lower_eval_step(dataset.fields), steps.spec).compiled
    memory.refuse_oversized(self._eval_step, steps.spec)

  def __call__(self, weights: Params, after_each_batch: Callable[[], None] = lambda: None) -> tuple[float, float]:
    """The mean loss, and over how many tokens, or whatever else the objective counts."""
    results: list[tuple[jax.Array, jax.Array]] = []
    for batch in batches(self._dataset, 0, self._like, self._most_batches):
      results.append(self._eval_step(weights, batch))
      jax.block_until_ready(results[-2:-1])  # bounds the batches in flight
      after_each_batch()

    on_host = jax.device_get(results)
    total = sum(float(loss) for loss, _ in on_host)
    count = sum(count.item() for _, count in on_host)
    return total / (count or 1), count


@dataclass(frozen=True)
class Evaluation:
  keys: RunKeys
  evaluator: Evaluator
  after_each_batch: Callable[[], None]
  is_stopping: Callable[[], bool]  # after a signal, the time that is left goes to the checkpoint

  def is_due(self, step: int, is_last: bool) -> bool:
    return (step + 1) % self.keys.eval_interval == 0 and (is_last or not self.is_stopping())

  def __call__(self, step: int, state: TrainState, metrics: dict[str, float]) -> Stop | None:
    loss, count = self.evaluator(state.weights, self.after_each_batch)
    log(f"eval metrics after step: {step}, loss={loss:.3f}, total_weights={count}")
    metrics["eval/avg_loss"] = loss
    metrics["eval/total_weights"] = count

    target = self.keys.target_eval_loss
    if target and loss <= target:
      return Stop(f"the evaluation loss has reached target_eval_loss={target:g}")
    return None
