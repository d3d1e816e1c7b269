"""RoPE's entries in config.json, and our keys for them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from MaxText.system.errors import UsageError


class _Scaling(NamedTuple):
  rope_type: str  # ours
  entries: dict[str, str]  # each with our key for it


# By their rope_type.
_SCALINGS = {
  "default": _Scaling("default", {}),
  "linear": _Scaling("default", {"factor": "rope_linear_scaling_factor"}),
  "llama3": _Scaling(
    "llama3.1",
    {
      "factor": "llama3_rope_factor",
      "low_freq_factor": "llama3_low_freq_factor",
      "high_freq_factor": "llama3_high_freq_factor",
      "original_max_position_embeddings": "llama3_original_length",
    },
  ),
  "yarn": _Scaling(
    "yarn",
    {
      "factor": "rope_factor",
      "original_max_position_embeddings": "original_max_position_embeddings",
      "beta_fast": "beta_fast",
      "beta_slow": "beta_slow",
      "truncate": "rope_truncate",
    },
  ),
  "dynamic": _Scaling("dynamic", {"factor": "rope_factor"}),
  "longrope": _Scaling(
    "longrope",
    {
      "short_factor": "longrope_short_factors",
      "long_factor": "longrope_long_factors",
      "original_max_position_embeddings": "original_max_position_embeddings",
    },
  ),
}


def yarn_gain(factor: float, strength: float = 1.0) -> float:
  """What YaRN multiplies the rotation by, in a context that was extended `factor` times."""
  return 1 + 0.1 * strength * max(math.log(factor), 0)


def gain_keys(gain: float, factor: float = 1) -> dict[str, Any]:
  """The one way to say a gain, so that equal models have equal keys. `factor` is YaRN's."""
  is_usual = gain != 1 and math.isclose(gain, yarn_gain(factor))
  return {"rope_attention_scaling": is_usual, "rope_attention_factor": 0.0 if is_usual or gain == 1 else gain}


def _implied_gain(scaling: Mapping[str, Any]) -> float:
  """The gain that transformers takes without an `attention_factor`."""
  factor = scaling["factor"]
  if scaling.get("mscale") and scaling.get("mscale_all_dim"):
    return yarn_gain(factor, scaling["mscale"]) / yarn_gain(factor, scaling["mscale_all_dim"])
  return yarn_gain(factor)


def _longrope_gain(factor: float, original_length: int) -> float:
  """The same for LongRoPE."""
  return math.sqrt(1 + math.log(factor, original_length)) if factor > 1 else 1.0


def _read_scaling(hf_config: Mapping[str, Any]) -> dict[str, Any]:
  """RoPE's entries with a `rope_type` that is implemented. transformers 4 has `rope_scaling`, 5 `rope_parameters`."""
  written = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
  scaling = {name: value for name, value in written.items() if value is not None}
  if any(isinstance(value, dict) for value in scaling.values()):
    # A family that has these takes them apart in `HFModel.completed`.
    raise UsageError(f"RoPE for each type of layer ({', '.join(scaling)}) is not implemented")

  kind = scaling.setdefault("rope_type", scaling.get("type", "default"))
  if kind not in _SCALINGS:
    raise UsageError(f"RoPE of the type {kind!r} is not implemented; these are: {', '.join(_SCALINGS)}")
  return scaling


def rotated_share(hf_config: Mapping[str, Any]) -> float:
  """The `partial_rotary_factor`, which stands among RoPE's entries or else beside them."""
  written = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
  shares = (entries.get("partial_rotary_factor") for entries in (written, hf_config))
  return next((share for share in shares if share is not None), 1.0)


def latent_score_gain(hf_config: Mapping[str, Any]) -> float:
  """What latent attention multiplies its scores by, with any scaling of RoPE that has an `mscale_all_dim`."""
  scaling = _read_scaling(hf_config)
  if scaling["rope_type"] == "default" or not scaling.get("mscale_all_dim"):
    return 1.0
  factor = scaling.get("factor") or to_keys(hf_config)["rope_factor"]
  return yarn_gain(factor, scaling["mscale_all_dim"]) ** 2


def _keys_of_kind(scaling: dict[str, Any], hf_config: Mapping[str, Any], length: int) -> dict[str, Any]:
  """Those that are more than an entry under another name. Fills in YaRN's `factor`."""
  original_length = scaling["original_max_position_embeddings"]
  match scaling["rope_type"]:
    case "yarn":
      factor = scaling.setdefault("factor", length / original_length)
      keys = gain_keys(scaling.get("attention_factor") or _implied_gain(scaling), factor)
      return keys | {"max_position_embeddings": max(length, round(original_length * factor))}
    case "dynamic":
      return {"original_max_position_embeddings": hf_config["max_position_embeddings"]}
    case "longrope":
      factor = scaling.get("factor") or hf_config["max_position_embeddings"] / original_length
      return gain_keys(scaling.get("attention_factor") or _longrope_gain(factor, original_length))
  return {}


def to_keys(hf_config: Mapping[str, Any]) -> dict[str, Any]:
  """Our keys for the RoPE of a config.json."""
  length = hf_config.get("max_position_embeddings", 2048)
  defaults = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "original_max_position_embeddings": length}
  scaling = defaults | _read_scaling(hf_config)
  kind = scaling["rope_type"]
  if hf_config.get("original_max_position_embeddings"):  # transformers prefers the one beside RoPE's entries
    scaling["original_max_position_embeddings"] = hf_config["original_max_position_embeddings"]

  keys = {
    "rope_type": _SCALINGS[kind].rope_type,
    "rope_min_timescale": 1,
    "rope_max_timescale": scaling.get("rope_theta", hf_config["rope_theta"]),
    "partial_rotary_factor": rotated_share(hf_config),
    "rope_linear_scaling_factor": 1,
    "max_position_embeddings": length,
    "mscale": scaling.get("mscale_all_dim", 0) if kind == "yarn" else 0,
  }
  keys |= _keys_of_kind(scaling, hf_config, length)
  return keys | {key: scaling[entry] for entry, key in _SCALINGS[kind].entries.items()}


def from_keys(keys: Mapping[str, Any]) -> dict[str, Any]:
  """RoPE's entries in transformers 4's form, which both versions read."""
  plain = "default" if keys["rope_linear_scaling_factor"] == 1 else "linear"
  kind = {"llama3.1": "llama3", "default": plain}.get(keys["rope_type"], keys["rope_type"])
  scaling = {"rope_type": kind, "type": kind} | {entry: keys[key] for entry, key in _SCALINGS[kind].entries.items()}

  if kind == "yarn":
    if keys["attention_type"] == "mla" and keys["mscale"]:
      scaling |= {"mscale": keys["mscale"], "mscale_all_dim": keys["mscale"]}
    usual_gain = yarn_gain(keys["rope_factor"]) if keys["rope_attention_scaling"] else 1.0
    gain = keys["rope_attention_factor"] or usual_gain
    if not math.isclose(gain, _implied_gain(scaling)):
      scaling["attention_factor"] = gain
  elif kind == "longrope":
    original_length = keys["original_max_position_embeddings"]
    factor = max(keys["max_position_embeddings"] / original_length, 1.0)
    scaling["factor"] = factor
    gain = keys["rope_attention_factor"] or 1.0
    if not math.isclose(gain, _longrope_gain(factor, original_length)):
      scaling["attention_factor"] = gain

  entries = {"rope_theta": keys["rope_max_timescale"], "rope_scaling": None if kind == "default" else scaling}
  if kind == "dynamic":
    entries["max_position_embeddings"] = keys["original_max_position_embeddings"]
  return entries
