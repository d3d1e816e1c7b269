"""Trains a language model, from scratch or from a checkpoint.

Usage: python -m MaxText.train [CONFIG.yml] [key=value ...]

  python -m MaxText.train debug_sharding=true
      A first run: a small mixture of experts on built-in text, with its sharding table.
  python -m MaxText.train quickstart=true dataset_path=my_text.txt steps=500 run_name=mine
      The same model on your text. The same run_name resumes a run.
  python -m MaxText.train model_name=llama3.1-8b dataset_path='corpus/*.jsonl' \\
      tokenizer_path=meta-llama/Llama-3.1-8B ici_tensor_parallelism=4 run_name=first
      A preset on your text and your accelerators.
  python -m MaxText.train model_name=hf:HuggingFaceTB/SmolLM2-135M dataset_path='corpus/*.jsonl' \\
      per_device_batch_size=1 max_target_length=512 run_name=continued
      Goes on training a published model.

Common keys:
  The model   model_name, load_parameters_path, lora.enable_lora
  The data    dataset_path, tokenizer_path, max_target_length, eval_dataset_path, eval_interval
  The steps   steps, per_device_batch_size, gradient_accumulation_steps, learning_rate, opt_type
  The mesh    auto_parallelism, ici_fsdp_parallelism, ici_tensor_parallelism, remat_policy
  The run     run_name, base_output_directory, checkpoint_period

dry_run=true checks a command and says what it would do, without data, weights or accelerators.
"""

import sys

from MaxText.commands import cli
from MaxText.commands.dry_run import dry_run
from MaxText.config import Config
from MaxText.system import garbage


def _train(config: Config) -> None:
  with garbage.collected_seldom():
    from MaxText.commands.train import train  # loads JAX, so only once the config has passed

  train(config)


if __name__ == "__main__":
  sys.exit(cli.run("train", __doc__, _train, sys.argv[1:], dry_run))
