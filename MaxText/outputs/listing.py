"""The paths that a command will write, and those that it will read."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from MaxText import storage
from MaxText.config import Config
from MaxText.outputs import kinds

_DUMPS = ("jit_train_step.stablehlo.txt", "jit_train_step.compiled.txt")  # XLA's own have numbered names
_FILE_KEYS = ("prompts_file", "chat_template_path", "tokenizer_path", "grain_train_mixture_config_path")
_DATA_KEYS = {
  "text": ("dataset_path", "eval_dataset_path"),
  "grain": ("grain_train_files", "grain_eval_files"),
  "hf": ("hf_train_files", "hf_eval_files"),
}


class Output(NamedTuple):
  path: str
  cited: str
  kind: kinds.Kind
  is_named: bool = True  # by the user, as opposed to a fixed name within a folder


class Input(NamedTuple):
  path: str  # for data, also a folder or a pattern
  cited: str


def run_folder(config: Config) -> str:
  return os.path.join(storage.absolute(config.run.base_output_directory), config.run.run_name)


def _named(config: Config, key: str, kind: kinds.Kind) -> list[Output]:
  return [Output(config[key], config.cite(key), kind)] if config[key] else []


def _within(folder: str, name: str, cited: str, kind: kinds.Kind) -> Output:
  return Output(os.path.join(folder, name), f"{name} under {cited}", kind, is_named=False)


def _dumps(config: Config) -> Iterator[Output]:
  if not config.compile.dump_hlo:
    return
  folders = {config[key]: config.cite(key) for key in ("dump_hlo_local_dir", "dump_hlo_gcs_dir") if config[key]}
  if config.command == "train" and not config.compile.dump_hlo_gcs_dir:
    folders[os.path.join(run_folder(config), "xla_dump")] = f"xla_dump of {config.cite('run_name')}"
  yield from (_within(folder, name, cited, kinds.DUMP) for folder, cited in folders.items() for name in _DUMPS)


def _of_run(config: Config) -> Iterator[Output]:
  folder = run_folder(config)
  cited = config.cite("run_name")
  yield _within(folder, "sharding_report.json", cited, kinds.REPORT)
  yield _within(folder, "sharding_report.html", cited, kinds.PAGE)
  if config.planning.auto_parallelism:
    yield _within(folder, "plan.json", cited, kinds.KEPT_PLAN)


def outputs(config: Config) -> Iterator[Output]:
  """Each file that the command may replace."""
  command = config.command
  if command in ("train", "train_compile", "plan"):
    for path in config.mesh.sharding_report:
      kind = kinds.PAGE if path.lower().endswith(".html") else kinds.REPORT
      yield Output(path, f"{path} of {config.cite('sharding_report')}", kind)
    yield from _dumps(config)

  if command == "train":
    yield from _named(config, "metrics_file", kinds.METRICS)
    yield from _of_run(config)
  elif command == "train_compile":
    yield from _named(config, "compiled_trainstep_file", kinds.COMPILED_STEP)
  elif command == "plan":
    yield from _named(config, "plan_file", kinds.PLAN_LIST)
  elif command == "decode":
    yield from _named(config, "completions_file", kinds.COMPLETIONS)
  elif command == "evaluate":
    yield from _named(config, "metrics_file", kinds.EVALUATION)


def input_files(config: Config) -> Iterator[Input]:
  """The single files that the config names. Those of a model's folder are told from outputs by their content."""
  if config.arguments and os.path.isfile(os.path.expanduser(config.arguments[0])):
    yield Input(config.arguments[0], f"the config {config.arguments[0]}")
  keys = (*_FILE_KEYS, "compiled_trainstep_file") if config.command == "train" else _FILE_KEYS
  yield from (Input(config[key], config.cite(key)) for key in keys if config[key])


def data_patterns(config: Config) -> Iterator[Input]:
  """Each value that names data, and each part of a mixture without its weight."""
  for key in _DATA_KEYS.get(config.data.kind, ()):
    parts = [re.sub(r"[,:]\s*[-+\d.eE]+$", "", part.strip()) for part in config[key].split(";")]
    yield from (Input(path, config.cite(key)) for path in dict.fromkeys([config[key], *parts]) if path)
