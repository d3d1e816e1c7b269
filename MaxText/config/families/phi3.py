"""Phi-3, Phi-3.5 and Phi-4: Llama's layers, stored with fused projections, and with partial RoPE and LongRoPE."""

from collections.abc import Iterator, Mapping

from MaxText.config.families.mistral import Mistral
from MaxText.config.family import Family
from MaxText.config.hf.model import HFConfig, HFModel, Keys, mlp_tensors
from MaxText.config.hf.storage import Storage, fused

_OLDER_NAMES_OF_LONGROPE = ("su", "yarn")


def _rope_entries(hf_config: HFConfig) -> HFConfig:
  """With their type in one spelling."""
  written = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
  kind = written.get("rope_type") or written.get("type") or "default"
  return written | {"rope_type": "longrope" if kind in _OLDER_NAMES_OF_LONGROPE else kind}


class Phi3(Mistral):
  model_types = ("phi3",)
  architecture = "Phi3ForCausalLM"
  defaults = HFModel.defaults | {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
  }
  required = Mistral.required | {"lm_head_bias": False}
  tensors = Mistral.tensors | {
    "self_attention/query": "self_attn.qkv_proj",
    "self_attention/key": "self_attn.qkv_proj",
    "self_attention/value": "self_attn.qkv_proj",
    **mlp_tensors("mlp", "mlp", ("gate_up_proj", "gate_up_proj", "down_proj")),
  }

  def completed(self, hf_config: HFConfig) -> HFConfig:
    return super().completed(hf_config) | {"rope_scaling": _rope_entries(hf_config)}

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    kind = hf_config["rope_scaling"]["rope_type"]
    if kind not in ("default", "longrope"):
      yield f"RoPE of the type {kind!r}, which transformers' Phi-3 lacks too"

  def from_keys(self, keys: Keys) -> HFConfig:
    """transformers takes no scaling but LongRoPE here, and that only for heads that together have the model's width."""
    fills_width = keys["head_dim"] == keys["base_emb_dim"] // keys["base_num_query_heads"]
    if keys["rope_type"] != "longrope" or not fills_width:
      plain = super().from_keys(keys | {"rope_type": "default", "rope_linear_scaling_factor": 1})
      return plain | {"original_max_position_embeddings": plain["max_position_embeddings"]}

    hf_config = super().from_keys(keys)
    scaling = hf_config["rope_scaling"]
    hf_config["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
    as_published = ("type", "short_factor", "long_factor", "attention_factor")  # the lengths imply the others
    return hf_config | {"rope_scaling": {name: scaling[name] for name in as_published if name in scaling}}

  def storage(self, hf_config: HFConfig) -> Mapping[str, Storage]:
    queries = hf_config["num_attention_heads"] * hf_config["head_dim"]
    keys = hf_config["num_key_value_heads"] * hf_config["head_dim"]
    width = hf_config["intermediate_size"]
    return {
      **fused({"self_attention/query": queries, "self_attention/key": keys, "self_attention/value": keys}),
      **fused({"mlp/wi_0": width, "mlp/wi_1": width}),
    }


FAMILY = Family(same_layers_as="llama2", hf_models=(Phi3(),))
