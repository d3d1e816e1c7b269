"""Qwen3-Next: several blocks of Gated DeltaNet to each of gated attention, with routed experts and a shared one."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from MaxText.config.family import BlockSize, Family, mlp_size
from MaxText.config.hf.model import HFConfig, HFModel, Keys, mlp_tensors
from MaxText.config.hf.storage import Storage, fused
from MaxText.config.sections.section import Effect, Section, Unused, key
from MaxText.config.sections.values import Size
from MaxText.config.views import ModelConfig
from MaxText.system.errors import UsageError

_Width = Annotated[Size, Field(le=2**16)]


class DeltaNetKeys(Section):
  gdn_num_key_heads: _Width = key("Gated DeltaNet: heads of queries and keys.")
  gdn_num_value_heads: _Width = key("Gated DeltaNet: heads of values, each with a state; a multiple of the key heads.")
  gdn_key_head_dim: _Width = key("Gated DeltaNet: width of a query or key head.")
  gdn_value_head_dim: _Width = key("Gated DeltaNet: width of a value head.")
  gdn_conv_kernel_dim: Annotated[Size, Field(le=64)] = key("Gated DeltaNet: tokens that its convolution spans.")
  gdn_chunk_size: Annotated[Size, Field(le=4096)] = key(
    "Gated DeltaNet: tokens that are multiplied at once. Only speed, memory and rounding depend on it.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  use_qk_norm_in_gdn: bool = key("Gated DeltaNet: gives each query and key a length of 1.")


def _problems(config: ModelConfig) -> Iterator[str]:
  cite = config.cite
  if config["gdn_num_value_heads"] % config["gdn_num_key_heads"]:
    yield f"{cite('gdn_num_value_heads')} must be a multiple of {cite('gdn_num_key_heads')}."
  if config.attention.attention_type == "mla":
    yield f"{cite('attention_type')} is not implemented for the gated attention of {cite('decoder_block')}. Remove it."
  if not config.attention.use_qk_norm:
    yield f"{cite('use_qk_norm')}, but the attention of {cite('decoder_block')} always has those norms. Remove it."
  if config.has_experts and config.experts.shared_experts != 1:
    yield f"{cite('shared_experts')} must be 1 in {cite('decoder_block')}. base_mlp_dim is that expert's width."


def _unused(config: ModelConfig) -> Iterator[Unused]:
  if config.model.inhomogeneous_layer_cycle_interval == 1:
    yield Unused(DeltaNetKeys.model_fields, "with inhomogeneous_layer_cycle_interval=1, which leaves only attention")


def _block_size(keys: Mapping[str, Any], index: int, usual: BlockSize) -> BlockSize:
  width = keys["base_emb_dim"]
  value_heads = keys["gdn_num_value_heads"]
  values = value_heads * keys["gdn_value_head_dim"]
  convolved = 2 * keys["gdn_num_key_heads"] * keys["gdn_key_head_dim"] + values
  delta_net = (width + keys["gdn_conv_kernel_dim"]) * convolved + 2 * width * (values + value_heads)
  gated_attention = usual.attention + width * keys["base_num_query_heads"] * keys["head_dim"]

  attends = (index + 1) % keys["inhomogeneous_layer_cycle_interval"] == 0
  return usual._replace(attention=gated_attention if attends else delta_net, mlp=mlp_size(keys, keys["base_mlp_dim"]))


class DeltaNetModel(HFModel):
  """What Qwen3-Next and Qwen3.5 share, with Qwen3.5's projections and a dense MLP."""

  defaults = HFModel.defaults | {
    "head_dim": 256,
    "num_attention_heads": 16,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
  }
  entries = HFModel.entries | {
    "attention_bias": "attention_bias",
    "full_attention_interval": "inhomogeneous_layer_cycle_interval",
    "linear_conv_kernel_dim": "gdn_conv_kernel_dim",
    "linear_key_head_dim": "gdn_key_head_dim",
    "linear_value_head_dim": "gdn_value_head_dim",
    "linear_num_key_heads": "gdn_num_key_heads",
    "linear_num_value_heads": "gdn_num_value_heads",
  }
  implied = HFModel.implied | {"use_qk_norm": True, "use_qk_norm_in_gdn": True}
  tensors = HFModel.tensors | {
    "self_attention/output_gate": "self_attn.q_proj",
    **{f"delta_net/{name}": "linear_attn.in_proj_qkv" for name in ("query", "key", "value")},
    **{f"delta_net/{name}_conv": "linear_attn.conv1d" for name in ("query", "key", "value")},
    "delta_net/output_gate": "linear_attn.in_proj_z",
    "delta_net/strength": "linear_attn.in_proj_b",
    "delta_net/step": "linear_attn.in_proj_a",
    "delta_net/norm": "linear_attn.norm",
    "delta_net/out": "linear_attn.out_proj",
  }
  parameters: ClassVar[dict[str, str]] = {
    "delta_net/log_rate": "linear_attn.A_log",
    "delta_net/step_bias": "linear_attn.dt_bias",
  }

  def completed(self, hf_config: HFConfig) -> HFConfig:
    """`layer_types` wins over `full_attention_interval`."""
    whole = super().completed(hf_config)
    interval = whole["full_attention_interval"]
    if not isinstance(interval, int) or interval < 1:
      raise UsageError(f"full_attention_interval={interval!r:.60} is no positive whole number")

    layer_types = whole.get("layer_types") or []
    if "full_attention" in layer_types:
      interval = layer_types.index("full_attention") + 1
    elif layer_types:
      interval = max(interval, len(layer_types) + 1)
    return whole | {"full_attention_interval": interval}

  def layer_types(self, hf_config: HFConfig) -> list[str]:
    numbers = range(1, hf_config["num_hidden_layers"] + 1)
    return ["linear_attention" if each % hf_config["full_attention_interval"] else "full_attention" for each in numbers]

  def other_layer_types(self, ours: list[str]) -> str:
    return "layer_types other than full attention in every Nth layer, and linear attention between"

  def from_keys(self, keys: Keys) -> HFConfig:
    hf_config = super().from_keys(keys)
    return hf_config | {"layer_types": self.layer_types(hf_config)}

  def storage(self, hf_config: HFConfig) -> Mapping[str, Storage]:
    head_dim = hf_config["head_dim"]
    keys = hf_config["linear_num_key_heads"] * hf_config["linear_key_head_dim"]
    values = hf_config["linear_num_value_heads"] * hf_config["linear_value_head_dim"]
    of_queries = {"self_attention/query": head_dim, "self_attention/output_gate": head_dim}
    projections = fused({"delta_net/query": keys, "delta_net/key": keys, "delta_net/value": values})

    of_convolution = (2 * keys + values, 1, hf_config["linear_conv_kernel_dim"])
    convolutions = {f"{path}_conv": part._replace(shape=of_convolution) for path, part in projections.items()}
    return fused(of_queries, groups=hf_config["num_attention_heads"]) | projections | convolutions

  def tensor_name(self, stored: str) -> str | None:
    """transformers does not load the layer of multi-token prediction either."""
    return None if stored.startswith("mtp.") else stored


