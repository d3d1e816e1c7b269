"""Shows the sharding and memory on a pod that you do not have, on a CPU.

Usage: python -m MaxText.train_compile [CONFIG.yml] [key=value ...]

  python -m MaxText.train_compile compile_topology=v5p-256 model_name=llama3.1-70b \\
      per_device_batch_size=2
      The table, then the TPU compiler's memory figures and collectives, and what to change.
      Without that compiler: an estimate, and a verdict on whether the step fits.
  python -m MaxText.train_compile compile_topology=h100-8 model_name=llama3.1-8b \\
      per_device_batch_size=1
      The same with XLA's GPU compiler, which ./setup.sh or the `gpu-compile` extra installs.
  python -m MaxText.train_compile compile_topology=v6e-256 model_name=mixtral-8x7b skip_compile=true
      Only the table.
  python -m MaxText.train_compile compile_topology=h100-64 model_name=llama3.1-8b \\
      explain_sharding='*mlp*' sharding_report=report.html
      Why those weights are split as they are, and a page with all of it.

dry_run=true only checks the command, in about a second.
"""

import sys

from MaxText.commands import cli
from MaxText.commands.dry_run import dry_run
from MaxText.config import Config


def _compile(config: Config) -> None:
  from MaxText.commands.compile import compile_ahead  # loads JAX, so only once the config has passed

  compile_ahead(config)


if __name__ == "__main__":
  sys.exit(cli.run("train_compile", __doc__, _compile, sys.argv[1:], dry_run))
