"""From config.json to our keys, and back."""

from collections.abc import Mapping
from typing import Any

from MaxText.config.hf import rope
from MaxText.config.hf.families import FAMILIES, HFFamily
from MaxText.system.errors import UsageError, first_line
from MaxText.system.phrases import abbreviate

MOST_STATED_LAYERS = 10**6
_ACTIVATIONS = {"silu": "silu", "gelu_pytorch_tanh": "gelu", "relu": "relu", "swish": "silu", "gelu_new": "gelu"}
# What a family does not mention, it does not have.
_ABSENT = {
  "global_parameter_scale": 1,
  "attention_type": "global",
  "use_qk_norm": False,
  "attn_logits_soft_cap": 0,
  "final_logits_soft_cap": 0,
  "normalize_embedding_logits": False,
}
_NULL_IF_ZERO = ("sliding_window", "q_lora_rank", "final_logit_softcapping", "attn_logit_softcapping")


def family_of(hf_config: Mapping[str, Any]) -> HFFamily:
  if (family := FAMILIES.get(str(hf_config.get("model_type")))) is None:
    raise UsageError(f"model_type={hf_config.get('model_type')!r} is not implemented; these are: {', '.join(FAMILIES)}")
  return family


def completed(hf_config: Mapping[str, Any]) -> dict[str, Any]:
  """With what transformers takes for the entries that are left out."""
  whole = {**family_of(hf_config).defaults, **hf_config}
  for name in ("num_hidden_layers", "num_attention_heads", "hidden_size"):
    if not isinstance(whole[name], int) or whole[name] < 1:
      raise UsageError(f"{name}={whole[name]!r} is no positive whole number")
  if whole["num_hidden_layers"] > MOST_STATED_LAYERS:  # a list of them is made before the config's own limit is checked
    raise UsageError(f"num_hidden_layers={whole['num_hidden_layers']} is above the limit of {MOST_STATED_LAYERS:,}")
  heads = whole["num_attention_heads"]
  return whole | {
    "num_key_value_heads": whole.get("num_key_value_heads") or heads,
    "head_dim": whole.get("head_dim") or whole["hidden_size"] // heads,
    "num_experts": whole.get("num_experts") or whole.get("num_local_experts"),
  }


def _unimplemented(hf_config: Mapping[str, Any], family: HFFamily) -> list[str]:
  layers, quantization = hf_config["num_hidden_layers"], hf_config.get("quantization_config") or {}
  kinds = ["sliding_attention", "full_attention"] if len(family.blocks) > 1 else ["full_attention"]
  required = {"attention_bias": False, "layer_types": kinds * (layers // len(kinds)), **family.required}
  found = [
    f"{name}={hf_config[name]!r:.60}" for name, value in required.items() if hf_config.get(name) not in (None, value)
  ]
  found += [f"the head {name}" for name in hf_config.get("architectures") or () if not name.endswith("ForCausalLM")]
  if layers % len(family.blocks):
    found.append(f"an odd num_hidden_layers={layers}")
  if quantization and not (quantization.get("quant_method") == "fp8" and quantization.get("weight_block_size")):
    found.append(f"quantization_config with quant_method={quantization.get('quant_method')!r}")
  if hf_config.get("topk_method", "greedy") not in ("greedy", "group_limited_greedy", "noaux_tc"):
    found.append(f"topk_method={hf_config['topk_method']!r}")
  return found


def _keys(hf_config: Mapping[str, Any]) -> dict[str, Any]:
  family, hf_config = family_of(hf_config), completed(hf_config)
  activation = hf_config[family.activation_entry] or family.defaults[family.activation_entry]
  if activation == "gelu" and family.scales_embedding:  # Gemma's first files say so, and mean the tanh form
    activation = "gelu_pytorch_tanh"
  unknown = [] if activation in _ACTIVATIONS else [f"{family.activation_entry}={activation!r}"]
  if found := _unimplemented(hf_config, family) + unknown:
    raise UsageError(f"{abbreviate(found)}: not implemented")
  keys = {"decoder_block": family.decoder_block, **_ABSENT, **family.implied, **rope.to_keys(hf_config)}
  keys |= {key: hf_config[entry] or 0 for entry, key in family.entries.items()}
  keys["base_num_decoder_layers"] = hf_config["num_hidden_layers"] // len(family.blocks)
  keys["mlp_activations"] = [_ACTIVATIONS[activation], "linear"]
  if keys.get("sliding_window_size") and len(family.blocks) == 1:
    keys["attention_type"] = "local_sliding"
  if "topk_method" in family.defaults:
    is_grouped = hf_config["topk_method"] != "greedy" and (hf_config.get("n_group") or 1) > 1
    keys["n_routing_groups"] = hf_config["n_group"] if is_grouped else -1
    keys |= {"topk_routing_group": hf_config["topk_group"]} if is_grouped else {}
  return keys


def to_keys(hf_config: Mapping[str, Any], cited: str) -> dict[str, Any]:
  try:
    return _keys(hf_config)
  except UsageError as refusal:
    raise UsageError(f"The config.json of {cited} cannot be used: {refusal}. Choose another model.") from None
  except KeyError as error:
    raise UsageError(f"The config.json of {cited} lacks the entry {error}. Add it.") from None
  except (TypeError, ValueError, AttributeError, ArithmeticError) as error:
    raise UsageError(
      f"The config.json of {cited} has a value of the wrong kind: {first_line(error)}. Mend it."
    ) from None


def from_keys(keys: Mapping[str, Any], model_type: str, rope_gain: float) -> dict[str, Any]:
  """The nearest that this family can say. `to_keys` of it shows what is lost."""
  family, activation = FAMILIES[model_type], keys["mlp_activations"][0]
  hf_config = {
    "architectures": [family.architecture],
    "model_type": model_type,
    "attention_bias": False,
    **family.required,
  }
  hf_config |= {
    entry: keys[key] or (None if entry in _NULL_IF_ZERO else keys[key]) for entry, key in family.entries.items()
  }
  hf_config |= rope.from_keys(keys, rope_gain) | {
    "num_hidden_layers": keys["base_num_decoder_layers"] * len(family.blocks),
    "max_position_embeddings": keys["max_position_embeddings"],
    family.activation_entry: next((theirs for theirs, ours in _ACTIVATIONS.items() if ours == activation), "silu"),
  }
  if "query_pre_attn_scalar" in family.defaults:
    hf_config["query_pre_attn_scalar"] = keys["head_dim"]
  if "topk_method" in family.defaults:
    groups, method = keys["n_routing_groups"], family.defaults["topk_method"]
    hf_config |= {
      "num_key_value_heads": keys["base_num_query_heads"],
      "n_group": max(groups, 1),
      "topk_group": keys["topk_routing_group"] if groups > 0 else 1,
      "topk_method": "group_limited_greedy" if method == "greedy" and groups > 0 else method,
      "num_nextn_predict_layers": 0,
    }
  return hf_config
