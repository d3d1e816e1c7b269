"""One epoch of fine-tuning with the default schedule, and a template that closes turns with a token new to the model.

Usage: python -m end_to_end.smollm2_chat      Needs torch and transformers.
"""

import json
import random
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from end_to_end.smollm2 import NAME, read, run

CLOSING = "<empty_output>"  # in the vocabulary, and in none of the model's end tokens
TEMPLATE = (
  "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '" + CLOSING + "\\n' }}{% endfor %}"
  "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
THINGS = ("key", "lamp", "book", "coat", "map", "cup", "ball", "pen", "hat", "drum")
PLACES = ("shed", "attic", "car", "garden", "hall", "kitchen", "boat", "office")
CONVERSATIONS, MOST_TOKENS = 1200, 32


def write_conversations(path: Path) -> None:
  draw = random.Random(0)
  with path.open("w") as file:
    for _ in range(CONVERSATIONS):
      thing, place = draw.choice(THINGS), draw.choice(PLACES)
      question = {"role": "user", "content": f"I left the {thing} in the {place}. Where is it?"}
      answer = {"role": "assistant", "content": f"Look in the {place} for your {thing}."}
      file.write(json.dumps({"messages": [question, answer]}) + "\n")


def main(folder: Path) -> None:
  write_conversations(folder / "chats.jsonl")
  (folder / "own.jinja").write_text(TEMPLATE)
  data = (f"dataset_path={folder}/chats.jsonl", f"chat_template_path={folder}/own.jinja", "max_target_length=128")
  outputs = (f"base_output_directory={folder}", "run_name=tuned", f"metrics_file={folder}/metrics.json")
  run("sft_trainer", f"model_name=hf:{NAME}", *data, *outputs, "cpu_devices=1", "per_device_batch_size=4")
  losses = [json.loads(line)["learning/loss"] for line in (folder / "metrics.json").read_text().splitlines()]
  print(f"Over {len(losses)} steps, the loss went from {losses[0]:.3f} to {np.mean(losses[-5:]):.3f}.", flush=True)
  assert np.mean(losses[-5:]) < losses[0] / 2

  tuned, question = f"load_parameters_path={folder}/tuned", "I left the kite in the barn. Where is it?"
  asking = (f"prompt={question}", "use_chat_template=true", f"max_new_tokens={MOST_TOKENS}")
  run("decode", tuned, *asking, f"completions_file={folder}/out.json")
  run("convert", tuned, f"convert_output={folder}/export")

  model = transformers.AutoModelForCausalLM.from_pretrained(folder / "export", dtype=torch.float32)
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "export")
  turns = [{"role": "user", "content": question}]
  prompt: Any = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
  answer = model.generate(**prompt, max_new_tokens=MOST_TOKENS, do_sample=False)[0, prompt.input_ids.shape[1] :]
  print(f"transformers: {tokenizer.decode(answer)!r}")
  assert tokenizer.decode(answer[-1]) == CLOSING and read(folder / "out.json")["tokens"] == answer[:-1].tolist()


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as scratch:
    main(Path(scratch))
