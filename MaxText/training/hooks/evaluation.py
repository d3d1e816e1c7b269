"""The loss over a data set, and the hook that measures it during a run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax

from MaxText.config.sections.run import RunKeys
from MaxText.data.batches import batches
from MaxText.data.dataset import Dataset
from MaxText.sharding.weights import Params
from MaxText.system.log import log
from MaxText.training.compile import compiler, memory
from MaxText.training.hooks.metrics import as_logged
from MaxText.training.hooks.protocol import Stop
from MaxText.training.state import TrainState
from MaxText.training.step import StepFunctions, Sums


class Means(NamedTuple):
  loss: float
  total_weights: float  # over how many tokens, or whatever else the objective counts
  metrics: dict[str, float]

  @property
  def by_tag(self) -> dict[str, float]:
    values = {"avg_loss": self.loss, "total_weights": self.total_weights, **self.metrics}
    return {f"eval/{name}": value for name, value in values.items()}


class Evaluator:
  """Compiles as it is made."""

  def __init__(self, steps: StepFunctions, dataset: Dataset) -> None:
    self.logged = steps.spec.objective.logged
    self._dataset = dataset
    self._like = steps.abstract_field(for_evaluation=True)
    self._most_batches = steps.config.run.eval_steps if steps.config.run.eval_steps > 0 else None
    self._eval_step = compiler.compile_to_fit(steps.lower_eval_step(dataset.fields), steps.spec).compiled
    memory.refuse_oversized(self._eval_step, steps.spec)

  def __call__(
    self, weights: Params, reference: Params | None, after_each_batch: Callable[[], None] = lambda: None
  ) -> Means:
    results: list[Sums] = []
    for batch in batches(self._dataset, 0, self._like, self._most_batches):
      results.append(self._eval_step(weights, batch, reference))
      jax.block_until_ready(results[-2:-1])  # bounds the batches in flight
      after_each_batch()

    on_host = jax.device_get(results)
    loss, count, metrics = jax.tree.map(lambda *sums: sum(one.item() for one in sums), *on_host)
    return Means(loss / (count or 1), count, {name: total / (count or 1) for name, total in metrics.items()})


@dataclass(frozen=True)
class Evaluation:
  keys: RunKeys
  evaluator: Evaluator
  after_each_batch: Callable[[], None]
  is_stopping: Callable[[], bool]  # after a signal, the time that is left goes to the checkpoint

  def is_due(self, step: int, is_last: bool) -> bool:
    return (step + 1) % self.keys.eval_interval == 0 and (is_last or not self.is_stopping())

  def __call__(self, step: int, state: TrainState, metrics: dict[str, float]) -> Stop | None:
    means = self.evaluator(state.weights, state.reference, self.after_each_batch)
    more = as_logged(means.metrics, self.evaluator.logged, "=")
    log(f"eval metrics after step: {step}, loss={means.loss:.3f}, total_weights={means.total_weights}{more}")
    metrics.update(means.by_tag)

    target = self.keys.target_eval_loss
    if target and means.loss <= target:
      return Stop(f"the evaluation loss has reached target_eval_loss={target:g}")
    return None
