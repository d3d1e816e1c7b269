"""`dry_run=true`: checks a command with the code of a real run, and says what it would do.

It reads only what is on this host and small, such as a config.json or a checkpoint's metadata. It compiles nothing.
"""

from collections.abc import Sequence

from MaxText.config import Config
from MaxText.system import garbage, reach


def dry_run(config: Config, earlier_problems: Sequence[str] = ()) -> None:
  """`earlier_problems` are those of the config itself, which join any that are found here in one refusal."""
  with garbage.collected_seldom(), reach.this_host_only():
    from MaxText.commands.dry_run.command import check_and_describe  # loads JAX

    check_and_describe(config, earlier_problems)
