"""Layers the sources of settings in MaxText's order, and parses the result into a Config."""

import functools
import itertools
import os
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from MaxText.config import foreign, idle, validation
from MaxText.config.schema import SECTION_OF, SECTIONS, Command, Config
from MaxText.config.sources import (
  CONFIGS,
  Layer,
  Setting,
  find_config,
  read_arguments,
  read_environment,
  read_yaml,
  read_yaml_chain,
)
from MaxText.hardware.host import expand
from MaxText.hf import architecture
from MaxText.hf.repository import Repository, is_hub_name
from MaxText.messages import Refusal, suggest, warn

ALIASES = {"learning_rate_final_fraction": "cosine_learning_rate_final_fraction"}
RECORDED = "recorded in"  # starts the origin of a setting that came from a checkpoint
PLANNED = "chosen by the planner"
_RULES = "logical_axis_rules"
_NAMES_MODEL_OR_DATA = re.compile(
  r"model_name|decoder_block|base_.*_dim|base_num_.*|global_parameter_scale|load_.*_path|hf_model_path"
  r"|dataset_type|(eval_)?dataset_(path|name)|hf_(path|.*_files)|grain_.*_(files|path)"
)


def preset_names() -> list[str]:
  return sorted(path.stem for path in (CONFIGS / "models").glob("*.yml"))


@functools.cache
def default_rules() -> tuple[validation.Rule, ...]:
  return _parse(read_yaml(CONFIGS / "base.yml")[_RULES])


def _parse(setting: Setting) -> Any:
  """One setting's typed value, for the few decisions that come before the whole config exists."""
  field = SECTIONS[SECTION_OF[setting.key]].model_fields[setting.key]
  try:
    return TypeAdapter(field.rebuild_annotation()).validate_python(setting.value)
  except ValidationError as error:
    raise Refusal(_explain(setting, error.errors()[0])) from None


def _explain(setting: Setting, error: Mapping[str, Any]) -> str:
  if setting.key == _RULES and error["type"] != "value_error":
    return f"{setting}: each rule is a logical name and its mesh axes, as in [[embed, [fsdp]], [mlp, tensor]]."
  problem = error["msg"].removeprefix("Value error, ").replace("Input should be", "it should be")
  choices = re.findall(r"'([^']+)'", error.get("ctx", {}).get("expected", ""))
  return f"{setting}: {problem}.{suggest(str(error['input']), choices)}"


def _flatten(layers: Sequence[Layer]) -> Layer:
  return {
    ALIASES.get(name, name): replace(setting, key=ALIASES.get(name, name))
    for layer in layers
    for name, setting in layer.items()
  }


def _read_overrides(arguments: Layer) -> Layer:
  if not any(name.startswith("M_") for name in os.environ):
    return arguments
  environment = read_environment({*SECTION_OF, *ALIASES, *foreign.keys()})
  for name in os.environ:
    if name.startswith("M_") and name[2:].lower() not in environment and (hint := suggest(name[2:], SECTION_OF)):
      warn(f"the environment variable {name} names no key.{hint}")
  for name in environment.keys() & arguments.keys():
    raise Refusal(f"{arguments[name]} is also given as {environment[name]}. Set it in one place.")
  return environment | arguments


def _quickstart_layer(given: Layer, own_yaml: bool, command: Command) -> Layer:
  forced = _parse(given["quickstart"]) if "quickstart" in given else None
  named = own_yaml or any(_NAMES_MODEL_OR_DATA.fullmatch(name) for name in given)
  if not (command == "train" and not named if forced is None else forced):
    return {}
  layer = read_yaml(CONFIGS / "quickstart.yml")
  if any(name.startswith("ici_") and setting.by_user for name, setting in given.items()):
    return {name: setting for name, setting in layer.items() if not name.startswith("ici_")}
  return layer


def _preset_layer(settings: Layer, files: Layer, overrides: Layer) -> Layer:
  chosen = settings["model_name"]
  name = _parse(chosen)
  if name == "default":
    return {}
  if name.startswith("hf:"):
    token = _parse(settings["hf_access_token"]).get_secret_value()
    keys = architecture.to_keys(Repository(name[3:], str(chosen), token).config(), str(chosen))
    preset = {key: Setting(key, value, f"config.json of {name[3:]}", by_user=False) for key, value in keys.items()}
  elif name in preset_names():
    preset = read_yaml(CONFIGS / "models" / f"{name}.yml")
  else:
    hint = f" For a Hugging Face model, write model_name=hf:{name}." if "/" in name else suggest(name, preset_names())
    raise Refusal(f"{chosen} is not one of the presets.{hint}\nThe presets: default, {', '.join(preset_names())}.")

  def changes(layer: Layer) -> list[Setting]:
    shared = [key for key in layer if key in preset and key != _RULES]
    return [
      layer[key]
      for key in shared
      if layer[key].value != preset[key].value and _parse(layer[key]) != _parse(preset[key])
    ]

  if (changed := changes(overrides)) and not _parse(settings["override_model_config"]):
    lines = [f"{setting} changes the preset's {preset[setting.key]}." for setting in changed]
    raise Refusal("\n".join([*lines, "Add override_model_config=true if you mean it."]))
  if lost := [str(setting) for setting in changes(files) if setting.key not in overrides]:
    warn(
      f"the preset {name} wins over {', '.join(lost)}. "
      "To change a preset's key, give it on the command line with override_model_config=true."
    )
  return preset


