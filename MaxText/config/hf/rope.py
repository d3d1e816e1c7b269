"""RoPE's entries in config.json, and our keys for them."""

import math
from collections.abc import Mapping
from typing import Any

from MaxText.system.errors import UsageError

_SCALINGS: dict[str, tuple[str, dict[str, str]]] = {
  "default": ("default", {}),
  "linear": ("default", {"factor": "rope_linear_scaling_factor"}),
  "llama3": (
    "llama3.1",
    {
      "factor": "llama3_rope_factor",
      "low_freq_factor": "llama3_low_freq_factor",
      "high_freq_factor": "llama3_high_freq_factor",
      "original_max_position_embeddings": "llama3_original_length",
    },
  ),
  "yarn": (
    "yarn",
    {
      "factor": "rope_factor",
      "original_max_position_embeddings": "original_max_position_embeddings",
      "beta_fast": "beta_fast",
      "beta_slow": "beta_slow",
      "truncate": "rope_truncate",
    },
  ),
}


def yarn_gain(factor: float, strength: float = 1.0) -> float:
  return 1 + 0.1 * strength * max(math.log(factor), 0)


def gain_keys(gain: float, factor: float) -> dict[str, Any]:
  """The one way to say a gain, so that equal models have equal keys."""
  is_usual = gain != 1 and math.isclose(gain, yarn_gain(factor))
  return {"rope_attention_scaling": is_usual, "rope_attention_factor": 0.0 if is_usual or gain == 1 else gain}


def _implied_gain(scaling: Mapping[str, Any]) -> float:
  factor, own, overall = scaling["factor"], scaling.get("mscale"), scaling.get("mscale_all_dim")
  return yarn_gain(factor, own) / yarn_gain(factor, overall) if own and overall else yarn_gain(factor)


def to_keys(hf_config: Mapping[str, Any]) -> dict[str, Any]:
  """transformers 4 writes `rope_scaling` and `rope_theta`, and 5 writes `rope_parameters`."""
  scaling = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
  scaling = {name: value for name, value in scaling.items() if value is not None}
  kind, length = (
    scaling.get("rope_type", scaling.get("type", "default")),
    hf_config.get("max_position_embeddings", 2048),
  )
  if kind not in _SCALINGS:
    raise UsageError(f"RoPE of the type {kind!r} is not implemented; these are: {', '.join(_SCALINGS)}")
  if (part := scaling.get("partial_rotary_factor", hf_config.get("partial_rotary_factor"))) not in (None, 1):
    raise UsageError(f"partial_rotary_factor={part} is not implemented")
  scaling = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "original_max_position_embeddings": length} | scaling
  keys = {
    "rope_type": _SCALINGS[kind][0],
    "rope_min_timescale": 1,
    "rope_max_timescale": scaling.get("rope_theta", hf_config["rope_theta"]),
    "rope_linear_scaling_factor": 1,
    "max_position_embeddings": length,
    "mscale": scaling.get("mscale_all_dim", 0) if kind == "yarn" else 0,
  }
  if kind == "yarn":
    original = scaling["original_max_position_embeddings"]
    factor = scaling.setdefault("factor", length / original)
    keys |= gain_keys(scaling.get("attention_factor") or _implied_gain(scaling), factor)
    keys["max_position_embeddings"] = max(length, round(original * factor))
  return keys | {key: scaling[entry] for entry, key in _SCALINGS[kind][1].items()}


def from_keys(keys: Mapping[str, Any], gain: float) -> dict[str, Any]:
  """In the older form, which both versions read."""
  plain = "default" if keys["rope_linear_scaling_factor"] == 1 else "linear"
  kind = {"llama3.1": "llama3", "yarn": "yarn"}.get(keys["rope_type"], plain)
  scaling = {"rope_type": kind, "type": kind} | {entry: keys[key] for entry, key in _SCALINGS[kind][1].items()}
  if kind == "yarn":
    if keys["attention_type"] == "mla" and keys["mscale"]:
      scaling |= {"mscale": keys["mscale"], "mscale_all_dim": keys["mscale"]}
    if not math.isclose(gain, _implied_gain(scaling)):
      scaling["attention_factor"] = gain
  return {"rope_theta": keys["rope_max_timescale"], "rope_scaling": None if kind == "default" else scaling}
