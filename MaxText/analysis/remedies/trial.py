"""Tries a fix as the user would: by adding its words at the end of the command."""

import itertools
from collections.abc import Callable, Iterable

from MaxText.analysis.search_space import Overrides
from MaxText.config import load_config
from MaxText.config.loader import to_arguments, with_settings
from MaxText.config.sources import OriginKind
from MaxText.sharding import audit
from MaxText.system.errors import UsageError
from MaxText.system.log import silence
from MaxText.training.setup.run_spec import RunSpec, make_run_spec
from MaxText.training.setup.topology import topology_devices

_MOST_TRIES = 48
_NOT_ON_THE_COMMAND_LINE = (OriginKind.CHECKPOINT, OriginKind.PLANNER)


def rerun_with(spec: RunSpec, overrides: Overrides) -> RunSpec | None:
  """The spec of the same command with these overrides at its end; None if that would be refused.

  The command line is read anew, since rules merge and presets object only then.
  """
  arguments = [*spec.config.arguments, *to_arguments(overrides)]
  settings = spec.config.settings
  parts = {key: setting.part for key, setting in settings.items() if setting.part is not None}
  added_later = {
    key: setting.value
    for key, setting in settings.items()
    if setting.origin.kind in _NOT_ON_THE_COMMAND_LINE and key not in overrides
  }

  try:
    with silence():
      config = load_config(arguments, spec.config.command, parts, has_own_data=spec.config.has_own_data)
      config = with_settings(config, added_later, "as before", OriginKind.CHECKPOINT)
      target = topology_devices(config) if "compile_topology" in overrides else spec.target
      is_same_model = config.model == spec.config.model and config.experts == spec.config.experts
      changed = make_run_spec(config, target, like=spec if is_same_model else None)
      changed.microbatch_size()  # refuses a batch that does not divide
  except UsageError:
    return None
  return None if audit.idle_axes(changed.weights, changed.layout) else changed


def first_that_works(spec: RunSpec, fixes: Iterable[Overrides], works: Callable[[RunSpec], bool]) -> Overrides:
  """The first fix that the command would accept and whose outcome passes `works`. Empty if there is none."""
  for fix in itertools.islice(filter(None, fixes), _MOST_TRIES):
    changed = rerun_with(spec, fix)
    if changed and works(changed):
      return fix
  return {}
