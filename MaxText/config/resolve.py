"""Turns every default that depends on something else into a value.

Such a key is `auto` in configs/base.yml. Its section holds the value that `auto` came to, and `Config.is_auto` tells
the code for which that depends on the devices or the data.
"""

import secrets
import time
from dataclasses import replace
from typing import Any

from MaxText.config.families import all_families
from MaxText.config.hf.architecture import is_published
from MaxText.config.maxtext.tokenizers import from_the_hub
from MaxText.config.schema import Config
from MaxText.config.sections.fine_tuning import RANK_AXIS
from MaxText.config.sections.mesh import parallelism_key
from MaxText.config.sections.model import TILE_SIZES
from MaxText.config.sources import Layer, Origin, OriginKind, Setting
from MaxText.system.hardware.host import expand
from MaxText.system.hub.repository import is_hub_name

QUICKSTART_DEVICES = 8
QUICKSTART_STEPS = 200
_DEFAULT_PROMPT = "I love to"

# The keys that take `auto`, each with what that means where no rule applies. These are MaxText's defaults.
USUAL: dict[str, Any] = {
  "scan_layers": "true",
  "base_moe_mlp_dim": "7168",
  "dtype": "bfloat16",
  "weight_dtype": "float32",
  **{key: "1024" if key.endswith("_dim") else "512" for key in TILE_SIZES},
  "hardware": "tpu",
  "debug_sharding": "false",
  "num_layers_per_pipeline_stage": "1",
  "eval_data_columns": ["text"],
  "eval_dataset_name": "c4/en:3.0.1",
  "eval_split": "validation",
  "add_bos": "true",
  "optimizer_convention": "maxtext",
  "steps": "150001",
  "abort_on_nan_loss": "true",
  "hf_model_path": "",
  "log_config": "true",
  "jax_cache_dir": "~/jax_cache",
  "max_prefill_predict_length": "64",
  "decode_sampling_strategy": "greedy",
  "decode_sampling_temperature": "1.0",
}


def without_auto(setting: Setting) -> Setting:
  """The setting with its key's usual value in place of `auto`."""
  is_unset_width = setting.key == "base_moe_mlp_dim" and str(setting.value) == "-1"  # as MaxText writes it
  if setting.key in USUAL and (setting.value == "auto" or is_unset_width):
    return replace(setting, value=USUAL[setting.key], is_auto=True)
  return setting


def _derived(key: str, value: Any, reason: str, is_auto: bool = False) -> Setting:
  return Setting(key, value, Origin(OriginKind.DERIVED, reason), is_auto=is_auto)


def _fill_in_hf_model(settings: Layer) -> None:
  """A Hugging Face model brings its weights and its tokenizer, unless others are named."""
  model_name = str(settings["model_name"].value)
  if model_name.startswith("hf:") and settings["hf_model_path"].is_auto:
    settings["hf_model_path"] = _derived(
      "hf_model_path", model_name.removeprefix("hf:"), "from model_name", is_auto=True
    )

  name = str(settings["hf_model_path"].value)
  has_tokenizer = is_hub_name(name) or (name and any(expand(name).glob("tokenizer.*")))
  if has_tokenizer and not settings["tokenizer_path"].value and settings["tokenizer_type"].value != "bytes":
    settings["tokenizer_path"] = _derived("tokenizer_path", name, "the model's own")


def _fill_in_expert_width(settings: Layer) -> None:
  """Without dense MLPs, `base_mlp_dim` sizes the experts. The user's wins over a preset's or the first run's width."""
  width = settings["base_mlp_dim"]
  expert_width = settings["base_moe_mlp_dim"]
  follows = expert_width.is_auto or (width.origin.is_users and not expert_width.origin.is_users)
  family = all_families().get(str(settings["decoder_block"].value))
  if follows and family and not family.has_dense_mlp:
    settings["base_moe_mlp_dim"] = replace(width, key="base_moe_mlp_dim")


def _fill_in_family_defaults(settings: Layer) -> None:
  name = str(settings["decoder_block"].value)
  family = all_families().get(name)
  for key, value in family.defaults.items() if family else ():
    if settings[key].origin.kind is OriginKind.DEFAULT:
      settings[key] = Setting(key, value, Origin(OriginKind.DEFAULT, f"default of decoder_block={name}"))


