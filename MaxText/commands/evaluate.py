"""The `evaluate` command."""

import json
import math

import jax

from MaxText.commands import opening
from MaxText.commands.output_guard import check_outputs
from MaxText.config import Config
from MaxText.data.corpus import open_evaluation_rows
from MaxText.system import job, storage
from MaxText.system.errors import RunError
from MaxText.system.log import log, log_progress
from MaxText.training import compatibility, resume
from MaxText.training.compile import compiler
from MaxText.training.hooks.evaluation import evaluator
from MaxText.training.setup.devices import local_devices


def evaluate(config: Config) -> None:
  target = local_devices(config, joins_job=True)
  compiler.use_cache(config, target.platform)
  with job.ending_together():
    check_outputs(config, writes=jax.process_index() == 0)
    config, origin = opening.find_weights(config)
    config = compatibility.inherit_data(config, origin.source, origin.record)
    steps = opening.prepared(config, target, origin)
    measure = evaluator(steps, open_evaluation_rows(config.for_data))
    params = resume.load_params(steps, origin)
    with log_progress("Still evaluating"):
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
        raise RunError(f"Cannot write {cited}: {storage.reason(error)}. Make room, or name another file.") from None
