"""Whether a config.json describes the model that a config does."""

import math
from collections.abc import Mapping
from typing import Any

from MaxText.config import Config
from MaxText.config.hf import architecture, rope
from MaxText.config.hf.families import FAMILIES
from MaxText.config.unused import unused_keys
from MaxText.system.errors import UsageError

# The mapping of the weights makes up for these.
_FOLDED = ("mscale", "max_position_embeddings", "normalize_embedding_logits", "decoder_block")
_ALIKE = ("llama2", "mistral", "qwen3")  # the same layers
_DEFAULT_YARN_LENGTH = 163840  # base.yml's max_position_embeddings, which says nothing of a model without YaRN


def _plain_keys(config: Config) -> dict[str, Any]:
  """Each thing said in one way."""
  model, attention, keys = config.model, config.attention, config.to_dict()
  widths = ("base_num_query_heads", "base_num_kv_heads", "base_mlp_dim", "base_moe_mlp_dim")
  keys |= {key: model.widened(keys[key]) for key in widths} | rope.gain_keys(attention.rope_gain, attention.rope_factor)
  keys |= {"base_emb_dim": model.emb_dim, "base_num_decoder_layers": model.num_layers, "global_parameter_scale": 1}
  keys["mlp_activations"] = ["silu" if name == "swish" else name for name in model.mlp_activations]
  keys["n_routing_groups"] = keys["n_routing_groups"] if keys["n_routing_groups"] > 1 else -1
  if attention.rope_type == "llama3.1" and not attention.rope_use_scale:
    keys["rope_type"] = "default"
  if attention.attention_type != "local_sliding" and model.decoder_block != "gemma2":
    keys["sliding_window_size"] = 0
  return keys


def differences(config: Config, hf_config: Mapping[str, Any], cited: str) -> list[str]:
  ours, theirs, idle = _plain_keys(config), architecture.to_keys(hf_config, cited), unused_keys(config)

  def differs(key: str) -> bool:
    if key == "vocab_size":
      return ours[key] < theirs[key]
    return not math.isclose(ours[key], theirs[key]) if isinstance(ours[key], float) else ours[key] != theirs[key]

  found = [key for key in theirs if key not in (*_FOLDED, *idle) and differs(key)]
  if differs("decoder_block") and not (ours["decoder_block"] in _ALIKE and theirs["decoder_block"] in _ALIKE):
    found = ["decoder_block"]
  return [f"{config.cite(key)}, where {cited} has {theirs[key]}" for key in found]


def stated_for(config: Config) -> dict[str, Any]:
  """The config.json of an export."""
  keys, block = _plain_keys(config), config.model.decoder_block
  if keys["rope_type"] != "yarn" and keys["max_position_embeddings"] == _DEFAULT_YARN_LENGTH:
    keys["max_position_embeddings"] = (
      131072 if keys["rope_type"] == "llama3.1" else max(keys["max_target_length"], 8192)
    )
  kinds = [
    kind for kind, family in FAMILIES.items() if family.decoder_block in (_ALIKE if block in _ALIKE else (block,))
  ]
  if not kinds:
    raise UsageError(f"{config.cite('decoder_block')} has no counterpart in transformers, so it cannot be exported.")
  kinds.sort(key=lambda kind: FAMILIES[kind].decoder_block != block)
  tries = [architecture.from_keys(keys, kind, config.attention.rope_gain) for kind in kinds]
  lost = [differences(config, hf_config, f"transformers' {hf_config['model_type']}") for hf_config in tries]
  if least := min(lost, key=len):
    raise UsageError("\n".join(["transformers has no such model, so an export would give other logits:", *least]))
  return tries[lost.index([])]
