"""Continues prompts, or holds a conversation.

Usage: python -m MaxText.decode [CONFIG.yml] [key=value ...]

The text goes to standard output as it is made, and all else to standard error.

  python -m MaxText.decode model_name=hf:HuggingFaceTB/SmolLM2-135M-Instruct \\
      use_chat_template=true prompt='Say hello.'
      A published model answers.
  python -m MaxText.decode run_name=tuned chat=true system_prompt='Be brief.'
      A conversation with a run's newest checkpoint, a turn for each line that you type.
  python -m MaxText.decode run_name=first prompts_file=prompts.txt completions_file=out.jsonl \\
      decode_sampling_nucleus_p=0.9 max_new_tokens=100
      Samples a continuation of each line of a file.

dry_run=true checks a command and says what it would do, without weights or accelerators.
"""

import sys

from MaxText.commands import cli
from MaxText.commands.dry_run import dry_run
from MaxText.config import Config


def _decode(config: Config) -> None:
  from MaxText.commands.decode import decode  # loads JAX, so only once the config has passed

  decode(config)


if __name__ == "__main__":
  sys.exit(cli.run("decode", __doc__, _decode, sys.argv[1:], dry_run))
