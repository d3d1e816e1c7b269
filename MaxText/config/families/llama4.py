"""Llama 4: attention in chunks between layers without RoPE, and experts in every layer or in every few."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from MaxText.config.family import BlockSize, Family, mlp_size
from MaxText.config.hf import intervals
from MaxText.config.hf.model import HFConfig, HFModel, Keys, mlp_tensors
from MaxText.config.hf.storage import Storage, fused
from MaxText.config.sections.section import Effect, Section, Unused, key
from MaxText.config.sections.values import NonNegative, Size
from MaxText.config.views import ModelConfig

_EXPERTS = "Llama4MoEBlock_0/MoeBlock_0"


class Llama4Keys(Section):
  interleave_moe_layer_step: Size = key(
    "Llama 4: the last of every so many layers has experts, and the others a dense MLP.", affects={Effect.WEIGHT_NAMES}
  )
  temperature_tuning: bool = key("Llama 4: layers without RoPE sharpen the attention of a document's later tokens.")
  temperature_tuning_floor_scale: Size = key("Llama 4: that sharpens a step further after every so many tokens.")
  temperature_tuning_scale: NonNegative = key("Llama 4: the s in 1 + s ln(1 + steps), which multiplies the scores.")


def _problems(config: ModelConfig) -> Iterator[str]:
  if config.attention.attention_type not in ("global", "chunk"):
    yield (
      f"{config.cite('decoder_block')} attends within chunk_attn_window_size where it has RoPE, and otherwise "
      f"globally. Remove {config.cite('attention_type')}."
    )


def _unused(config: ModelConfig) -> Iterator[Unused]:
  if not 0 < config.attention.nope_layer_interval <= config.model.num_layers:
    yield Unused(["temperature_tuning*"], "where every layer has RoPE")
  if not config["temperature_tuning"]:
    yield Unused(["temperature_tuning_*"], "without temperature_tuning")
  if config["interleave_moe_layer_step"] == 1:
    yield Unused(["base_mlp_dim"], "where every layer has experts, which have base_moe_mlp_dim")


class Llama4(HFModel):
  model_types = ("llama4_text",)
  architecture = "Llama4ForCausalLM"
  wrappers = ("llama4",)
  defaults = HFModel.defaults | {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000,
    "num_local_experts": 16,
    "num_experts_per_tok": 1,
    "interleave_moe_layer_step": 1,
    "no_rope_layer_interval": 4,
    "use_qk_norm": True,
    "attention_chunk_size": 8192,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
    "attn_scale": 0.1,
  }
  entries = HFModel.entries | {
    "intermediate_size": "base_moe_mlp_dim",
    "intermediate_size_mlp": "base_mlp_dim",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "attention_bias": "attention_bias",
    "use_qk_norm": "use_qk_norm",
    "attention_chunk_size": "chunk_attn_window_size",
    "attn_temperature_tuning": "temperature_tuning",
    "floor_scale": "temperature_tuning_floor_scale",
    "attn_scale": "temperature_tuning_scale",
  }
  implied: ClassVar[Keys] = {
    **{name: value for name, value in HFModel.implied.items() if name != "attention_type"},  # `chunk` changes nothing
    "shared_experts": 1,
  }
  tensors = HFModel.tensors | {
    **mlp_tensors("mlp", "feed_forward"),
    **mlp_tensors("Llama4MoEBlock_0/shared_experts", "feed_forward.shared_expert"),
    f"{_EXPERTS}/gate": "feed_forward.router",
  }
  parameters = mlp_tensors(_EXPERTS, "feed_forward.experts", ("gate_up_proj", "gate_up_proj", "down_proj"))

  def completed(self, hf_config: HFConfig) -> HFConfig:
    """A list of the layers wins over its interval. The first releases have the number 4 for `true`."""
    whole = super().completed(hf_config)
    layers = whole["num_hidden_layers"]
    if whole.get("moe_layers") is None:
      whole["moe_layers"] = intervals.last_of_every(whole["interleave_moe_layer_step"], layers)
    whole["moe_layers"] = sorted({index for index in whole["moe_layers"] if 0 <= index < layers})
    whole["no_rope_layers"] = intervals.rope_flags(whole)
    whole["attn_temperature_tuning"] = bool(whole["attn_temperature_tuning"])

    if whole.get("layer_types") == ["full_attention"] * layers and any(whole["no_rope_layers"]):
      whole["attention_chunk_size"] = None
    return whole

  def layer_types(self, hf_config: HFConfig) -> list[str]:
    with_rope = "chunked_attention" if hf_config["attention_chunk_size"] else "full_attention"
    return [with_rope if has_rope else "full_attention" for has_rope in hf_config["no_rope_layers"]]

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    yield from intervals.irregular_rope(hf_config)
    if not intervals.is_regular(hf_config["moe_layers"], hf_config["num_hidden_layers"]):
      yield f"moe_layers={hf_config['moe_layers']!r:.60}, which are not the last of every so many layers"

  def to_keys(self, hf_config: HFConfig) -> Keys:
    beyond_the_last = max(hf_config["interleave_moe_layer_step"], hf_config["num_hidden_layers"] + 1)
    return super().to_keys(hf_config) | {
      "nope_layer_interval": intervals.nope_interval(hf_config),
      "interleave_moe_layer_step": hf_config["moe_layers"][0] + 1 if hf_config["moe_layers"] else beyond_the_last,
    }

  def from_keys(self, keys: Keys) -> HFConfig:
    return {
      **super().from_keys(keys),
      **intervals.rope_entries(keys),
      "interleave_moe_layer_step": keys["interleave_moe_layer_step"],
      "attention_chunk_size": keys["chunk_attn_window_size"] or None,
    }

  def rope_pairs_neighbours(self, hf_config: HFConfig) -> bool:
    return True

  def storage(self, hf_config: HFConfig) -> dict[str, Storage]:
    gate_and_up = dict.fromkeys([f"{_EXPERTS}/wi_0", f"{_EXPERTS}/wi_1"], hf_config["intermediate_size"])
    return fused(gate_and_up, inputs_first=True) | {f"{_EXPERTS}/wo": Storage(inputs_first=True)}


def _block_size(keys: Mapping[str, Any], index: int, usual: BlockSize) -> BlockSize:
  if (index + 1) % keys["interleave_moe_layer_step"] == 0:
    return usual
  return usual._replace(mlp=mlp_size(keys, keys["base_mlp_dim"]), has_experts=False)


FAMILY = Family(
  reads=("inhomogeneous_layer_cycle_interval", "nope_layer_interval", "chunk_attn_window_size", "shared_experts"),
  own_keys=Llama4Keys,
  problems=_problems,
  unused=_unused,
  block_size=_block_size,
  has_experts=True,
  hf_models=(Llama4(),),
)
