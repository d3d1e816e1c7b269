"""Gemma 2. As in MaxText, one of its layers is a sliding-window block and a global one."""

from collections.abc import Iterator
from typing import ClassVar

from MaxText.config.families.gemma import Gemma
from MaxText.config.family import Family
from MaxText.config.hf.model import HFConfig, Keys
from MaxText.config.sections.section import Effect, Section, key
from MaxText.config.sections.values import NonNegative


class Gemma2Keys(Section):
  query_pre_attn_scalar: NonNegative = key(
    "Gemma 3 divides scores by its root; 0 is `head_dim`. In Gemma 2 that is part of our query kernel, so it changes "
    "no logits, but only exports and `optimizer_convention=torch`.",
    affects={Effect.STACKING},  # inherited with any model, yet part of what it computes only if its family `reads` it
  )


class Gemma2(Gemma):
  model_types = ("gemma2",)
  architecture = "Gemma2ForCausalLM"
  defaults = Gemma.defaults | {
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "final_logit_softcapping": 30.0,
    "attn_logit_softcapping": 50.0,
  }
  entries = Gemma.entries | {
    "sliding_window": "sliding_window_size",
    "final_logit_softcapping": "final_logits_soft_cap",
    "attn_logit_softcapping": "attn_logits_soft_cap",
  }
  implied = Gemma.implied | {"use_post_attn_norm": True, "use_post_ffw_norm": True}
  tensors = Gemma.tensors | {
    "post_self_attention_norm": "post_attention_layernorm",
    "pre_ffw_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
  }
  layer_pattern: ClassVar[tuple[str, ...]] = ("sliding_attention", "full_attention")
  blocks_per_layer = 2
  activation_entry = "hidden_activation"

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    if not hf_config["query_pre_attn_scalar"]:  # its root divides the scores
      yield f"query_pre_attn_scalar={hf_config['query_pre_attn_scalar']}"

  def to_keys(self, hf_config: HFConfig) -> Keys:
    return super().to_keys(hf_config) | {"query_pre_attn_scalar": hf_config["query_pre_attn_scalar"]}

  def from_keys(self, keys: Keys) -> HFConfig:
    scalar = keys["query_pre_attn_scalar"] or keys["head_dim"]
    return super().from_keys(keys) | {"query_pre_attn_scalar": int(scalar) if scalar == int(scalar) else scalar}

  def score_scale(self, hf_config: HFConfig) -> float:
    return hf_config["query_pre_attn_scalar"] ** -0.5


FAMILY = Family(
  reads=("use_post_attn_norm", "use_post_ffw_norm", "sliding_window_size"), own_keys=Gemma2Keys, hf_models=(Gemma2(),)
)