def _merge_rules(files: Sequence[Layer], preset: Layer, overrides: Layer, replace_all: bool) -> Setting:
  """The user's YAML states the whole list. A preset or an override replaces only the rules of the names it mentions."""
  rules: list[tuple[validation.Rule, str]] = []
  setting = files[0][_RULES]
  for layer in (layer for layer in (*files, preset, overrides) if _RULES in layer):
    new = layer[_RULES]
    added = list(zip(_parse(new), new.item_origins or itertools.repeat(new.origin)))
    if new.by_user and (replace_all or layer is not overrides):
      rules, setting = added, new
    elif not (replace_all and setting.by_user):
      names = {name for (name, _), _ in added}
      rules = [*((rule, origin) for rule, origin in rules if rule[0] not in names), *added]
      setting = new if new.by_user else setting
  return replace(setting, value=[rule for rule, _ in rules], item_origins=tuple(origin for _, origin in rules))


def _typed(settings: Layer, arguments: Sequence[str], command: Command) -> Config:
  sections: dict[str, Any] = {}
  problems: dict[str, str] = {}
  for name, section in SECTIONS.items():
    try:
      sections[name] = section(**{key: settings[key].value for key in section.model_fields})
    except ValidationError as errors:
      for error in errors.errors():
        key = str(error["loc"][0])
        problems.setdefault(key, _explain(settings[key], error))
  if problems:
    raise Refusal("\n".join(problems.values()))
  return Config(**sections, settings=settings, arguments=tuple(arguments), command=command)


def with_settings(config: Config, values: Mapping[str, Any], origin: str, by_user: bool = False) -> Config:
  """The same config with some keys changed."""
  changed = {name: Setting(name, value, origin, by_user) for name, value in values.items()}
  return _typed({**config.settings, **changed}, config.arguments, config.command)


def words(overrides: Mapping[str, object]) -> list[str]:
  """As they would be typed."""

  def text(value: object) -> str:
    return (
      f"{value:.10g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
    )

  return [f"{key}={text(value)}" for key, value in overrides.items()]


def _fill_in_hf_model(settings: Layer) -> None:
  chosen = settings["model_name"]
  if str(chosen.value).startswith("hf:") and not settings["hf_model_path"].by_user:
    settings["hf_model_path"] = Setting("hf_model_path", chosen.value[3:], "from model_name", by_user=False)
  name = str(settings["hf_model_path"].value)
  has_tokenizer = is_hub_name(name) or (name and any(expand(name).glob("tokenizer.*")))
  if has_tokenizer and not settings["tokenizer_path"].value and settings["tokenizer_type"].value != "bytes":
    settings["tokenizer_path"] = Setting("tokenizer_path", name, "the model's own", by_user=False)


def _fill_in(settings: Layer, base: Layer) -> None:
  """Gives keys that were left empty the values that follow from the others."""
  if not settings["run_name"].value:
    name = f"{settings['model_name'].value}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    settings["run_name"] = Setting("run_name", name, "made up for this run", by_user=False)
  if not settings["base_output_directory"].value:
    settings["base_output_directory"] = base["base_output_directory"]
  named = settings["dataset_name"]
  if named.value != base["dataset_name"].value:
    if not settings["dataset_type"].value and settings["dataset_path"].value:  # MaxText's default type
      settings["dataset_type"] = Setting("dataset_type", "tfds", "implied by dataset_name", by_user=False)
    if not settings["eval_dataset_name"].by_user:
      settings["eval_dataset_name"] = replace(named, key="eval_dataset_name", by_user=False)
  width, expert_width = settings["base_mlp_dim"], settings["base_moe_mlp_dim"]
  if settings["decoder_block"].value in ("mixtral", "qwen3_moe") and width.by_user and not expert_width.by_user:
    settings["base_moe_mlp_dim"] = replace(width, key="base_moe_mlp_dim")


def load_config(arguments: Sequence[str], command: Command = "train") -> Config:
  """Reads a command line: an optional YAML path, then `key=value` overrides."""
  path, overrides = read_arguments(arguments)
  overrides = _flatten([_read_overrides(overrides)])
  base = read_yaml(CONFIGS / "base.yml")
  chain = read_yaml_chain(find_config(path)) if path else []
  own = [layer for layer in chain if not layer or any(setting.by_user for setting in layer.values())]
  # A packaged file in the chain: base.yml lies below everything anyway, and quickstart.yml is layered by its own key.
  packaged = [layer for layer in chain if layer not in own and layer != base]
  given = _flatten([*packaged, *own, overrides])
  quickstart = _quickstart_layer(given, bool(own), command)
  files = [base, quickstart, *(layer for layer in packaged if "quickstart" not in layer), *own]

  foreign.refuse_unknown(given)
  preset = _preset_layer(_flatten([*files, overrides]), _flatten(own), overrides)
  settings = _flatten([*files, preset, overrides])
  settings[_RULES] = _merge_rules(files, preset, overrides, _parse(settings["override_logical_axis_rules"]))
  _fill_in(settings, base)
  _fill_in_hf_model(settings)

  reads_text = command in ("train", "prepare_data", "evaluate") and settings["dataset_type"].value != "synthetic"
  foreign.screen([setting for name, setting in settings.items() if name not in SECTION_OF], reads_text)
  config = _typed(settings, arguments, command)
  user_rules = [(layer[_RULES], _parse(layer[_RULES])) for layer in (*own, overrides) if _RULES in layer]
  validation.check_rule_axes(config, user_rules, known=default_rules())
  if not config.model.is_custom:
    validation.check_rule_names(config)
  validation.check(config, command, reads_text)
  idle.warn_of_idle_keys(config, differs=lambda name: config[name] != _parse(base[name]))
  return config
