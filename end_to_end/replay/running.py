"""Really runs lines that pass the dry run, each shrunk and in a process of its own."""

import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from end_to_end.replay import shrinking
from end_to_end.replay.lines import Line
from MaxText.config import Config, load_config
from MaxText.config.effects import Effect, keys_affecting
from MaxText.config.loader import to_arguments
from MaxText.system.log import silence

_ROOT = Path(__file__).resolve().parents[2]
_MOST_SECONDS = 600  # for one process


def config_of(line: Line) -> Config:
  """As the line's module reads it."""
  arguments = line.arguments
  if line.entry == "sft_trainer":
    arguments = [line.config or "configs/sft.yml", "use_sft=true", *line.args]
  command = {"train_compile": "train_compile", "decode": "decode"}.get(line.entry, "train")
  with silence():
    return load_config([*arguments, "dry_run=true"], command)  # type: ignore[arg-type]


def spread(lines: Sequence[Line], count: int, seed: int) -> list[Line]:
  """Each next line is one whose command, date, family and kind of data have been taken least."""
  configs = {line: config_of(line) for line in lines}
  traits = {
    line: (line.entry, line.group, config.model.decoder_block, (config.command == "train" and config.data.kind) or line)
    for line, config in configs.items()
    if not config.out_of_reach
  }
  left = random.Random(seed).sample(list(traits), len(traits))
  taken = Counter[object]()
  chosen: list[Line] = []
  while left and len(chosen) < count:
    line = min(left, key=lambda line: (taken[traits[line][2]], sum(taken[trait] for trait in traits[line])))
    left.remove(line)
    taken.update(traits[line])
    chosen.append(line)
  return chosen


def _run(module: str, arguments: Sequence[str], folder: Path) -> tuple[bool, str]:
  """Whether it ended with 0, and all that it printed."""
  environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONPATH": str(_ROOT)}
  command = [sys.executable, "-m", f"MaxText.{module}", *arguments]
  try:
    done = subprocess.run(
      command,
      cwd=folder,
      env=environment,
      timeout=_MOST_SECONDS,
      text=True,
      stdout=subprocess.PIPE,
      stderr=subprocess.STDOUT,
    )
  except subprocess.TimeoutExpired:
    return False, f"It took more than {_MOST_SECONDS} s."
  return done.returncode == 0, done.stdout


def _first_step(line: Line, config: Config, folder: Path, overrides: shrinking.Overrides) -> list[str]:
  """The arguments of a run that saves the weights from which the line starts."""
  keys = {"model_name", *keys_affecting(Effect.MODEL), *keys_affecting(Effect.STACKING), "opt_type", "weight_dtype"}
  if config.lora.lora_restore_path or config.checkpoints.load_full_state_path:
    keys.update(keys_affecting(Effect.ADAPTERS))
  of_line = [word for word in line.args if word.partition("=")[0] in keys]
  of_model = {key: value for key, value in overrides.items() if key in keys or key == "override_model_config"}
  own = {
    "dataset_type": "synthetic",
    "steps": 1,
    "max_target_length": 16,
    "per_device_batch_size": 1,
    "hardware": "cpu",
  }
  own |= {"base_output_directory": folder / "out", "run_name": "first", "enable_checkpointing": True}
  if config.lora.lora_restore_path:
    own |= {"lora.enable_lora": True, "lora.lora_rank": config.lora.lora_rank or 4}
  return [*line.arguments[: bool(line.config)], *of_line, *to_arguments(of_model | own)]


def run_shrunk(line: Line) -> bool:
  """Prints what was changed and how the line ended, and tells whether that was with 0."""
  config = config_of(line)
  began = time.perf_counter()
  with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    overrides = shrinking.shrunk(config, folder)
    commands: list[tuple[str, list[str]]] = []
    reads_its_run = config.command == "decode" and config.checkpoints.enable_checkpointing and config.is_set("run_name")
    if config.command != "train_compile" and (config.stored_weights_key or reads_its_run):
      commands.append(("train", _first_step(line, config, folder, overrides)))
      overrides |= {"load_parameters_path": "", "load_full_state_path": ""} if config.lora.lora_restore_path else {}
      overrides[config.stored_weights_key or "load_parameters_path"] = folder / "out" / "first"

    arguments = [*line.arguments, *to_arguments(overrides)]
    if config.command == "train" and config.compile.compiled_trainstep_file:
      commands.append(("train_compile", arguments))
    print(f"\nLine {line.number}, {line.group}, {config.model.decoder_block}: {line}")
    print(f"  changed: {shlex.join(to_arguments(overrides)).replace(name, '$TMP')}", flush=True)

    for module, words in [*commands, (line.entry, arguments)]:
      has_run, output = _run(module, words, folder)
      if not has_run:
        print(f"  FAILED, in {module}:", *output.splitlines()[-15:], sep="\n    ", flush=True)
        return False

  last_step = [text for text in output.splitlines() if text.startswith(("completed step", "Generated", "Compiled in"))]
  print(f"  ran in {time.perf_counter() - began:.0f} s. {''.join(last_step[-1:])}", flush=True)
  return True
