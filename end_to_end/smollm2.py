"""A published model all the way: transformers' logits and tokens, fine-tuning, and an export that generates.

Usage: python -m end_to_end.smollm2 [TEXT_FOLDER]      Needs torch and transformers, and *train.txt and *val.txt.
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

NAME, PROMPT = "HuggingFaceTB/SmolLM2-135M-Instruct", "The three most important things to know about the sea are"


def run(command: str, *keys: str) -> None:
  subprocess.run([sys.executable, "-m", f"MaxText.{command}", "dtype=float32", "log_config=false", *keys], check=True)


def read(path: Path) -> dict:
  return json.loads(path.read_text())


def compare(theirs: str, ours: str, folder: Path) -> None:
  model = transformers.AutoModelForCausalLM.from_pretrained(theirs, dtype=torch.float32)
  tokenizer = transformers.AutoTokenizer.from_pretrained(theirs)
  prompt = tokenizer(PROMPT, return_tensors="pt")
  with torch.no_grad():
    tokens = model.generate(**prompt, max_new_tokens=32, do_sample=False)
    gap = np.abs(model(tokens).logits.numpy() - MaxText.load(ours, "dtype=float32")(tokens.numpy())).max()
  run("decode", ours, f"prompt={PROMPT}", "max_new_tokens=32", f"completions_file={folder}/out.json")
  expected = [token for token in tokens[0, prompt.input_ids.shape[1] :].tolist() if token != tokenizer.eos_token_id]
  print(f"transformers: {tokenizer.decode(tokens[0])!r}\nThe logits differ by at most {gap:.2g}.", flush=True)
  assert gap < 1e-3 and read(folder / "out.json")["tokens"] == expected


def main(text: Path, folder: Path) -> None:
  published, tuned = f"model_name=hf:{NAME}", f"load_parameters_path={folder}/tuned"
  compare(NAME, published, folder)
  common = (f"base_output_directory={folder}", "max_target_length=128", "cpu_devices=2", "per_device_batch_size=2")
  losses = []
  for weights in (published, tuned):
    if weights == tuned:
      keys = ("steps=20", "learning_rate=2e-4", "save_checkpoint_on_start=false", "run_name=tuned")
      run("train", published, f"dataset_path={text}/*train.txt", *common, *keys)
    run(
      "evaluate", weights, f"dataset_path={text}/*val.txt", "eval_steps=8", f"metrics_file={folder}/loss.json", *common
    )
    losses.append(read(folder / "loss.json")["eval/avg_loss"])
  print(f"The validation loss went from {losses[0]:.3f} to {losses[1]:.3f}.", flush=True)
  assert losses[1] < losses[0]
  run("convert", tuned, f"convert_output={folder}/export")
  compare(f"{folder}/export", tuned, folder)


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    main(Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parents[2] / "shared/text").absolute(), Path(scratch))
