"""Seconds for each token of SmolLM2-135M on a CPU, in float32, beside transformers. Needs torch and transformers.

Usage: python -m end_to_end.benchmark_decode
"""

import statistics
import sys
import time
from collections.abc import Callable

import torch
import transformers

import MaxText
from MaxText.model.generate.decoders import decoder_for
from MaxText.model.generate.sampling import Sampler
from MaxText.model.generate.tokens import Limits, generate

NAME, PROMPT, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", list(range(1000, 1016)), 96

if __name__ == "__main__":
  model = MaxText.load(f"model_name=hf:{NAME}", "dtype=float32", "scan_layers=false")
  reader, reference = (
    decoder_for(model, False, "cpu"),
    transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32),
  )

  def ours() -> None:
    assert (
      len(list(generate(reader, model.ctx.layout, [PROMPT], Sampler(), Limits(2048, (), TOKENS), seed=0))) == TOKENS
    )

  def theirs() -> None:
    reference.generate(torch.tensor([PROMPT]), min_new_tokens=TOKENS, max_new_tokens=TOKENS, do_sample=False)

  def seconds(work: Callable[[], None]) -> float:
    began = time.perf_counter()
    work()
    return (time.perf_counter() - began) / TOKENS

  rounds = [(seconds(ours), seconds(theirs)) for _ in range(6)][1:]  # the first compiles
  own, other = map(statistics.median, zip(*rounds))
  print(f"ours {1000 * own:.1f} ms a token, transformers {1000 * other:.1f} ms, ratio {own / other:.2f} (at most 1)")
  sys.exit(own > other)
