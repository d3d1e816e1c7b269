"""auto_parallelism: `plan.json` in a run's folder keeps the planner's choice, so that a resume does not change it."""

import json
from typing import Any

import jax

from MaxText.analysis import offers, search_space
from MaxText.analysis.report import terminal
from MaxText.config import Config
from MaxText.config.effects import Effect, keys_affecting
from MaxText.config.loader import to_arguments
from MaxText.config.paths import run_folder
from MaxText.system import job, storage
from MaxText.system.errors import UsageError
from MaxText.system.log import log, warn
from MaxText.training.setup.devices import DeviceSet

VERSION = 1


def _hardware(target: DeviceSet) -> list[Any]:
  """As JSON holds it. Only a `chip_file` adds a fourth item, so a plan that was kept without one stays."""
  chip = target.chip
  hardware = [chip.name if chip else target.platform, target.devices_per_slice, target.num_slices]
  if chip and chip.described:
    hardware.append(json.loads(json.dumps({name: getattr(chip, name) for name in chip.described})))
  return hardware


def _question(config: Config, target: DeviceSet) -> dict[str, Any]:
  """What the planner was asked."""
  values = config.to_dict()
  sizes = {key: values[key] for key in keys_affecting(Effect.PLAN_SIZE)}
  sizes["teacher"] = {key: value for key, value in values.items() if key.startswith("teacher.")}
  sizes["base in dtype"] = config.lora.enable_lora and config.is_auto("weight_dtype")
  return {
    "hardware": _hardware(target),
    "fixed": {key: values[key] for key in search_space.fixed_keys(config)},
    "sizes": json.loads(json.dumps(sizes)),
  }


def _kept(config: Config, question: dict[str, Any]) -> search_space.Overrides | None:
  """The overrides that the run's folder holds for the same question, if any."""
  path = run_folder(config) / "plan.json"
  if not path.exists():
    return None

  try:
    stored = json.loads(path.read_bytes())
    if stored["version"] > VERSION or not set(stored["overrides"]) <= set(search_space.KEYS):
      raise UsageError(f"{path} is from a newer release. Upgrade, or delete the file to plan anew.")
    # A key that a later release adds must not change the plan.
    is_same = all(question["sizes"].get(key, value) == value for key, value in stored["sizes"].items())
    fixed = question["fixed"]
    if not {*stored["fixed"], *stored["overrides"]} & set(search_space.SCHEDULE_KEYS):
      fixed = {key: value for key, value in fixed.items() if key not in search_space.SCHEDULE_KEYS}
    if is_same and (stored["hardware"], stored["fixed"]) == (question["hardware"], fixed):
      log(f"auto_parallelism keeps the plan in {path}: {terminal.pasteable(to_arguments(stored['overrides']))}\n")
      return dict(stored["overrides"])
  except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
    warn(f"cannot read {path}, so the run is planned anew: {storage.reason(error)}")
    return None
  log(f"The hardware or the keys are not those in {path}, so the run is planned anew.")
  return None


class KeptPlan:
  """The kept plan, or else a new one. The first process decides for all, and `config` has its overrides."""

  def __init__(self, config: Config, target: DeviceSet) -> None:
    self._question = _question(config, target)
    overrides = None
    if jax.process_index() == 0:
      overrides = _kept(config, self._question)
      if overrides is None:
        overrides = offers.best_overrides(config, target)

    self._overrides = job.gather(overrides)[0]
    self.config = offers.configured(config, self._overrides)

  def write(self) -> None:
    path = str(run_folder(self.config) / "plan.json")
    try:
      with storage.replacing(path) as file:
        file.write(json.dumps({"version": VERSION, "overrides": self._overrides, **self._question}, indent=1).encode())
    except Exception as error:  # a bucket's errors have many types
      warn(f"cannot write {path}, so a resume will plan anew: {storage.reason(error)}")
