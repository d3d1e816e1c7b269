"""The `evaluate` command."""

import json
import math

import jax

from MaxText import storage
from MaxText.config import Config
from MaxText.data.corpus import open_evaluation_rows
from MaxText.messages import Failure, log, signs_of_life
from MaxText.outputs.guard import check_outputs
from MaxText.program import compiling
from MaxText.runtime import job
from MaxText.runtime.devices import local_target
from MaxText.trained import opening
from MaxText.training import continuity, start
from MaxText.training.evaluation import evaluator


def evaluate(config: Config) -> None:
  target = local_target(config, joins_job=True)
  compiling.use_cache(config, target.platform)
  with job.ending_together():
    check_outputs(config, writes=jax.process_index() == 0)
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
        cited = config.cite("metrics_file")
        raise Failure(f"Cannot write {cited}: {storage.reason(error)}. Make room, or name another file.") from None