def filled_in(given: Layer, base: Layer) -> Layer:
  """The settings with the values that are settled once, as the command line is read."""
  settings = {key: without_auto(setting) for key, setting in given.items()}
  if not settings["run_name"].value:
    name = f"{settings['model_name'].value}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    settings["run_name"] = _derived("run_name", name, "made up for this run", is_auto=True)
  if not settings["base_output_directory"].value:
    settings["base_output_directory"] = base["base_output_directory"]

  names_tfds = settings["dataset_name"].value != base["dataset_name"].value and settings["dataset_path"].value
  if names_tfds and not settings["dataset_type"].value:  # MaxText's default type
    settings["dataset_type"] = _derived("dataset_type", "tfds", "implied by dataset_name")

  if settings["lora.lora_restore_path"].value and not settings["lora.enable_lora"].origin.is_users:
    settings["lora.enable_lora"] = _derived("lora.enable_lora", "true", "implied by lora.lora_restore_path")

  _fill_in_family_defaults(settings)
  _fill_in_expert_width(settings)
  _fill_in_hf_model(settings)
  return settings | from_the_hub(settings["tokenizer_path"], settings["tokenizer_type"])


def _rule_for_adapters(config: Config) -> Layer:
  """An adapter's rank stays whole unless a rule splits it. Without a rule, the auto-sharder would be asked."""
  rules = config.mesh.logical_axis_rules
  if not config.lora.enable_lora or RANK_AXIS in dict(rules):
    return {}
  setting = config.settings["logical_axis_rules"]
  origins = setting.item_origins or (setting.origin,) * len(rules)
  origin = Origin(OriginKind.DERIVED, "for lora.enable_lora")
  return {setting.key: replace(setting, value=[*rules, (RANK_AXIS, ())], item_origins=(*origins, origin))}


def _length_within_positions(config: Config) -> Layer:
  """A length that the user has not chosen comes down to the learned positions. One of theirs is refused instead."""
  size = config.model.trainable_position_size
  is_too_long = config.model.learns_positions and config.data.max_target_length > size
  if not is_too_long or config.is_set("max_target_length"):
    return {}
  return {"max_target_length": _derived("max_target_length", size, "all of the model's learned positions")}


def following(config: Config) -> Layer:
  """The settings that follow other keys, where they have yet to. A checkpoint may change those other keys."""
  decode = config.decode
  has_temperature = not config.is_auto("decode_sampling_temperature")
  samples = has_temperature or decode.decode_sampling_top_k > 0 or decode.decode_sampling_nucleus_p > 0
  is_torchs = config.model.family and is_published(config.model.model_name, bool(config.checkpoints.hf_model_path))
  values = {
    "optimizer_convention": "torch" if is_torchs else "maxtext",
    "steps": QUICKSTART_STEPS if config.run.quickstart else USUAL["steps"],
    "eval_data_columns": list(config.data.train_data_columns),
    "eval_dataset_name": config.data.dataset_name,
    "abort_on_nan_loss": not config.failures.skip_step_on_spikes,
    "debug_sharding": config.command == "train_compile",
    "log_config": False,
    "decode_sampling_strategy": "composite" if samples else "greedy",
  }
  values = {key: value for key, value in values.items() if config.is_auto(key)}

  if config.command == "train" and config.run.quickstart and decode.prompt == _DEFAULT_PROMPT:
    values["prompt"] = "def " if config.data.kind == "built-in" else "The "
  settings = config.settings
  changed = {key: replace(settings[key], value=value) for key, value in values.items() if value != settings[key].value}
  return changed | _rule_for_adapters(config) | _length_within_positions(config)


def for_decoding(asked: Config, trained_dtype: str, platform: str) -> dict[str, Any]:
  """What `auto` means in decode: layers apart and in the type that they compute in, so that no token copies a weight.

  `asked` is the config before a checkpoint has added to it, and `trained_dtype` is `dtype` after.
  """
  dtype = "float32" if platform == "cpu" and asked.is_auto("dtype") else trained_dtype
  values = {"dtype": dtype, "weight_dtype": dtype, "scan_layers": False}
  return {key: value for key, value in values.items() if asked.is_auto(key)}


def asked_axis_sizes(config: Config, network: str, devices: int) -> dict[str, int]:
  """The `ici` or `dcn` size of each mesh axis, or -1. Those of the first run give way on other counts of devices."""
  keys = {axis: parallelism_key(network, axis) for axis in config.mesh.mesh_axes}
  sizes = {axis: config[key] for axis, key in keys.items()}
  if devices % QUICKSTART_DEVICES and config.run.quickstart and not any(map(config.is_set, keys.values())):
    return {axis: min(size, 1) for axis, size in sizes.items()}
  return sizes
