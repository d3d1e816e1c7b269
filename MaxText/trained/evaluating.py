"""The `evaluate` command."""

import json
import math

import jax

from MaxText import storage
from MaxText.config import Config
from MaxText.data.corpus import open_evaluation_rows
from MaxText.messages import Refusal, first_line, log, signs_of_life
from MaxText.program import compiling
from MaxText.runtime import job
from MaxText.runtime.devices import local_target
from MaxText.trained import opening
from MaxText.training import continuity, start
from MaxText.training.evaluation import evaluator


def _check_metrics_file(config: Config) -> None:
  """A training run's metrics must never be replaced by these."""
  path = storage.locate(config.logging.metrics_file)
  if config.logging.metrics_file and path.exists() and not path.is_dir():
    with path.open("rb") as file:
      if file.read(17) not in (b"", b'{"eval/avg_loss":'):
        raise Refusal(f"{config.cite('metrics_file')} holds something other than an evaluation. Name another file.")


def evaluate(config: Config) -> None:
  target = local_target(config, joins_job=True)
  compiling.use_cache(config, target.platform)
  with job.ending_together():
    _check_metrics_file(config)
    config, origin = opening.find_weights(config)
    config = continuity.inherit_data(config, origin.source, origin.record)
    steps = opening.prepared(config, target, origin)
    measure = evaluator(steps, open_evaluation_rows(config))
    params = start.load_params(steps, origin)
    with signs_of_life("Still evaluating"):
      loss, tokens = measure(params)
    perplexity = math.inf if loss > 700 else math.exp(loss)
    log(f"eval metrics: loss={loss:.6f}, perplexity={perplexity:.6g}, total_weights={tokens}")
    if config.logging.metrics_file and jax.process_index() == 0:
      figures = {"eval/avg_loss": loss, "eval/perplexity": perplexity, "eval/total_weights": tokens}
      try:
        with storage.replacing(storage.absolute(config.logging.metrics_file)) as file:
          file.write(json.dumps(figures).encode() + b"\n")
      except OSError as error:
        raise Refusal(f"Cannot write {config.cite('metrics_file')}: {first_line(error)}. Name another file.") from None