class DeltaNetMoe(DeltaNetModel):
  """The same with experts. `base_mlp_dim` is the shared one's width."""

  defaults = DeltaNetModel.defaults | {
    "hidden_size": 2048,
    "num_key_value_heads": 2,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
  }
  entries = {entry: name for entry, name in DeltaNetModel.entries.items() if entry != "intermediate_size"} | {
    "shared_expert_intermediate_size": "base_mlp_dim",
    "moe_intermediate_size": "base_moe_mlp_dim",
    "num_experts": "num_experts",
    "num_experts_per_tok": "num_experts_per_tok",
  }
  implied = DeltaNetModel.implied | {"shared_experts": 1, "norm_topk_prob": True}
  tensors = DeltaNetModel.tensors | {
    "mlp/routed_experts/gate": "mlp.gate",
    "mlp/shared_expert_gate": "mlp.shared_expert_gate",
    **mlp_tensors("mlp/routed_experts", "mlp.experts.{expert}"),
    **mlp_tensors("mlp/shared_expert", "mlp.shared_expert"),
  }
  joined_experts: ClassVar[dict[str, tuple[str, ...]]] = {
    "gate_up_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
  }

  def unimplemented(self, hf_config: HFConfig) -> Iterator[str]:
    yield from super().unimplemented(hf_config)
    yield from (f"{name}=0" for name in ("num_experts", "shared_expert_intermediate_size") if hf_config[name] == 0)


class Qwen3Next(DeltaNetMoe):
  """Its projections are fused by key head, each with the values that go with it."""

  model_types = ("qwen3_next",)
  architecture = "Qwen3NextForCausalLM"
  defaults = DeltaNetMoe.defaults | {
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
  }
  entries = DeltaNetMoe.entries | {"norm_topk_prob": "norm_topk_prob"}
  required = DeltaNetMoe.required | {"decoder_sparse_step": 1, "mlp_only_layers": []}
  tensors = DeltaNetMoe.tensors | {
    **{f"delta_net/{name}": "linear_attn.in_proj_qkvz" for name in ("query", "key", "value", "output_gate")},
    **{f"delta_net/{name}": "linear_attn.in_proj_ba" for name in ("strength", "step")},
  }

  def storage(self, hf_config: HFConfig) -> Mapping[str, Storage]:
    groups = hf_config["linear_num_key_heads"]
    heads = hf_config["linear_num_value_heads"] // groups
    keys = hf_config["linear_key_head_dim"]
    values = heads * hf_config["linear_value_head_dim"]
    wide = {"delta_net/query": keys, "delta_net/key": keys, "delta_net/value": values, "delta_net/output_gate": values}
    narrow = {"delta_net/strength": heads, "delta_net/step": heads}
    return {**super().storage(hf_config), **fused(wide, groups), **fused(narrow, groups)}


FAMILY = Family(
  reads=("inhomogeneous_layer_cycle_interval", "norm_topk_prob", "shared_experts"),
  own_keys=DeltaNetKeys,
  defaults={"use_qk_norm": True},
  problems=_problems,
  unused=_unused,
  block_size=_block_size,
  has_experts=True,
  has_zero_centered_norms=True,
  hf_models=(Qwen3Next(),),
)
