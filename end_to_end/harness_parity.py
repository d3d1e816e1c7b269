"""Scores SmolLM2-135M-Instruct with lm-eval, through us and through transformers, and compares every request.

Usage: python -m end_to_end.harness_parity

Needs the extra `lm-eval`, torch, transformers and accelerate. It writes its own small tasks, one of each kind.
"""

import json
import tempfile
import time
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

import MaxText

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
LENGTH = 512  # so that the text takes several windows
BATCH = 8
CAPITALS = (
  "France:Paris Japan:Tokyo Italy:Rome Egypt:Cairo Canada:Ottawa Peru:Lima Kenya:Nairobi Norway:Oslo Turkey:Ankara "
  "Australia:Canberra Vietnam:Hanoi Morocco:Rabat Nigeria:Abuja Switzerland:Bern Ghana:Accra Mongolia:Ulaanbaatar"
)


def write_tasks(folder: Path) -> list[str]:
  countries, cities = zip(*(pair.split(":") for pair in CAPITALS.split()))
  questions = [
    {"country": country, "cities": [cities[index - back] for back in range(4)]}
    for index, country in enumerate(countries)
  ]
  text = (Path(__file__).parents[1] / "LICENSE").read_text()[:6000]
  question = {"doc_to_text": "What is the capital of {{country}}?"}
  tasks: dict[str, tuple[Any, Any]] = {
    "choice": (questions, question | {"output_type": "multiple_choice", "doc_to_choice": "cities", "doc_to_target": 0}),
    "perplexity": ([{"text": text}], {"output_type": "loglikelihood_rolling", "doc_to_target": "text"}),
    "writing": (
      questions,
      question | {"doc_to_target": "{{cities[0]}}", "generation_kwargs": {"until": ["\n", "."], "max_gen_toks": 16}},
    ),
  }
  for name, (records, task) in tasks.items():
    data = folder / f"{name}.json"
    data.write_text(json.dumps(records))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(data)}, "test_split": "train"}
    (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "doc_to_text": ""} | source | task))
  return list(tasks)


def evaluate(folder: Path, model: Any, **options: Any) -> Any:
  tasks = write_tasks(folder)
  manager = TaskManager(include_path=str(folder), include_defaults=False)
  began = time.perf_counter()
  results = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, apply_chat_template=True, **options)
  print(f"{model}: {time.perf_counter() - began:.0f} s\n{lm_eval.utils.make_table(results)}")
  return {
    task: [one for sample in samples for request in sample["resps"] for one in request]
    for task, samples in results["samples"].items()
  }


def main() -> None:
  keys = [f"model_name=hf:{NAME}", "dtype=float32", f"max_target_length={LENGTH}", f"per_device_batch_size={BATCH}"]
  reference = {"pretrained": NAME, "dtype": "float32", "max_length": LENGTH}
  with tempfile.TemporaryDirectory() as folder:
    ours = evaluate(Path(folder), MaxText.harness_model(*keys))
    theirs = evaluate(Path(folder), "hf", model_args=reference, device="cpu", batch_size=BATCH)

  for task in ("choice", "perplexity"):
    difference = np.abs(np.subtract(ours[task], theirs[task])).max()
    print(f"{task}: {len(ours[task])} requests of up to {-np.min(theirs[task]):.0f} nats differ by {difference:.1e}")
    np.testing.assert_allclose(ours[task], theirs[task], rtol=1e-4)
  assert ours["writing"] == theirs["writing"], (ours["writing"], theirs["writing"])
  print(f"writing: all {len(ours['writing'])} texts are equal, such as {ours['writing'][0]!r}")


if __name__ == "__main__":
  main()
