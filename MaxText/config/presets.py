"""The keys that `model_name` sets: those of a file in configs/models/, or of a Hugging Face model's config.json."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from MaxText.config.families import all_families
from MaxText.config.family import BlockSize, Family, mlp_size
from MaxText.config.hf import architecture
from MaxText.config.maxtext.tokenizers import hub_names
from MaxText.config.parsing import parse, parse_sections
from MaxText.config.resolve import without_auto
from MaxText.config.schema import SECTION_OF
from MaxText.config.sources import CONFIGS, Layer, Origin, OriginKind, Setting, base_layer, read_yaml
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository
from MaxText.system.log import warn
from MaxText.system.phrases import suggest
from MaxText.system.problems import Problems

_ONLY_IN_MAXTEXT = (
  "gemma4",
  "deepseek3.2",
  "deepseek4",
  "deepseek-custom",
  "qwen3-vl",
  "qwen3-omni",
  "qwen3-custom",
  "envy",
)


def preset_names() -> list[str]:
  return sorted(path.stem for path in (CONFIGS / "models").glob("*.yml"))


def preset_keys(name: str) -> dict[str, Any]:
  """The keys of a packaged preset's model, over the defaults."""
  layer = base_layer() | read_yaml(CONFIGS / "models" / f"{name}.yml")
  settings = {key: without_auto(setting) for key, setting in layer.items()}
  sections = parse_sections(settings, ("model", "attention", "experts", "family_keys"))
  return {key: value for section in sections.values() for key, value in section}


class Size(NamedTuple):
  total: int
  active: int  # for one token
  layers: int  # as published, where one of ours may be several blocks


def _attention_size(keys: Mapping[str, Any]) -> int:
  width = keys["base_emb_dim"]
  heads = keys["base_num_query_heads"]
  if keys["attention_type"] != "mla":
    return 2 * width * keys["head_dim"] * (heads + keys["base_num_kv_heads"])

  rope = keys["qk_rope_head_dim"]
  query_width = heads * (keys["qk_nope_head_dim"] + rope)
  query = keys["q_lora_rank"] * (width + query_width) or width * query_width
  key_value = width * rope + keys["kv_lora_rank"] * (width + heads * (keys["qk_nope_head_dim"] + keys["v_head_dim"]))
  return query + key_value + heads * keys["v_head_dim"] * width


def _block_size(keys: Mapping[str, Any], family: Family, index: int) -> BlockSize:
  has_experts = family.has_experts and index >= keys["first_num_dense_layers"]
  shared_experts = keys["shared_experts"] if "shared_experts" in family.reads else 0
  mlp_width = shared_experts * keys["base_moe_mlp_dim"] if has_experts else keys["base_mlp_dim"]
  usual = BlockSize(_attention_size(keys), mlp_size(keys, mlp_width), has_experts)
  return family.block_size(keys, index, usual) if family.block_size else usual


def preset_size(keys: Mapping[str, Any]) -> Size:
  """The parameters in a preset's matrices, for a list that cannot wait for JAX to trace each model."""
  family = all_families()[keys["decoder_block"]]
  width = keys["base_emb_dim"]
  layers = keys["base_num_decoder_layers"] * max((model.blocks_per_layer for model in family.hf_models), default=1)
  blocks = [_block_size(keys, family, index) for index in range(layers)]
  sparse_layers = sum(block.has_experts for block in blocks)

  embeddings = keys["vocab_size"] * width * (1 if keys["logits_via_embedding"] else 2)
  embeddings += max(keys["trainable_position_size"], 0) * width
  routers = sparse_layers * width * keys["num_experts"]
  always = embeddings + routers + sum(block.attention + block.mlp for block in blocks)
  has_biases = keys["mlp_bias"] and "mlp_bias" in family.reads
  biases = 2 * keys["base_moe_mlp_dim"] + width if has_biases else 0
  routed = sparse_layers * (mlp_size(keys, keys["base_moe_mlp_dim"]) + biases)
  return Size(always + routed * keys["num_experts"], always + routed * keys["num_experts_per_tok"], layers)


def _read_preset(name: str, settings: Layer) -> Layer:
  cited = str(settings["model_name"])
  if name.startswith("hf:"):
    hf_name = name.removeprefix("hf:")
    token = parse(settings["hf_access_token"]).get_secret_value()
    keys = architecture.to_keys(architecture.read_config(Repository(hf_name, cited, token)), cited)
    origin = Origin(OriginKind.PRESET, f"config.json of {hf_name}")
    return {key: Setting(key, value, origin) for key, value in keys.items()}

  names = preset_names()
  if name in hub_names():  # MaxText's llama3.1-8b-Instruct is llama3.1-8b with another tokenizer
    name = name.removesuffix("-Instruct")
  if name not in names and name.startswith(_ONLY_IN_MAXTEXT):
    raise UsageError(
      f"{cited} is a model of MaxText's that is not implemented. `python -m MaxText presets` lists those that are."
    )
  if name not in names:
    hint = f" For a Hugging Face model, write model_name=hf:{name}." if "/" in name else suggest(name, names)
    raise UsageError(f"{cited} is not one of the presets.{hint}\nThe presets: default, {', '.join(names)}.")
  return read_yaml(CONFIGS / "models" / f"{name}.yml")


def _conflicts(layer: Layer, preset: Layer) -> list[Setting]:
  """The layer's settings to which the preset gives another value.

  Rules are merged instead, and a key that is not implemented changes nothing.
  """
  shared = [key for key in layer if key in preset and key in SECTION_OF and key != "logical_axis_rules"]
  spelt_otherwise = [key for key in shared if layer[key].value != preset[key].value]
  return [layer[key] for key in spelt_otherwise if parse(layer[key]) != parse(preset[key])]


def preset_layer(settings: Layer, own_files: Layer, overrides: Layer, problems: Problems) -> Layer:
  """The preset that `settings` name. It wins over the user's files, and gives way only to an override that insists."""
  name = parse(settings["model_name"])
  if name == "default":
    return {}
  preset = _read_preset(name, settings)

  changed = _conflicts(overrides, preset)
  if changed and not parse(settings["override_model_config"]):
    lines = [f"{setting} changes the preset's {preset[setting.key]}." for setting in changed]
    problems.add(*lines, "Add override_model_config=true if you mean it.")

  lost = [str(setting) for setting in _conflicts(own_files, preset) if setting.key not in overrides]
  if lost:
    warn(
      f"the preset {name} wins over {', '.join(lost)}. "
      "To change a preset's key, give it on the command line with override_model_config=true."
    )
  if settings["model_class"].value:
    warn(
      f"{settings['model_class']} takes the place of the preset {name}'s model, and gets only the keys that it reads."
    )
  return preset
