"""A small model learns real text, is saved, resumes, and continues a prompt."""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from end_to_end.gpu_parts.workloads import device_keys
from MaxText.commands.decode import decode
from MaxText.commands.train import train
from MaxText.config import load_config
from MaxText.data.sources.files import builtin_files
from MaxText.system.errors import RunError

_STEPS = 300
_REPEATED_STEPS = 4
# Of a byte, in nats. A model that knows nothing has 5.5, and one that knows only how common each byte is about 3.2.
_MOST_LOSS = 2.5
_MOST_DRIFT = 1e-3  # relative; a GPU's sums are not in a fixed order
# Recurs among the documents, so that there is one text that decoding must give, by attending to its cache.
_PROMPT = "Pack my box"
_COMPLETION = " with five jugs."


def _write_paragraphs(path: Path, files: int) -> None:
  """Text that every host has, Python's standard library, as short documents: most rows then hold several."""
  sources = [Path(file.url).read_text(errors="replace") for file in builtin_files(for_evaluation=False)[:files]]
  paragraphs = [paragraph for source in sources for paragraph in source.split("\n\n") if paragraph.strip()]
  documents = [document for paragraph in paragraphs for document in (paragraph, _PROMPT + _COMPLETION)]
  path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))


def _losses(keys: list[str], metrics: Path) -> dict[int, float]:
  """Trains, and gives the loss of each step that ran."""
  train(load_config([*keys, f"metrics_file={metrics}"]))
  lines = [json.loads(line) for line in metrics.read_text().splitlines()]
  return {line["step"]: line["learning/loss"] for line in lines}


def check_resumed(first: dict[int, float], resumed: dict[int, float], saved_step: int) -> float:
  """The largest relative difference between the losses of the steps that ran twice."""
  expected = [step for step in first if step > saved_step]
  if list(resumed) != expected:
    raise RunError(f"The second run took the steps {min(resumed, default=None)} onwards, not {expected[0]} onwards.")
  drift = max(abs(resumed[step] / first[step] - 1) for step in expected)
  if not drift <= _MOST_DRIFT:
    raise RunError(f"After resuming, the losses differ from the first run's by {drift:.2%}.")
  return drift


def train_resume_decode(folder: Path, tiny: bool, keys: list[str]) -> Iterator[dict[str, Any]]:
  saved_step = _STEPS - 1 - _REPEATED_STEPS
  run = [*device_keys(tiny), f"base_output_directory={folder}", "run_name=run"]
  if tiny:  # a CPU's run has no cache otherwise, and would compile again to resume
    run.append(f"jax_cache_dir={folder}/jax_cache")
  text = folder / "paragraphs.jsonl"
  _write_paragraphs(text, files=5 if tiny else 50)
  training = [*run, *keys, f"dataset_path={text}", "tokenizer_type=bytes", "num_epoch=100", f"steps={_STEPS}"]
  # The only checkpoint is a few steps before the end, so the same command repeats those steps.
  training += [f"checkpoint_period={saved_step}", "save_checkpoint_on_start=false"]
  training += ["save_checkpoint_on_completion=false", "enable_tensorboard=false"]

  first = _losses(training, folder / "first.jsonl")
  final_loss = statistics.mean(list(first.values())[-10:])
  yield {"steps": len(first), "first_loss": first[0], "final_loss": final_loss}

  resumed = _losses(training, folder / "resumed.jsonl")
  yield {"drift_after_resuming": check_resumed(first, resumed, saved_step)}

  completions = folder / "completions.jsonl"
  prompt = [f"prompt={_PROMPT}", f"max_new_tokens={len(_COMPLETION)}", f"completions_file={completions}"]
  decode(load_config([*run, *prompt], "decode"))
  completion = json.loads(completions.read_text())
  yield {"sample": completion["prompt"] + completion["completion"]}

  if not final_loss < _MOST_LOSS:
    raise RunError(f"The loss went from {first[0]:.2f} to {final_loss:.2f}, and should end below {_MOST_LOSS}.")
  if completion["completion"] != _COMPLETION:
    raise RunError(
      f"After {_PROMPT!r}, decoding gave {completion['completion']!r}, and not {_COMPLETION!r} as trained."
    )
