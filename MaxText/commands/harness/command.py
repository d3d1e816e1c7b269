"""The `harness` command: the harness's own command line, with our model."""

import argparse
import os
import sys
from collections.abc import Sequence
from typing import Any

import jax
from lm_eval._cli import HarnessCLI
from lm_eval.config.evaluate_config import EvaluatorConfig
from lm_eval.utils import setup_logging

from MaxText.commands.harness.model import HarnessModel
from MaxText.commands.model_source import ModelSource
from MaxText.config import Config
from MaxText.system import job
from MaxText.system.errors import UsageError, first_line
from MaxText.training.compile import compiler
from MaxText.training.setup.devices import local_devices

_NAME_WITH_KEYS = "Name the model with keys, such as model_name=hf:ORG/NAME dtype=float32 max_target_length=4096."
_REPLACED_FLAGS = {
  "model": _NAME_WITH_KEYS,
  "model_args": _NAME_WITH_KEYS,
  "device": "The model is sharded over all devices. Remove it, or choose with hardware=cpu.",
  "max_batch_size": "Use --batch_size or per_device_batch_size.",
}


def _parsed(harness: HarnessCLI, flags: Sequence[str]) -> argparse.Namespace:
  """The harness reads only sys.argv."""
  before = sys.argv
  sys.argv = ["lm-eval", "run", *flags]
  try:
    return harness.parse_args()
  finally:
    sys.argv = before


def _stated(arguments: argparse.Namespace) -> dict[str, Any]:
  """What the flags and the harness's config file say, without its defaults."""
  in_file = EvaluatorConfig.load_yaml_config(arguments.config) if arguments.config else {}
  stated = in_file | {name: value for name, value in vars(arguments).items() if value is not None}
  for name, remedy in _REPLACED_FLAGS.items():
    if stated.get(name):
      raise UsageError(f"--{name} is for the harness's own models. {remedy}")
  return stated


def _batch_size(stated: dict[str, Any]) -> int | None:
  """None leaves it to per_device_batch_size."""
  size = str(stated.get("batch_size", "auto"))
  if size.startswith("auto"):
    return None
  if not (size.isdecimal() and int(size)):
    raise UsageError(f"--batch_size {size} must be a positive whole number, or auto.")
  return int(size)


def run_tasks(config: Config, flags: Sequence[str]) -> None:
  if not flags:
    raise UsageError("No task is named. Add --tasks NAME, or --tasks FILE.yaml. `lm-eval ls tasks` lists the names.")
  setup_logging()
  harness = HarnessCLI()
  arguments = _parsed(harness, flags)

  target = local_devices(config, joins_job=True)
  compiler.use_cache(config, target.platform)
  if jax.process_count() > 1:
    os.environ["LOCAL_RANK"] = str(jax.process_index())  # the harness then leaves all results to the first

  with job.ending_together():
    source = ModelSource(config, target)
    model = None
    try:
      model = HarnessModel(source, _batch_size(_stated(arguments)))
      arguments.model = model
      scored = source.point.peft_adapter or source.point.source or "random"
      arguments.model_args = {"pretrained": scored}  # which names the folder of the results
      arguments.batch_size = model.batch_size
      arguments.device = target.platform
      harness.execute(arguments)
    except (ValueError, OSError) as error:
      if isinstance(error, UsageError) or (model and model.has_begun):
        raise
      raise UsageError(f"lm-eval cannot start: {first_line(error).rstrip('.')}. Check its flags and tasks.") from None
