"""GPT-OSS: windowed and global layers in turn, attention sinks, and experts with biases and a clamped gate."""

from collections.abc import Iterator, Mapping
from typing import ClassVar

from MaxText.config import windows
from MaxText.config.family import Family
from MaxText.config.hf.model import HFConfig, Keys
from MaxText.config.hf.storage import Storage, fused
from MaxText.config.hf.windows import Windowed
from MaxText.config.sections.model import windows_then_full
from MaxText.config.sections.section import Section, key
from MaxText.config.sections.values import Positive
from MaxText.config.views import ModelConfig

_PERIOD = 2
_USUAL_ROPE = {
  "rope_type": "yarn",
  "factor": 32.0,
  "original_max_position_embeddings": 4096,
  "truncate": False,
}


class GptOssKeys(Section):
  mlp_activations_limit: float = key(
    "GPT-OSS: clamps an expert's gate from above at this size, and its linear branch on both sides; -1 is off."
  )
  swiglu_alpha: Positive = key("GPT-OSS: an expert's gate g becomes g * sigmoid(`swiglu_alpha` * g).")


def problems(config: ModelConfig) -> Iterator[str]:
  cite = config.cite
  yield from windows.problems(config)
  if config.model.inhomogeneous_layer_cycle_interval != _PERIOD and not config.attention.layer_types:
    yield (
      f"{cite('decoder_block')} has a windowed and a global layer in turn, so "
      f"{cite('inhomogeneous_layer_cycle_interval')} must be {_PERIOD}. layer_types gives any other pattern."
    )
  if config["mlp_activations_limit"] == 0:
    yield f"{cite('mlp_activations_limit')} leaves the experts nothing. Give a size, or -1 for no limit."


class GptOss(Windowed):
  model_types = ("gpt_oss",)
  architecture = "GptOssForCausalLM"
  marks_experts_transposed = True
  defaults = Windowed.defaults | {
    "num_hidden_layers": 36,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "vocab_size": 201088,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "attention_bias": True,
    "max_position_embeddings": 131072,
    "rope_theta": 150000,
    "rms_norm_eps": 1e-5,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
  }
  entries = Windowed.entries | {
    "intermediate_size": "base_moe_mlp_dim",
    "num_local_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "swiglu_alpha": "swiglu_alpha",
    "swiglu_limit": "mlp_activations_limit",
  }
  implied = Windowed.implied | {"attention_sink": True, "mlp_bias": True, "routed_bias": True}
  layer_pattern: ClassVar[tuple[str, ...]] = windows_then_full(_PERIOD)
  tensors = Windowed.tensors | {
    "GptOssAttention/query": "self_attn.q_proj",
    "GptOssAttention/key": "self_attn.k_proj",
    "GptOssAttention/value": "self_attn.v_proj",
    "GptOssAttention/out": "self_attn.o_proj",
    "GptOssMlp/gate": "mlp.router",
  }
  parameters = Windowed.parameters | {
    "GptOssAttention/sinks": "self_attn.sinks",
    "GptOssMlp/wi_0": "mlp.experts.gate_up_proj",
    "GptOssMlp/wi_1": "mlp.experts.gate_up_proj",
    "GptOssMlp/wo": "mlp.experts.down_proj",
    "GptOssMlp/wi_0_bias": "mlp.experts.gate_up_proj_bias",
    "GptOssMlp/wi_1_bias": "mlp.experts.gate_up_proj_bias",
    "GptOssMlp/wo_bias": "mlp.experts.down_proj_bias",
  }

  def completed(self, hf_config: HFConfig) -> HFConfig:
    whole = super().completed(hf_config)
    whole["hidden_act"] = "silu"  # which transformers does not read here
    whole["num_local_experts"] = whole.get("num_experts", whole["num_local_experts"])
    if whole.get("rope_parameters") is None and not whole.get("rope_scaling"):
      whole["rope_scaling"] = _USUAL_ROPE
    if (whole.get("quantization_config") or {}).get("quant_method") == "mxfp4":  # the tensors' names tell which are
      del whole["quantization_config"]
    return whole

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    if hf_config["swiglu_limit"] <= 0:
      yield f"swiglu_limit={hf_config['swiglu_limit']}"

  def to_keys(self, hf_config: HFConfig) -> Keys:
    return super().to_keys(hf_config) | {"mlp_activations": ["sigmoid", "linear"]}

  def from_keys(self, keys: Keys) -> HFConfig:
    hf_config = super().from_keys(keys)
    if keys["mlp_activations_limit"] < 0:
      del hf_config["swiglu_limit"]  # theirs always has one
    scaling = hf_config["rope_scaling"] or {"rope_type": "default"}  # null would mean YaRN
    return hf_config | {"rope_scaling": scaling}

  def storage(self, hf_config: HFConfig) -> Mapping[str, Storage]:
    """The gate's outputs alternate with the linear branch's."""
    width = hf_config["intermediate_size"]
    return {
      **fused({"GptOssMlp/wi_0": 1, "GptOssMlp/wi_1": 1}, width, inputs_first=True),
      **fused({"GptOssMlp/wi_0_bias": 1, "GptOssMlp/wi_1_bias": 1}, width),
      "GptOssMlp/wo": Storage(inputs_first=True),
    }


FAMILY = Family(
  reads=("layer_types", "inhomogeneous_layer_cycle_interval", "routed_bias", "mlp_bias"),
  own_keys=GptOssKeys,
  defaults={"inhomogeneous_layer_cycle_interval": _PERIOD},
  problems=problems,
  unused=windows.unused,
  canonical_keys=windows.canonical_keys,
  has_experts=True,
  has_dense_mlp=False,
  hf_models=(GptOss(),),
)
