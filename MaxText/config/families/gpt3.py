"""GPT-2 and GPT-3, which have the same layers. transformers has only the first."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from MaxText.config.family import BlockSize, Family
from MaxText.config.hf.model import HFConfig, HFModel, Keys
from MaxText.config.hf.storage import Storage, fused
from MaxText.config.sections.section import Effect, Section, Unused, key
from MaxText.config.views import ModelConfig
from MaxText.system.errors import UsageError

# The names that other models have for these entries. transformers takes either, and prefers the usual one.
_USUAL_NAMES = {
  "n_embd": "hidden_size",
  "n_layer": "num_hidden_layers",
  "n_head": "num_attention_heads",
  "n_positions": "max_position_embeddings",
}
_ROPE_ENTRIES = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor")  # which it never reads
_CAUSAL_MASK = re.compile(r"transformer\.h\.\d+\.attn\.(masked_)?bias")  # constants, which older files hold


class GptKeys(Section):
  """Our query kernel holds these factors, so they are recorded with the model, yet no part of what that computes."""

  scale_attn_weights: bool = key(
    "GPT-2: whether transformers divides scores by the root of `head_dim`. Our query kernel makes up for it, so it "
    "changes no logits, but only exports and `optimizer_convention=torch`.",
    affects={Effect.STACKING},
  )
  scale_attn_by_inverse_layer_idx: bool = key(
    "GPT-2: the same, for dividing each layer's scores by its number, counted from 1.", affects={Effect.STACKING}
  )


class Gpt2(HFModel):
  model_types = ("gpt2",)
  architecture = "GPT2LMHeadModel"
  defaults: ClassVar[HFConfig] = {
    "vocab_size": 50257,
    "n_positions": 1024,
    "n_embd": 768,
    "n_layer": 12,
    "n_head": 12,
    "n_inner": None,
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
  }
  entries: ClassVar[dict[str, str]] = {
    "vocab_size": "vocab_size",
    "n_positions": "trainable_position_size",
    "n_embd": "base_emb_dim",
    "n_head": "base_num_query_heads",
    "n_inner": "base_mlp_dim",
    "layer_norm_epsilon": "normalization_layer_epsilon",
    "scale_attn_weights": "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx": "scale_attn_by_inverse_layer_idx",
    "tie_word_embeddings": "logits_via_embedding",
  }
  required: ClassVar[HFConfig] = {"add_cross_attention": False}
  activation_entry = "activation_function"

  blocks_name = "transformer.h"
  tensors: ClassVar[dict[str, str]] = {
    "pre_self_attention_norm": "ln_1",
    "self_attention/query": "attn.c_attn",
    "self_attention/key": "attn.c_attn",
    "self_attention/value": "attn.c_attn",
    "self_attention/out": "attn.c_proj",
    "pre_ffw_norm": "ln_2",
    "mlp/wi": "mlp.c_fc",
    "mlp/wo": "mlp.c_proj",
  }
  outer_tensors: ClassVar[dict[str, str]] = {
    "embedding": "transformer.wte.weight",
    "positions": "transformer.wpe.weight",
    "norm": "transformer.ln_f.weight",
    "bias": "transformer.ln_f.bias",
    "head": "lm_head.weight",
  }

  def completed(self, hf_config: HFConfig) -> HFConfig:
    whole = self.defaults | {name: value for name, value in hf_config.items() if name not in _ROPE_ENTRIES}
    for own, usual in _USUAL_NAMES.items():
      name = usual if usual in whole else own
      size = whole[name]
      if not isinstance(size, int) or size < 1:
        raise UsageError(f"{name}={size!r:.60} is no positive whole number")
      whole |= {own: size, usual: size}

    if whole["n_inner"] is None:
      whole["n_inner"] = 4 * whole["n_embd"]
    # It reads none of these. The first two follow from its other entries.
    return super().completed(whole | {"num_key_value_heads": None, "head_dim": None, "rope_theta": 10000})

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    if hf_config["n_embd"] % hf_config["n_head"]:
      yield f"n_embd={hf_config['n_embd']}, which is no multiple of n_head={hf_config['n_head']}"

  def to_keys(self, hf_config: HFConfig) -> Keys:
    keys = super().to_keys(hf_config)
    return keys | {
      "base_num_kv_heads": hf_config["n_head"],
      "head_dim": hf_config["head_dim"],
      "mlp_activations": keys["mlp_activations"][:1],
    }

  def from_keys(self, keys: Keys) -> HFConfig:
    usual = super().from_keys(keys)
    hf_config = {name: value for name, value in usual.items() if name not in (*_ROPE_ENTRIES, *_USUAL_NAMES.values())}
    hf_config["n_layer"] = usual["num_hidden_layers"]
    hf_config["n_head"] = math.gcd(usual["n_head"], usual["n_embd"])  # its heads share out the embedding's width
    if usual["n_positions"] < 1:
      hf_config["n_positions"] = self.defaults["n_positions"]
    if usual[self.activation_entry] == "gelu_pytorch_tanh":  # the same function, under the name that GPT-2's files have
      hf_config[self.activation_entry] = "gelu_new"
    return hf_config

  def score_scale(self, hf_config: HFConfig) -> float:
    return super().score_scale(hf_config) if hf_config["scale_attn_weights"] else 1.0

  def score_scale_in_block(self, hf_config: HFConfig, block: int) -> float:
    return self.score_scale(hf_config) / (block + 1 if hf_config["scale_attn_by_inverse_layer_idx"] else 1)

  def storage(self, hf_config: HFConfig) -> Mapping[str, Storage]:
    widths = {f"self_attention/{name}": hf_config["n_embd"] for name in ("query", "key", "value")}
    others = dict.fromkeys(("self_attention/out", "mlp/wi", "mlp/wo"), Storage(inputs_first=True))
    return fused(widths, inputs_first=True) | others

  def tensor_name(self, stored: str) -> str | None:
    """The published files were saved from the model without its head, and so lack the prefix."""
    name = stored if stored.startswith(("transformer.", "lm_head.")) else f"transformer.{stored}"
    return None if _CAUSAL_MASK.fullmatch(name) else name


def problems(config: ModelConfig) -> Iterator[str]:
  block = config.cite("decoder_block")
  if config.attention.attention_type == "mla":
    yield f"{config.cite('attention_type')} needs RoPE, and {block} has none. Use global or local_sliding."
  if config.attention.use_qk_norm:
    yield f"{config.cite('use_qk_norm')} is not implemented for {block}. Remove it."


def unused(config: ModelConfig) -> Iterator[Unused]:
  yield Unused(["attention_bias", "mlp_bias"], "in gpt3, whose projections all have biases")


def block_size(keys: Mapping[str, Any], index: int, usual: BlockSize) -> BlockSize:
  """With the biases and norms, which are a thousandth of the smallest published model."""
  around = 3 * keys["base_emb_dim"]  # each branch has a norm's scale and bias before it, and a bias at its end
  heads = keys["base_num_query_heads"] + 2 * keys["base_num_kv_heads"]
  return usual._replace(
    attention=usual.attention + heads * keys["head_dim"] + around, mlp=usual.mlp + keys["base_mlp_dim"] + around
  )


FAMILY = Family(
  own_keys=GptKeys,
  problems=problems,
  unused=unused,
  block_size=block_size,
  has_rope=False,
  hf_models=(Gpt2(),),
)
