"""Llama 4: attention in chunks between layers without RoPE, and experts in every layer or in every few."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from MaxText.config import nope
from MaxText.config.family import BlockSize, Family, mlp_size
from MaxText.config.hf import intervals
from MaxText.config.hf.model import HFConfig, HFModel, Keys, mlp_tensors
from MaxText.config.hf.storage import Storage, fused
from MaxText.config.sections.section import Effect, Unused, key
from MaxText.config.sections.values import AsList, Count, NonNegative, Size
from MaxText.config.views import ModelConfig

_EXPERTS = "Llama4MoEBlock_0/MoeBlock_0"


class Llama4Keys(nope.NopeKeys):
  interleave_moe_layer_step: Size = key(
    "Llama 4: the last of every so many layers has experts, and the others a dense MLP.", affects={Effect.WEIGHT_NAMES}
  )
  moe_layers: Annotated[tuple[Count, ...], AsList] = key(
    "Llama 4: in place of that step, the layers that have experts, counted from 0.", affects={Effect.WEIGHT_NAMES}
  )
  temperature_tuning: bool = key("Llama 4: layers without RoPE sharpen the attention of a document's later tokens.")
  temperature_tuning_floor_scale: Size = key("Llama 4: that sharpens a step further after every so many tokens.")
  temperature_tuning_scale: NonNegative = key("Llama 4: the s in 1 + s ln(1 + steps), which multiplies the scores.")


def _layers_with_experts(keys: ModelConfig | Mapping[str, Any], layers: int) -> list[int]:
  return sorted(set(keys["moe_layers"])) or intervals.last_of_every(keys["interleave_moe_layer_step"], layers)


def _expert_keys(with_experts: list[int], layers: int) -> Keys:
  """The one way to name these layers, with a step if there is one."""
  if intervals.is_regular(with_experts, layers):
    return {"interleave_moe_layer_step": min(with_experts, default=layers) + 1, "moe_layers": []}
  return {"interleave_moe_layer_step": 1, "moe_layers": with_experts}


def _canonical_keys(config: ModelConfig) -> Keys:
  layers = config.model.num_layers
  return nope.to_keys(nope.flags(config)) | _expert_keys(_layers_with_experts(config, layers), layers)


def _problems(config: ModelConfig) -> Iterator[str]:
  if max(config["moe_layers"], default=0) >= config.model.num_layers:
    yield f"{config.cite('moe_layers')} counts from 0, so each must be below {config.cite('base_num_decoder_layers')}."
  if config.attention.attention_type not in ("global", "chunk"):
    yield (
      f"{config.cite('decoder_block')} attends within chunk_attn_window_size where it has RoPE, and otherwise "
      f"globally. Remove {config.cite('attention_type')}."
    )


def _unused(config: ModelConfig) -> Iterator[Unused]:
  layers = config.model.num_layers
  yield from nope.unused(config)
  if all(nope.flags(config)):
    yield Unused(["temperature_tuning*"], "where every layer has RoPE")
  if not config["temperature_tuning"]:
    yield Unused(["temperature_tuning_*"], "without temperature_tuning")
  if config["moe_layers"]:
    yield Unused(["interleave_moe_layer_step"], "with moe_layers")
  if len(_layers_with_experts(config, layers)) == layers:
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
    whole["no_rope_layers"] = nope.hf_flags(whole)
    whole["attn_temperature_tuning"] = bool(whole["attn_temperature_tuning"])

    if whole.get("layer_types") == ["full_attention"] * layers and any(whole["no_rope_layers"]):
      whole["attention_chunk_size"] = None
    return whole

  def layer_types(self, hf_config: HFConfig) -> list[str]:
    with_rope = "chunked_attention" if hf_config["attention_chunk_size"] else "full_attention"
    return [with_rope if has_rope else "full_attention" for has_rope in hf_config["no_rope_layers"]]

  def other_layer_types(self, ours: list[str]) -> str:
    return "layer_types other than chunks of attention_chunk_size in just the layers with RoPE"

  def to_keys(self, hf_config: HFConfig) -> Keys:
    of_experts = _expert_keys(hf_config["moe_layers"], hf_config["num_hidden_layers"])
    return super().to_keys(hf_config) | nope.to_keys(hf_config["no_rope_layers"]) | of_experts

  def from_keys(self, keys: Keys) -> HFConfig:
    return {
      **super().from_keys(keys),
      **nope.from_keys(keys),
      "interleave_moe_layer_step": keys["interleave_moe_layer_step"],
      "moe_layers": _layers_with_experts(keys, keys["base_num_decoder_layers"]),
      "attention_chunk_size": keys["chunk_attn_window_size"] or None,
    }

  def rope_pairs_neighbours(self, hf_config: HFConfig) -> bool:
    return True

  def storage(self, hf_config: HFConfig) -> dict[str, Storage]:
    width: int = hf_config["intermediate_size"]
    gate_and_up = {f"{_EXPERTS}/wi_0": width, f"{_EXPERTS}/wi_1": width}
    return fused(gate_and_up, inputs_first=True) | {f"{_EXPERTS}/wo": Storage(inputs_first=True)}


def _block_size(keys: Mapping[str, Any], index: int, usual: BlockSize) -> BlockSize:
  if index in _layers_with_experts(keys, keys["base_num_decoder_layers"]):
    return usual
  return usual._replace(mlp=mlp_size(keys, keys["base_mlp_dim"]), has_experts=False)


FAMILY = Family(
  reads=("inhomogeneous_layer_cycle_interval", "nope_layer_interval", "chunk_attn_window_size", "shared_experts"),
  own_keys=Llama4Keys,
  problems=_problems,
  unused=_unused,
  canonical_keys=_canonical_keys,
  block_size=_block_size,
  has_experts=True,
  hf_models=(Llama4(),),
)
