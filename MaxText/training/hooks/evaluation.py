"""The loss over a set of rows."""

from collections.abc import Callable

import jax

from MaxText.data.batches import batches
from MaxText.data.dataset import Dataset
from MaxText.sharding.weights import Params
from MaxText.training.compile import compiler, memory
from MaxText.training.step import StepFunctions


def evaluator(
  steps: StepFunctions, rows: Dataset, beat: Callable[[], None] = lambda: None
) -> Callable[[Params], tuple[float, int]]:
  """Compiles now. The result gives the mean loss and the count of tokens, and calls `beat` after each batch."""
  eval_step, most = compiler.compile_to_fit(steps.lower_eval_step(), steps.spec).compiled, steps.config.run.eval_steps
  memory.refuse_oversized(eval_step, steps.spec)

  def evaluate(params: Params) -> tuple[float, int]:
    results: list[tuple[jax.Array, jax.Array]] = []
    for batch in batches(rows, 0, steps.abstract_field(True), most if most > 0 else None):
      results.append(eval_step(params, batch))
      jax.block_until_ready(results[-2:-1])  # bounds the batches in flight
      beat()
    losses, counts = zip(*jax.device_get(results))
    return sum(map(float, losses)) / max(sum(map(int, counts)), 1), sum(map(int, counts))

  return evaluate
