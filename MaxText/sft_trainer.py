"""Fine-tunes a model on conversations.

Usage: python -m MaxText.sft_trainer [CONFIG.yml] [key=value ...]

It is `train` with use_sft=true, and by default with configs/sft.yml. A conversation is a line like
{"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]}

  python -m MaxText.sft_trainer model_name=hf:HuggingFaceTB/SmolLM2-135M-Instruct \\
      dataset_path=chats.jsonl per_device_batch_size=1 max_target_length=512 run_name=tuned
      Trains all the weights on the assistant's answers.
  python -m MaxText.sft_trainer model_name=hf:Qwen/Qwen3-0.6B dataset_path=chats.jsonl \\
      lora.enable_lora=true lora.lora_rank=8 lora.lora_alpha=16 learning_rate=2e-4 run_name=lora
      Trains only LoRA's adapters.

Common keys:
  The data    dataset_path, eval_dataset_path, num_epoch, chat_template_path, show_examples
  The steps   per_device_batch_size, max_target_length, learning_rate, eval_interval, eval_prompts

dry_run=true checks a command and says what it would do, without data, weights or accelerators.
"""

import sys
from collections.abc import Sequence

from MaxText.commands import cli
from MaxText.commands.dry_run import dry_run
from MaxText.config import Config
from MaxText.system.log import warn


def _warn_of_a_loss_on_all_turns(config: Config) -> None:
  if not config.data.sft_train_on_completion_only:
    warn(
      "sft_train_on_completion_only is false, so the user's turns get a loss too. To learn the answers alone, set it "
      "to true. configs/sft.yml does, and a file of your own builds on that with `base_config: sft.yml`."
    )


def _fine_tune(config: Config) -> None:
  from MaxText.commands.train import train  # loads JAX, so only once the config has passed

  _warn_of_a_loss_on_all_turns(config)
  train(config)


def _check(config: Config, earlier_problems: Sequence[str]) -> None:
  _warn_of_a_loss_on_all_turns(config)
  dry_run(config, earlier_problems)


if __name__ == "__main__":
  has_file = len(sys.argv) > 1 and "=" not in sys.argv[1] and not sys.argv[1].startswith("-")
  first, rest = (sys.argv[1], sys.argv[2:]) if has_file else ("configs/sft.yml", sys.argv[1:])
  sys.exit(cli.run("train", __doc__, _fine_tune, [first, "use_sft=true", *rest], _check))
