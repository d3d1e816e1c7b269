"""How one of transformers' architectures corresponds to a family: its config.json, and its tensors' names."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from MaxText.config.hf import rope
from MaxText.config.hf.intervals import repeated, shortest_period
from MaxText.config.hf.storage import Storage
from MaxText.config.views import ModelConfig
from MaxText.system.errors import UsageError

HFConfig = dict[str, Any]  # the entries of a config.json
Keys = dict[str, Any]  # ours
WeightScales = Mapping[str, float | Sequence[float]]

MOST_HF_LAYERS = 10**6

SIZE_ENTRIES = {
  "hidden_size": "base_emb_dim",
  "intermediate_size": "base_mlp_dim",
  "num_attention_heads": "base_num_query_heads",
  "vocab_size": "vocab_size",
  "rms_norm_eps": "normalization_layer_epsilon",
  "tie_word_embeddings": "logits_via_embedding",
}

# Their names, and ours. An export takes the first of theirs.
_ACTIVATIONS = {
  "silu": "silu",
  "gelu_pytorch_tanh": "gelu",
  "relu": "relu",
  "swish": "silu",
  "gelu_new": "gelu",
  "gelu_fast": "gelu",
  "gelu_python_tanh": "gelu",
  "gelu": "gelu_exact",
  "gelu_python": "gelu_exact",
  "tanh": "tanh",
}
_NULL_IF_ZERO = ("sliding_window", "q_lora_rank", "final_logit_softcapping", "attn_logit_softcapping")

_REQUIRED_OF_ALL: HFConfig = {"is_causal": True, "per_layer_config": {}}  # transformers reads these for any model


def mlp_tensors(ours: str, theirs: str, names: Sequence[str] = ("gate_proj", "up_proj", "down_proj")) -> dict[str, str]:
  """The rows of `HFModel.tensors` for a gated MLP, or for experts."""
  return {f"{ours}/{part}": f"{theirs}.{name}" for part, name in zip(("wi_0", "wi_1", "wo"), names)}


class HFModel:
  """The usual decoder of transformers. A family's subclass extends the tables, and overrides a method for a quirk.

  All methods but `completed` get a config.json that has been completed.
  """

  model_types: ClassVar[tuple[str, ...]]  # an export gets the first
  architecture: ClassVar[str]
  wrappers: ClassVar[tuple[str, ...]] = ()  # the model types that have this as `text_config`, beside a vision tower
  stays_wrapped: ClassVar[bool] = False  # AutoModelForCausalLM loads those whole, and so peft's names have the wrapper

  # What transformers takes for the entries that config.json leaves out. A model that can turn a part of each head
  # says so by having a `partial_rotary_factor` here.
  defaults: ClassVar[HFConfig] = {
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "hidden_act": "silu",
    "rope_theta": 10000,
    "attention_bias": False,
    "mlp_bias": False,
  }
  # The entries that are one of our keys under another name. Null is 0.
  entries: ClassVar[dict[str, str]] = SIZE_ENTRIES | {
    "num_key_value_heads": "base_num_kv_heads",
    "head_dim": "head_dim",
  }
  # Our keys that have one value in this architecture, unless `entries` has them.
  implied: ClassVar[Keys] = {
    "global_parameter_scale": 1,
    "trainable_position_size": -1,
    "attention_type": "global",
    "use_qk_norm": False,
    "attention_sink": False,
    "attention_bias": False,
    "mlp_bias": False,
    "attn_logits_soft_cap": 0,
    "final_logits_soft_cap": 0,
    "normalize_embedding_logits": False,
  }
  # The entries of which only this value, or null, is implemented.
  required: ClassVar[HFConfig] = {}
  activation_entry: ClassVar[str] = "hidden_act"
  layer_pattern: ClassVar[tuple[str, ...]] = ("full_attention",)  # `layer_types` repeats it, and may end within it
  blocks_per_layer: ClassVar[int] = 1  # how many of their layers `base_num_decoder_layers` counts as one

  # Within a block: the path of our layer, and the name of their module.
  tensors: ClassVar[dict[str, str]] = {
    "pre_self_attention_layer_norm": "input_layernorm",
    "post_self_attention_layer_norm": "post_attention_layernorm",
    "self_attention/query": "self_attn.q_proj",
    "self_attention/key": "self_attn.k_proj",
    "self_attention/value": "self_attn.v_proj",
    "self_attention/out": "self_attn.o_proj",
    "self_attention/query_norm": "self_attn.q_norm",
    "self_attention/key_norm": "self_attn.k_norm",
    **mlp_tensors("mlp", "mlp"),
  }
  # The path of our weight, and the whole name of their tensor, where that is no module's weight or bias. Both are
  # within a block, or else below the model. Experts whose name has no {expert} are stacked in one tensor.
  parameters: ClassVar[dict[str, str]] = {}
  # Outside the blocks: the role of our weight, and the name of their tensor.
  outer_tensors: ClassVar[dict[str, str]] = {
    "embedding": "model.embed_tokens.weight",
    "norm": "model.norm.weight",
    "head": "lm_head.weight",
  }
  # Parts of those names that transformers 5 changes as it loads them, and so in the adapters that peft saves.
  renamed_in_memory: ClassVar[dict[str, str]] = {}
  marks_experts_transposed: ClassVar[bool] = False  # their class has `is_transposed`, which peft reads
  # Files may hold all of a layer's experts in one tensor, `experts.NAME`, where `tensors` has one for each expert.
  # For each NAME, the modules whose outputs it has side by side.
  joined_experts: ClassVar[dict[str, tuple[str, ...]]] = {}
  blocks_name: ClassVar[str] = "model.layers"
  router_bias_name: ClassVar[str] = "bias"
  # The layers of multi-token prediction are stored after the last block. Each repeats these outer tensors, by role.
  prediction_copies: ClassVar[dict[str, str]] = {}
  has_prediction_layers: ClassVar[bool] = False
  scales_embedding: ClassVar[bool] = False  # by the root of its width, on look-up
  norm_offset: ClassVar[float] = 0.0  # which they add to a norm's stored scale

  def completed(self, hf_config: HFConfig) -> HFConfig:
    """A copy of config.json with every entry that the other methods read, each in one spelling."""
    whole = self.defaults | hf_config
    for name in ("num_hidden_layers", "num_attention_heads", "hidden_size"):
      if not isinstance(whole[name], int) or whole[name] < 1:
        raise UsageError(f"{name}={whole[name]!r} is no positive whole number")
    if whole["num_hidden_layers"] > MOST_HF_LAYERS:  # a list of them is made before the config's own limit is checked
      raise UsageError(f"num_hidden_layers={whole['num_hidden_layers']} is above the limit of {MOST_HF_LAYERS:,}")

    heads = whole["num_attention_heads"]
    return whole | {
      "num_key_value_heads": whole.get("num_key_value_heads") or heads,
      "head_dim": whole.get("head_dim") or whole["hidden_size"] // heads,
      self.activation_entry: whole[self.activation_entry] or self.defaults[self.activation_entry],
    }

  def layer_types(self, hf_config: HFConfig) -> list[str]:
    """Those that our layers have, given the other entries."""
    return repeated(self.layer_pattern, hf_config["num_hidden_layers"])

  def other_layer_types(self, ours: list[str]) -> str:
    """Words for those that differ from ours, in a refusal."""
    return f"layer_types that do not repeat {shortest_period(ours)}"

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    """Names each thing in config.json that our layers cannot do."""
    layers = hf_config["num_hidden_layers"]
    layer_types = self.layer_types(hf_config)
    if hf_config.get("layer_types") not in (None, layer_types):
      yield self.other_layer_types(layer_types)
    for name, value in (_REQUIRED_OF_ALL | self.required).items():
      if hf_config.get(name) not in (None, value):
        yield f"{name}={hf_config[name]!r:.60}"
    if rope.rotated_share(hf_config) != 1 and "partial_rotary_factor" not in self.defaults:
      yield f"partial_rotary_factor={rope.rotated_share(hf_config)}"
    if layers % self.blocks_per_layer:
      yield f"num_hidden_layers={layers}, which is no multiple of {self.blocks_per_layer}"

    for name in hf_config.get("architectures") or ():
      if name != self.architecture and not name.endswith("ForCausalLM"):
        yield f"the head {name}"

    quantization = hf_config.get("quantization_config") or {}
    if quantization and not (quantization.get("quant_method") == "fp8" and quantization.get("weight_block_size")):
      yield f"quantization_config with quant_method={quantization.get('quant_method')!r}"
    if hf_config[self.activation_entry] not in _ACTIVATIONS:
      yield f"{self.activation_entry}={hf_config[self.activation_entry]!r}"

  def to_keys(self, hf_config: HFConfig) -> Keys:
    """Our keys for the same model, all but `decoder_block`."""
    keys = self.implied | rope.to_keys(hf_config)
    for entry, key in self.entries.items():
      keys[key] = 0 if hf_config[entry] is None else hf_config[entry]
    keys["base_num_decoder_layers"] = hf_config["num_hidden_layers"] // self.blocks_per_layer
    keys["mlp_activations"] = [_ACTIVATIONS[hf_config[self.activation_entry]], "linear"]
    return keys

  def from_keys(self, keys: Keys) -> HFConfig:
    """The nearest config.json that this architecture has. `to_keys` of it shows what is lost."""
    hf_config = {"architectures": [self.architecture], "model_type": self.model_types[0], **self.required}
    for entry, key in self.entries.items():
      hf_config[entry] = None if entry in _NULL_IF_ZERO and not keys[key] else keys[key]

    activations = [theirs for theirs, ours in _ACTIVATIONS.items() if ours == keys["mlp_activations"][0]]
    hf_config[self.activation_entry] = activations[0] if activations else "silu"
    hf_config["num_hidden_layers"] = keys["base_num_decoder_layers"] * self.blocks_per_layer
    hf_config["max_position_embeddings"] = keys["max_position_embeddings"]
    if "partial_rotary_factor" in self.defaults:
      hf_config["partial_rotary_factor"] = keys["partial_rotary_factor"]
    return hf_config | rope.from_keys(keys)

  def text_vocab_size(self, vocab_size: int) -> int:
    """Without any last rows that no text uses, which an import may leave out."""
    return vocab_size

  def score_scale(self, hf_config: HFConfig) -> float:
    """What transformers multiplies attention's scores by."""
    return hf_config["head_dim"] ** -0.5

  def score_scale_in_block(self, hf_config: HFConfig, block: int) -> float:
    """The same, for a model in which it depends on the block's number, counted from 0."""
    return self.score_scale(hf_config)

  def rope_pairs_neighbours(self, hf_config: HFConfig) -> bool:
    """False if transformers pairs element i with i + d/2."""
    return False

  def storage(self, hf_config: HFConfig) -> Mapping[str, Storage]:
    """For the tensors that are fused or transposed, by the path of our layer or weight."""
    return {}

  def tensor_name(self, stored: str) -> str | None:
    """The name that the tables have for a tensor of their files. None leaves it out, which is logged."""
    return stored

  def weight_scales(self, config: ModelConfig) -> WeightScales:
    """Further factors from our weights to theirs, by path in a block: one, or one for each of the last dimension."""
    return {}
