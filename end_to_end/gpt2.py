"""The real GPT-2 against transformers: its logits and greedy text, before and after two steps of fine-tuning.

Usage: python -m end_to_end.gpt2 [NAME]      Needs torch and transformers, and downloads the model, of 550 MB.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import MaxText

PROMPTS = ("The three most important things to know about the sea are", "def fibonacci(n):\n", "Zürich — 東京 is")
NEW_TOKENS = 32
TEXT = (Path(__file__).parents[1] / "LICENSE").read_text()  # longer than GPT-2's 1,024 positions
# At a few tokens GPT-2 magnifies float32's rounding a hundredfold. So the reference is transformers in float64, and we
# may be so many times as far from that as transformers in float32 is.
MOST_RATIO = 3


def run(command: str, *keys: str) -> str:
  """Returns its standard output."""
  arguments = [sys.executable, "-m", f"MaxText.{command}", *keys]
  return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True).stdout


def write_records(path: Path, records: list[dict[str, str]]) -> None:
  path.write_text("".join(json.dumps(record) + "\n" for record in records))


def compare_logits(name: str, ours: str) -> np.ndarray:
  """On one row that uses every position. Returns the last logits."""
  model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
  tokenizer = transformers.AutoTokenizer.from_pretrained(name)
  tokens = tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=model.config.n_positions).input_ids
  with torch.no_grad():
    theirs = model(tokens).logits.numpy()
    exact = model.double()(tokens).logits.float().numpy()
  del model
  logits = np.asarray(MaxText.load(ours, "dtype=float32")(tokens.numpy()))

  print(f"Over {tokens.shape[1]:,} tokens, with logits of up to {np.abs(exact).max():.0f}, the gap to float64 is:")
  our_gaps, their_gaps = (np.abs(each - exact).max(-1) for each in (logits, theirs))  # [1, tokens]
  for summary in (np.median, np.max):
    print(f"  {summary.__name__}: {summary(our_gaps):.2g}, and transformers' own {summary(their_gaps):.2g}", flush=True)
    assert summary(our_gaps) < MOST_RATIO * summary(their_gaps)
  return logits[0, -1].copy()


def compare_text(name: str, ours: str, folder: Path) -> None:
  model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
  tokenizer = transformers.AutoTokenizer.from_pretrained(name)
  write_records(folder / "prompts.jsonl", [{"prompt": prompt} for prompt in PROMPTS])
  files = (f"prompts_file={folder}/prompts.jsonl", f"completions_file={folder}/out.jsonl")
  run("decode", ours, f"max_new_tokens={NEW_TOKENS}", "dtype=float32", *files)

  records = map(json.loads, (folder / "out.jsonl").read_text().splitlines())
  for prompt, record in zip(PROMPTS, records, strict=True):
    inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id)
    expected = tokenizer.decode(tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False)
    text = prompt + record["completion"]
    print(f"transformers: {expected!r}\nours:         {text!r}", flush=True)
    assert text == expected


def fine_tune(published: str, folder: Path) -> None:
  write_records(folder / "text.jsonl", [{"text": TEXT}])
  data = (f"dataset_path={folder}/text.jsonl", "max_target_length=128", "per_device_batch_size=1", "cpu_devices=1")
  steps = ("steps=2", "learning_rate=1e-4", "warmup_steps_fraction=0", "dtype=float32")
  outputs = (f"base_output_directory={folder}", "run_name=tuned", "save_checkpoint_on_start=false")
  log = run("train", published, *data, *steps, *outputs)
  print(*(line for line in log.splitlines() if line.startswith("completed step")), sep="\n", flush=True)


def main(name: str, folder: Path) -> None:
  published = f"model_name=hf:{name}"
  tuned = f"load_parameters_path={folder}/tuned"
  export = str(folder / "export")
  fine_tune(published, folder)
  run("convert", tuned, f"convert_output={export}")

  compare_text(name, published, folder)
  compare_text(export, tuned, folder)
  moved = np.abs(compare_logits(name, published) - compare_logits(export, f"model_name=hf:{export}")).max()
  print(f"Fine-tuning moved the last logits by up to {moved:.2g}.")
  assert moved > 0.01


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    main(sys.argv[1] if sys.argv[1:] else "openai-community/gpt2", Path(scratch))
