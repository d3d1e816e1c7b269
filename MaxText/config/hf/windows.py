"""transformers' decoders whose `layer_types` give some layers a window, and perhaps another RoPE."""

from collections.abc import Iterator
from typing import Any, ClassVar

from MaxText.config.hf import rope
from MaxText.config.hf.intervals import repeated, shortest_period
from MaxText.config.hf.model import HFConfig, HFModel, Keys
from MaxText.config.sections.model import FULL, SLIDING
from MaxText.system.errors import UsageError


class Windowed(HFModel):
  """Any `layer_types` work. A subclass's method of that name gives those of a config.json that lists none."""

  entries = HFModel.entries | {"sliding_window": "sliding_window_size", "attention_bias": "attention_bias"}

  def completed(self, hf_config: HFConfig) -> HFConfig:
    whole = super().completed(hf_config)
    layers = whole["num_hidden_layers"]
    types = whole.get("layer_types") or self.layer_types(whole)
    if len(types) != layers:
      raise UsageError(f"layer_types has {len(types)} entries for {layers} layers")
    if SLIDING in types and not whole["sliding_window"]:
      raise UsageError(f"layers of the type {SLIDING} need a sliding_window")
    return whole | {"layer_types": types}

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config | {"layer_types": None})
    yield from (f"the layer type {name!r:.60}" for name in sorted(set(hf_config["layer_types"]) - {SLIDING, FULL}))

  def to_keys(self, hf_config: HFConfig) -> Keys:
    keys = super().to_keys(hf_config) | {"layer_types": shortest_period(hf_config["layer_types"])}
    return keys if SLIDING in keys["layer_types"] else keys | {"sliding_window_size": 0}

  def from_keys(self, keys: Keys) -> HFConfig:
    """transformers may want a window's size even where no layer has one."""
    hf_config = super().from_keys(keys)
    return hf_config | {
      "layer_types": repeated(keys["layer_types"], hf_config["num_hidden_layers"]),
      "sliding_window": hf_config["sliding_window"] or self.defaults["sliding_window"],
    }


class TwoRopes(Windowed):
  """Layers with a window have plain RoPE with a base of their own. Any scaling is for the others alone.

  A completed config.json has the others' as `rope_parameters`, and theirs as `local_rope_parameters`.
  """

  local_theta_entry: ClassVar[str] = ""  # that has the base outside `rope_parameters`, if any does
  usual_local_theta: ClassVar[float]

  def completed(self, hf_config: HFConfig) -> HFConfig:
    whole = super().completed(hf_config)
    by_type = whole.get("rope_parameters") or {}
    if others := sorted(by_type.keys() - {SLIDING, FULL}):
      raise UsageError(f"rope_parameters has {others[0]!r:.60}, which transformers reads only within a layer's type")

    scaling = whole.get("rope_scaling") or {}
    full = (by_type.get(FULL) or {"rope_type": "default"}) | scaling
    if "rope_type" not in scaling and scaling.get("type") not in (None, full.get("rope_type", full.get("type"))):
      raise UsageError("rope_scaling has `type` for `rope_type`, which only transformers 4 applies to this model")
    # With a RoPE for each type of layer, transformers looks for neither of these where it stands.
    full.pop("truncate", None)
    whole.pop("original_max_position_embeddings", None)

    theta = whole.get(self.local_theta_entry, self.usual_local_theta)
    local = {"rope_theta": theta} | (by_type.get(SLIDING) or {})
    return whole | {"rope_scaling": None, "rope_parameters": full, "local_rope_parameters": local}

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    local = hf_config["local_rope_parameters"]
    kind = local.get("rope_type", local.get("type", "default"))
    if SLIDING in hf_config["layer_types"] and kind != "default":
      yield f"RoPE of the type {kind!r:.60} in layers of the type {SLIDING}"
    if (share := rope.rotated_share({"rope_parameters": local})) != 1:
      yield f"partial_rotary_factor={share}"

  def to_keys(self, hf_config: HFConfig) -> Keys:
    return super().to_keys(hf_config) | {"local_rope_max_timescale": hf_config["local_rope_parameters"]["rope_theta"]}

  def from_keys(self, keys: Keys) -> HFConfig:
    """In transformers 4's form where that can say it."""
    hf_config = super().from_keys(keys)
    theta = keys["local_rope_max_timescale"]
    if self.local_theta_entry:
      return hf_config | {self.local_theta_entry: theta}
    if theta == self.usual_local_theta:
      return hf_config

    plain: dict[str, Any] = {"rope_type": "default"}
    full = (hf_config["rope_scaling"] or plain) | {"rope_theta": hf_config["rope_theta"]}
    return hf_config | {"rope_parameters": {FULL: full, SLIDING: plain | {"rope_theta": theta}}}
