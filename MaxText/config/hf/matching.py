"""Whether a config.json describes the model that a config does, and the config.json that would."""

import math
from typing import Any

from MaxText.config.effects import Effect, keys_affecting
from MaxText.config.families import all_families
from MaxText.config.hf import architecture, rope
from MaxText.config.hf.model import HFConfig, HFModel, Keys
from MaxText.config.schema import Config
from MaxText.config.unused import unused_keys
from MaxText.system.errors import UsageError
from MaxText.system.log import warn

_WIDENED_KEYS = ("base_num_query_heads", "base_num_kv_heads", "base_mlp_dim", "base_moe_mlp_dim")
_OF_TRAINING = (
  *("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"),
  *("router_jitter_noise", "output_router_logits"),  # the last adds their balance loss
)
_DEFAULT_YARN_LENGTH = 163840  # base.yml's max_position_embeddings, which says nothing of a model without YaRN


def _canonical_keys(config: Config) -> Keys:
  """The config's keys with each thing said in one way, so that equal models have equal keys."""
  model = config.model
  attention = config.attention
  keys = config.to_dict()

  keys |= {key: model.widened(keys[key]) for key in _WIDENED_KEYS}
  keys |= {"base_emb_dim": model.emb_dim, "base_num_decoder_layers": model.num_layers, "global_parameter_scale": 1}
  keys |= rope.gain_keys(attention.rope_gain, attention.rope_factor if attention.rope_type == "yarn" else 1)
  keys["mlp_activations"] = ["silu" if name == "swish" else name for name in model.mlp_activations]

  if keys["n_routing_groups"] == 1:
    keys["n_routing_groups"] = -1
  if attention.rope_type == "llama3.1" and not attention.rope_use_scale:
    keys["rope_type"] = "default"
  if not config.for_model.has_sliding_window:
    keys["sliding_window_size"] = 0
  if model.family and model.family.canonical_keys:
    keys |= model.family.canonical_keys(config.for_model)
  return keys


def _families_alike(name: str) -> list[str]:
  """The families that have the same layers as this one, which comes first."""
  layers_of = {other: family.same_layers_as or other for other, family in all_families().items()}
  return [name, *(other for other in layers_of if other != name and layers_of[other] == layers_of.get(name))]


def _differs(key: str, ours: Any, theirs: Any) -> bool:
  if key == "vocab_size":  # ours may be padded
    return ours < theirs
  return not math.isclose(ours, theirs) if isinstance(ours, float) else ours != theirs


def _differences(config: Config, hf_config: HFConfig, cited: str) -> dict[str, str]:
  """A line for each key in which the two models differ."""
  ours = _canonical_keys(config)
  theirs = architecture.to_keys(hf_config, cited)
  _, hf_model = architecture.find_architecture(hf_config)
  theirs["vocab_size"] = hf_model.text_vocab_size(theirs["vocab_size"])
  if theirs["decoder_block"] in _families_alike(ours["decoder_block"]):
    ignored = {"decoder_block", *unused_keys(config)}
    ignored |= {*keys_affecting(Effect.FOLDED_SCALE), *keys_affecting(Effect.STACKING)}
    differing = [key for key in theirs if key not in ignored and _differs(key, ours[key], theirs[key])]
  else:
    differing = ["decoder_block"]
  return {key: f"{config.cite(key)}, where {cited} has {theirs[key]}" for key in differing}


def refuse_own_model(config: Config) -> None:
  """Refuses to convert a `model_class`, since nothing says which of its weights is which tensor."""
  if config.model.model_class:
    raise UsageError(
      f"{config.cite('model_class')} has no map to Hugging Face's tensors, so its weights cannot be imported or "
      "exported. Only a family of decoder_block has one; load_parameters_path loads a checkpoint of any model."
    )


def check_same_model(config: Config, hf_config: HFConfig, name: str) -> None:
  """Refuses to import another model than the config's. With override_model_config, the same weights are enough."""
  differences = _differences(config, hf_config, name)
  if not differences:
    return

  has_other_weights = any(key in differences for key in keys_affecting(Effect.WEIGHT_NAMES))
  if has_other_weights or not config.model.override_model_config:
    lines = [f"{name} is another model than this config's:", *differences.values()]
    raise UsageError("\n".join([*lines, f"model_name=hf:{name} takes its keys."]))
  warn(f"these weights were trained as another model: {'; '.join(differences.values())}.")


def warn_of_training_entries(hf_config: HFConfig, name: str) -> None:
  """Names what transformers would do only in training. Here the run's own keys decide that."""
  stated = {entry: hf_config[entry] for entry in _OF_TRAINING if hf_config.get(entry)}
  if stated:
    entries = ", ".join(f"{entry}={value!r:.20}" for entry, value in stated.items())
    warn(
      f"the config.json of {name} has {entries}, which transformers applies in training and this run does not. "
      "dropout_rate and load_balance_loss_weight are this trainer's keys for dropout and for balancing experts."
    )


def _counterparts(config: Config) -> list[HFModel]:
  family_names = _families_alike(config.model.decoder_block) if config.model.family else []
  return [hf_model for name in family_names for hf_model in all_families()[name].hf_models]


def has_counterpart(config: Config) -> bool:
  """Whether transformers has an architecture with this model's layers."""
  return bool(_counterparts(config))


def exports_prediction_layers(config: Config) -> bool:
  """Whether that architecture has a place for the layers of multi-token prediction."""
  return any(hf_model.has_prediction_layers for hf_model in _counterparts(config))


def nearest_hf_config(config: Config) -> tuple[HFConfig, list[str]]:
  """Of a model that has a counterpart: the config.json that is most like it, and a line for each key that it loses."""
  keys = _canonical_keys(config)
  if keys["rope_type"] != "yarn" and keys["max_position_embeddings"] == _DEFAULT_YARN_LENGTH:
    is_llama3 = keys["rope_type"] == "llama3.1"
    keys["max_position_embeddings"] = 131072 if is_llama3 else max(keys["max_target_length"], 8192)

  candidates = []
  for hf_model in _counterparts(config):
    hf_config = hf_model.from_keys(keys)
    lost = _differences(config, hf_config, f"transformers' {hf_config['model_type']}")
    if not lost:
      return hf_config, []
    candidates.append((hf_config, list(lost.values())))
  return min(candidates, key=lambda candidate: len(candidate[1]))


def hf_config_for(config: Config) -> HFConfig:
  """The config.json of an export. Refuses a model that transformers cannot express."""
  refuse_own_model(config)
  if not has_counterpart(config):
    raise UsageError(f"{config.cite('decoder_block')} has no counterpart in transformers, so it cannot be exported.")

  hf_config, lost = nearest_hf_config(config)
  if lost:
    raise UsageError("\n".join(["transformers has no such model, so an export would give other logits:", *lost]))
  return hf_config
