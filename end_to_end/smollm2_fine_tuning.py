"""SmolLM2-135M-Instruct through LoRA, DPO and lm-eval, to exports that transformers and peft answer with.

Usage: python -m end_to_end.smollm2_fine_tuning [FOLDER]      Needs torch, transformers, peft and lm-eval.

LoRA teaches two ways to answer one kind of question, and DPO then teaches which of them is preferred. The folder, if
one is given, keeps the data, the runs and the exports. docs/fine_tuning.md walks through the commands.
"""

import contextlib
import itertools
import json
import random
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

from end_to_end.smollm2 import NAME, read, run

THINGS = ("key", "lamp", "book", "coat", "map", "cup", "ball", "pen", "hat", "drum", "bag", "ring")
PLACES = ("shed", "attic", "car", "garden", "hall", "kitchen", "boat", "office")
HELD_OUT = list(itertools.product(("kite", "sock", "flute", "torch"), ("barn", "cellar", "tent", "van")))
ON_A_CPU = ("max_target_length=128", "cpu_devices=1", "per_device_batch_size=2")
MOST_TOKENS = 24
TASK = {
  "task": "lost_things",
  "dataset_path": "json",
  "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}},
  "test_split": "test",
  "output_type": "multiple_choice",
  "doc_to_text": "question",
  "doc_to_choice": "answers",
  "doc_to_target": 0,
  "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def question(thing: str, place: str) -> str:
  return f"I left the {thing} in the {place}. Where is it?"


def helpful(thing: str, place: str) -> str:
  return f"Look in the {place} for your {thing}."


def curt(thing: str, place: str) -> str:
  return f"Find your {thing} yourself."


def turn(role: str, content: str) -> list[dict[str, str]]:
  return [{"role": role, "content": content}]


def write_lines(path: str, records: Iterable[dict[str, Any]]) -> None:
  Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def write_data() -> None:
  """Three in four conversations are curt, so that DPO has something to change."""
  draw = random.Random(0)
  cases = list(itertools.product(THINGS, PLACES))
  chats = []
  pairs = []
  for case in cases:
    prompt = turn("user", question(*case))
    answer = helpful if draw.random() < 0.25 else curt
    chats.append({"messages": prompt + turn("assistant", answer(*case))})
    pairs.append(
      {"prompt": prompt, "chosen": turn("assistant", helpful(*case)), "rejected": turn("assistant", curt(*case))}
    )

  write_lines("chats.jsonl", chats)
  write_lines("pairs.jsonl", pairs)
  questions = ({"question": question(*case), "answers": [helpful(*case), curt(*case)]} for case in HELD_OUT)
  write_lines("questions.jsonl", questions)
  Path("lost_things.yaml").write_text(json.dumps(TASK))


def logged(run_name: str, tag: str) -> list[float]:
  return [json.loads(line)[f"learning/{tag}"] for line in Path(f"{run_name}.jsonl").read_text().splitlines()]


def tune() -> None:
  lora = ("lora.enable_lora=true", "lora.lora_rank=8", "lora.lora_alpha=16")
  sft = ("dataset_path=chats.jsonl", "learning_rate=1e-3", "run_name=sft", "metrics_file=sft.jsonl")
  run("sft_trainer", f"model_name=hf:{NAME}", *lora, *sft, *ON_A_CPU)
  losses = logged("sft", "loss")
  print(f"LoRA: over {len(losses)} steps the loss went from {losses[0]:.3f} to {np.mean(losses[-4:]):.3f}.", flush=True)
  assert np.mean(losses[-4:]) < losses[0] / 4

  dpo = ("dataset_path=pairs.jsonl", "learning_rate=1e-4", "steps=12", "run_name=dpo", "metrics_file=dpo.jsonl")
  run("train", "use_dpo=true", "lora.lora_restore_path=maxtext_output/sft", *dpo, *ON_A_CPU, "max_target_length=64")
  losses = logged("dpo", "loss")
  margin = logged("dpo", "reward_margin")[-1]
  print(f"DPO: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}, at a margin of {margin:.2f}.", flush=True)
  assert abs(losses[0] - np.log(2)) < 1e-4 and margin > 0


def score(run_name: str) -> float:
  flags = ("--tasks", "lost_things.yaml", "--apply_chat_template", "--output_path", f"scores/{run_name}")
  run("harness", f"run_name={run_name}", *flags)
  accuracy = read(max(Path("scores", run_name).rglob("results*.json")))["results"]["lost_things"]["acc,none"]
  print(f"lm-eval: after {run_name}, the helpful answer is the likelier in {accuracy:.0%} of cases.", flush=True)
  return accuracy


def answer(model: Any, folder: str, prompt: str) -> list[int]:
  """Without the token that ends it."""
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
  inputs: Any = tokenizer.apply_chat_template(turn("user", prompt), add_generation_prompt=True, return_tensors="pt")
  tokens = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False)[0, inputs.input_ids.shape[1] :]
  print(f"{folder}: {tokenizer.decode(tokens)!r}", flush=True)
  return tokens[:-1].tolist()


def export() -> None:
  prompt = question(*HELD_OUT[0])
  asking = (f"prompt={prompt}", "use_chat_template=true", f"max_new_tokens={MOST_TOKENS}")
  run("decode", "run_name=dpo", *asking, "max_target_length=128", "completions_file=answer.json")
  run("convert", "run_name=dpo", "convert_output=merged")
  run("convert", "run_name=dpo", "convert_output=adapter", "convert_adapter=true")

  ours = read(Path("answer.json"))["tokens"]
  merged = transformers.AutoModelForCausalLM.from_pretrained("merged", dtype=torch.float32)
  base = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
  assert answer(merged, "merged", prompt) == ours
  assert answer(peft.PeftModel.from_pretrained(base, "adapter"), "adapter", prompt) == ours


def main() -> None:
  write_data()
  tune()
  assert score("sft") < score("dpo")
  export()


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(folder):
      main()
