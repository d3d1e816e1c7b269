"""Where a command would start, and what it would take from there, as far as this host's files tell."""

import contextlib
from dataclasses import dataclass

from MaxText.commands import model_source
from MaxText.commands.compile import with_checkpoints_model
from MaxText.config import Config
from MaxText.config.teacher import teacher_config
from MaxText.system import reach
from MaxText.system.errors import OutOfReach
from MaxText.system.problems import Problems
from MaxText.training import compatibility, convention, reference, resume
from MaxText.training.resume import ResumePoint
from MaxText.training.teacher import with_named_teacher


@dataclass(frozen=True)
class Start:
  config: Config
  point: ResumePoint | None  # None if the weights that the keys name are not on this host
  knows_model: bool = True


def _leaves_model_to_checkpoint(config: Config) -> bool:
  """Whether keys that shape the model are still open, for the checkpoint or the adapters to settle."""
  lacks_rank = config.lora.enable_lora and not config.lora.lora_rank
  cools_down = config.trains and config.optimizer.cooldown_steps
  return bool(lacks_rank or cools_down or compatibility.names_no_model(config))


def _of_training(config: Config) -> Start:
  config = resume.with_named_model(config)
  point = resume.find_start(config)
  reference.refuse_another_objective(config, point)
  inherited = compatibility.inherit_data(config, point.source, point.metadata)
  reference.refuse_inherited_pairs(config, inherited)
  return Start(convention.settled(inherited, point), point)


def _of_compiling(config: Config) -> Start:
  if key := config.stored_weights_key:
    reach.require(config[key], config.cite(key))
  return Start(with_checkpoints_model(config), ResumePoint())


def _of_model(config: Config, platform: str) -> Start:
  if config.command == "decode":
    return Start(*model_source.settled(config, platform))
  return _of_training(config) if config.command == "train" else _of_compiling(config)


def find_start(config: Config, platform: str, problems: Problems) -> Start:
  if config.out_of_reach:
    return Start(config, None, knows_model=False)

  knows_teacher = not config.has_teacher or not _leaves_model_to_checkpoint(teacher_config(config))
  if config.has_teacher and config.trains:
    with problems.noting(), contextlib.suppress(OutOfReach):
      config = with_named_teacher(config)
      knows_teacher = True

  with problems.noting(), contextlib.suppress(OutOfReach):
    start = _of_model(config, platform)
    return Start(start.config, start.point, knows_teacher)

  knows_model = knows_teacher and not _leaves_model_to_checkpoint(config)
  if config.command == "decode":
    config = model_source.for_decoding(config, config, platform)
  return Start(config, None, knows_model)
