"""A family like Gemma 3: five sliding-window blocks with a RoPE base of their own, then a global block.

test_new_family.py puts this file into a copy of MaxText/config/families/.
"""

from MaxText.config.families.gemma2 import Gemma2
from MaxText.config.family import Family
from MaxText.config.sections.section import Section, key


class PatternedKeys(Section):
  patterned_timescale: float = key("The longest RoPE timescale of a sliding-window block.")


def problems(config):
  if config["patterned_timescale"] == 1:
    yield f"{config.cite('patterned_timescale')} rotates nothing."


class Patterned(Gemma2):
  model_types = ("patterned",)
  architecture = "PatternedForCausalLM"
  defaults = Gemma2.defaults | {"final_logit_softcapping": None, "attn_logit_softcapping": None}
  entries = Gemma2.entries | {"rope_local_base_freq": "patterned_timescale"}
  implied = Gemma2.implied | {"use_qk_norm": True}
  layer_pattern = (*["sliding_attention"] * 5, "full_attention")
  blocks_per_layer = 1

  def completed(self, hf_config):
    hf_config = super().completed(hf_config)
    hf_config["attn_logit_softcapping"] = None  # transformers' Gemma 3 stores it, and never applies it
    by_layer_type = hf_config.get("rope_parameters")
    if by_layer_type:
      hf_config["rope_parameters"] = by_layer_type["full_attention"]
      hf_config["rope_local_base_freq"] = by_layer_type["sliding_attention"]["rope_theta"]
    return hf_config


FAMILY = Family(
  reads=("use_post_attn_norm", "use_post_ffw_norm", "sliding_window_size"),
  own_keys=PatternedKeys,
  problems=problems,
  hf_models=(Patterned(),),
)
