"""The keys that say what a model computes, and how."""

import itertools
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, create_model

from MaxText.config.families import all_families
from MaxText.config.family import Family
from MaxText.config.hf.rope import yarn_gain
from MaxText.config.sections.section import Effect, Section, key
from MaxText.config.sections.values import (
  AsList,
  Count,
  Fraction,
  NonNegative,
  Positive,
  Size,
  SizeOrAuto,
  name_or_part,
  nothing_means,
)

DType = Literal["bfloat16", "float32"]
Placement = Literal["remat", "device", "offload"]
Activation = Literal["silu", "swish", "gelu", "gelu_exact", "relu", "sigmoid", "tanh", "linear"]
RematPolicy = Literal[
  "auto",
  "full",
  "none",
  "minimal",
  "minimal_with_context",
  "minimal_flash",
  "save_dot_with_context_except_mlp",
  "save_dot_except_mlpwi",
  "save_dot_except_mlp",
  "save_qkv_proj",
  "save_out_proj",
  "qkv_proj_offloaded",
  "minimal_offloaded",
  "custom",
]
ATTENTION_KERNELS = (
  "autoselected",
  "dot_product",
  "blockwise",
  "splash",
  "cudnn",
  "flash",
  "cudnn_flash_te",
  "cudnn_flash_jax",
)

SLIDING = "sliding_attention"
FULL = "full_attention"


def windows_then_full(period: int) -> tuple[str, ...]:
  """The usual pattern of `layer_types`."""
  return (*[SLIDING] * (period - 1), FULL)


class ModelKeys(Section):
  """Model"""

  affects = (Effect.MODEL,)

  model_name: str = key(
    "A preset from `configs/models/`, `default`, or a Hugging Face model: `hf:ORG/NAME`, `hf:FOLDER`.",
    affects={Effect.COMPILED_STEP},
  )
  override_model_config: bool = key("Lets the command line change keys that the preset sets.", affects=())
  decoder_block: str = key(
    "A family, or a block of your own as `package.module:Block`.",
    affects={Effect.WEIGHT_NAMES},
  )
  model_class: Annotated[str, name_or_part("")] = key(
    "A whole model of your own, as `package.module:Model`, in place of a family.", affects={Effect.WEIGHT_NAMES}
  )
  model_transform: Annotated[str, name_or_part("")] = key(
    "A `package.module:function` that changes each layer of a family, or a whole `model_class`. It may add weights."
  )
  global_parameter_scale: Size = key(
    "A power of two that scales the `base_*` sizes to about that many times the weights."
  )
  base_emb_dim: Size = key("Width of the residual stream.")
  base_num_query_heads: Size = key("Query heads.")
  base_num_kv_heads: Size = key("Key and value heads; fewer than query heads gives grouped-query attention.")
  base_mlp_dim: Size = key(
    "Width of a dense MLP. In `mixtral` and `qwen3_moe` it sizes the experts unless you give `base_moe_mlp_dim` too."
  )
  base_num_decoder_layers: Size = key("Layers. One of `gemma2` is a sliding-window block and a global one.")
  inhomogeneous_layer_cycle_interval: Size = key(
    "Where layers differ in turn: after how many the pattern repeats. Those are scanned, and pipelined, as one. "
    "Unless set, it is 6 in `gemma3` and 4 in `olmo3`.",
    per_family=True,
  )
  head_dim: Size = key("Width of an attention head.")
  vocab_size: Size = key("Rows of the embedding table.")
  trainable_position_size: SizeOrAuto = key(
    "Rows of a table of learned positions, which are added to the tokens' embeddings; -1 is none. "
    "No sequence can be longer, so the default `max_target_length` comes down to it."
  )
  mlp_activations: Annotated[tuple[Activation, ...], AsList, Field(min_length=1, max_length=2)] = key(
    "One activation for each input projection of an MLP; the results are multiplied. `gelu` is the tanh form."
  )
  normalization_layer_epsilon: Positive = key("Epsilon of the norms.")
  mlp_bias: bool = key(
    "Adds a bias to each projection of a dense MLP. Routed experts have none, except in `gpt_oss`.",
    affects={Effect.WEIGHT_NAMES},
  )
  use_post_attn_norm: bool = key(
    "Gemma: normalizes attention's result before it joins the residual stream.",
    affects={Effect.WEIGHT_NAMES},
    per_family=True,
  )
  use_post_ffw_norm: bool = key("Gemma: the same for the MLP's.", affects={Effect.WEIGHT_NAMES}, per_family=True)
  logits_via_embedding: bool = key("Ties the output projection to the embedding table.")
  normalize_embedding_logits: bool = key(
    "Divides tied logits by the square root of the embedding width.", affects={Effect.FOLDED_SCALE}
  )
  final_logits_soft_cap: NonNegative = key("Caps logits softly at this size; 0 is off.")
  scan_layers: bool = key(
    "Stacks the layers' weights and loops over them, so that depth does not slow compilation. "
    "`auto` is true, except in `decode`.",
    affects={Effect.STACKING},
  )
  param_scan_axis: Annotated[Count, Field(le=1)] = key(
    "The dimension, 0 or 1, on which scanned layers are stacked.", affects={Effect.STACKING}
  )

  @property
  def family(self) -> Family | None:
    """None for a block or a model of the user's."""
    return None if self.model_class else all_families().get(self.decoder_block)

  @property
  def is_custom(self) -> bool:
    """Whether code of the user's is part of the model, which may then read any key and mix tokens in any way."""
    return ":" in self.decoder_block or bool(self.model_class or self.model_transform)

  @property
  def learns_positions(self) -> bool:
    """A whole model of the user's has its own positions."""
    return self.trainable_position_size > 0 and not self.model_class

  def _scaled(self, size: int, least_remainder: int) -> int:
    """Of every three doublings of global_parameter_scale, the first widens heads and MLPs, the second the embedding,
    and the third adds layers. `least_remainder` says which of them doubles this size.
    """
    doublings, remainder = divmod(self.global_parameter_scale.bit_length() - 1, 3)
    if remainder >= least_remainder:
      doublings += 1
    return size * 2**doublings

  def widened(self, size: int) -> int:
    """A head count or MLP width under global_parameter_scale."""
    return self._scaled(size, 1)

  @property
  def emb_dim(self) -> int:
    return self._scaled(self.base_emb_dim, 2)

  @property
  def num_layers(self) -> int:
    return self._scaled(self.base_num_decoder_layers, 3)


class AttentionKeys(Section):
  """Attention"""

  affects = (Effect.MODEL,)

  attention_type: Literal["global", "local_sliding", "chunk", "mla"] = key(
    "Causal, sliding-window, chunked or latent attention."
  )
  sliding_window_size: Count = key("Tokens that `local_sliding` attention or a local layer sees, its own included.")
  chunk_attn_window_size: Count = key(
    "`chunk` attention, and `llama4`'s layers with RoPE, cut each document into runs of so many tokens, from its "
    "start. A token sees only its own run."
  )
  layer_types: Annotated[tuple[Literal["sliding_attention", "full_attention"], ...], AsList] = key(
    "Which layers have that window, as a list that they repeat. Empty gives it to all but the last of every "
    "`inhomogeneous_layer_cycle_interval`, and in `smollm3` to none.",
    per_family=True,
  )
  attn_logits_soft_cap: NonNegative = key("Caps attention scores softly at this size; 0 is off.")
  use_qk_norm: bool = key(
    "Normalizes each query and key head before RoPE, as Qwen3 does; in `olmo3`, all heads together. "
    "`gemma3` turns it on.",
    affects={Effect.WEIGHT_NAMES},
  )
  attention_bias: bool = key(
    "Adds a bias to attention's projections; in `qwen2`, to all but the output's. Not with `mla`.",
    affects={Effect.WEIGHT_NAMES},
  )
  attention_sink: bool = key(
    "Gives each head a learned score, `sinks`, which takes part in its softmax and has no value, as in GPT-OSS.",
    affects={Effect.WEIGHT_NAMES},
  )
  q_lora_rank: Count = key("MLA: rank of the query's low-rank projection; 0 projects directly.")
  kv_lora_rank: Size = key("MLA: rank of the compressed keys and values.")
  qk_nope_head_dim: Size = key("MLA: width of the part of a query or key head without RoPE.")
  qk_rope_head_dim: Size = key("MLA: width of the part with RoPE.")
  v_head_dim: Size = key("MLA: width of a value head.")
  nope_layer_interval: Annotated[int, Field(ge=-1)] = key(
    "The last of every so many layers has no RoPE; -1 or 0 is off.", per_family=True
  )
  rope_type: Literal["default", "llama3.1", "yarn", "dynamic", "longrope"] = key(
    "Plain RoPE, Llama 3.1's frequency scaling, YaRN, or two that follow each document's length: dynamic NTK scaling "
    "and LongRoPE."
  )
  rope_min_timescale: Positive = key("The shortest RoPE timescale.")
  rope_max_timescale: Positive = key("The longest RoPE timescale (theta).")
  partial_rotary_factor: Fraction = key("The share of each query and key head, from its start, that RoPE turns.")
  local_rope_max_timescale: Annotated[float, Field(ge=-1)] = key(
    "The same in layers with a window, whose RoPE is never scaled; -1 is `rope_max_timescale`.", per_family=True
  )
  rope_linear_scaling_factor: Positive = key("Divides positions by this factor.")
  rope_interleave: bool = key("`llama3.1` and `yarn`: pairs neighbouring elements. Plain RoPE pairs i with i + d/2.")
  rope_use_scale: bool = key("`llama3.1`: applies the frequency scaling.")
  llama3_rope_factor: Positive = key("`llama3.1`: how many times low frequencies are slowed.")
  llama3_original_length: Size = key("`llama3.1`: the context length before it was extended.")
  llama3_low_freq_factor: Positive = key("`llama3.1`: frequencies with fewer turns than this in it are slowed.")
  llama3_high_freq_factor: Positive = key("`llama3.1`: frequencies with more turns than this stay as they are.")
  rope_factor: Positive = key("YaRN and `dynamic`: how many times the context was extended.")
  max_position_embeddings: Size = key("YaRN: the extended context length.", affects={Effect.FOLDED_SCALE})
  original_max_position_embeddings: Size = key(
    "YaRN, `dynamic` and `longrope`: the context length before it was extended."
  )
  beta_fast: Positive = key("YaRN: frequencies with more turns than this in the original context stay as they are.")
  beta_slow: Positive = key("YaRN: frequencies with fewer turns than this are divided by `rope_factor`.")
  rope_truncate: bool = key("YaRN: rounds the ends of the blended range to whole dimensions.")
  rope_attention_scaling: bool = key("YaRN: multiplies the rotation by 0.1 ln(`rope_factor`) + 1.")
  rope_attention_factor: NonNegative = key("YaRN and `longrope`: multiplies the rotation by this instead; 0 is off.")
  longrope_short_factors: Annotated[tuple[Positive, ...], AsList] = key(
    "`longrope`: divides each frequency, in a document of up to `original_max_position_embeddings` tokens."
  )
  longrope_long_factors: Annotated[tuple[Positive, ...], AsList] = key("`longrope`: the same, in a longer document.")
  mscale: NonNegative = key(
    "MLA: strength of the score correction for an extended context.", affects={Effect.FOLDED_SCALE}
  )

  def rotated_part(self, width: int) -> int:
    """The elements that RoPE turns, of a head of this width. Latent attention has a width of its own for them."""
    return width if self.attention_type == "mla" else int(width * self.partial_rotary_factor)

  @property
  def local_timescale(self) -> float:
    return self.local_rope_max_timescale if self.local_rope_max_timescale > 0 else self.rope_max_timescale

  @property
  def rope_gain(self) -> float:
    """What the rotation is multiplied by."""
    if self.rope_type == "longrope":
      return self.rope_attention_factor or 1.0
    if self.rope_type != "yarn":
      return 1.0
    usual = yarn_gain(self.rope_factor) if self.rope_attention_scaling else 1.0
    return self.rope_attention_factor or usual


class ExpertKeys(Section):
  """Mixture of experts"""

  affects = (Effect.MODEL,)

  num_experts: Size = key("Routed experts in an MoE layer.")
  num_experts_per_tok: Size = key("Experts that each token visits.")
  base_moe_mlp_dim: Size = key(
    "Width of one expert. `auto` is `base_mlp_dim` in `mixtral` and `qwen3_moe`, and otherwise 7168."
  )
  load_balance_loss_weight: NonNegative = key(
    "Weight of the balance loss, which is part of the reported training loss.", affects={Effect.COMPILED_STEP}
  )
  capacity_factor: float = key(
    "An expert takes at most so many times its share of a sequence, earliest first; -1 is dropless.",
    affects={Effect.COMPILED_STEP},
  )
  use_random_routing: bool = key(
    "For benchmarks: a training step draws each token's experts at random, from `init_weights_seed` and the step, "
    "so that their load is even. The router still weighs them, and chooses them in evaluations.",
    affects={Effect.COMPILED_STEP},
  )
  norm_topk_prob: bool = key("`qwen3_moe`: scales the chosen experts' probabilities to sum to 1.", per_family=True)
  first_num_dense_layers: Count = key("DeepSeek: dense layers before the first MoE layer.", per_family=True)
  shared_experts: Count = key("Experts that every token visits.", per_family=True)
  routed_score_func: Annotated[Literal["", "softmax", "sigmoid"], nothing_means("")] = key(
    "DeepSeek: turns router logits into scores. Empty takes the softmax of the chosen experts' logits, like Mixtral.",
    per_family=True,
  )
  routed_bias: bool = key(
    "DeepSeek: adds `gate/bias` to the scores when choosing experts. It gets no gradient. "
    "In `gpt_oss` it is added to the router's logits, and is trained.",
    affects={Effect.WEIGHT_NAMES},
    per_family=True,
  )
  routed_bias_update_rate: NonNegative = key(
    "DeepSeek: moves that bias by this much each step, towards an even load.",
    affects={Effect.COMPILED_STEP},
    per_family=True,
  )
  routed_scaling_factor: Positive = key("DeepSeek: multiplies the routed experts' weights.", per_family=True)
  n_routing_groups: SizeOrAuto = key("DeepSeek: splits the experts into this many groups; -1 is off.", per_family=True)
  topk_routing_group: SizeOrAuto = key("DeepSeek: a token chooses only among this many best groups.", per_family=True)


def _quantization(name: Any) -> Any:
  """MaxText names each library's fp8 apart."""
  if name in ("fp8_full", "fp8_gpu"):
    return "fp8"
  if isinstance(name, str) and name not in ("", "fp8", "int8"):
    raise ValueError("use fp8 or int8, whose scales follow from each step's values. No other recipe is implemented")
  return name


class ComputeKeys(Section):
  """Precision and kernels"""

  affects = (Effect.COMPILED_STEP,)

  dtype: DType = key(
    "Type of activations and matmul operands. `auto` is bfloat16, except that a CPU decodes in float32.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  weight_dtype: DType = key(
    "Type in which weights are stored. `auto` is float32, and in `decode` it is `dtype`.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  quantization: Annotated[Literal["", "fp8", "int8"], BeforeValidator(_quantization), nothing_means("")] = key(
    "The layers multiply their weights in [this type](quantization.md) while they train, forward and backward. "
    "`fp8_full` and `fp8_gpu` mean `fp8`.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  matmul_precision: Literal["default", "high", "highest", "bfloat16", "float32"] = key("Precision of XLA's matmuls.")
  logits_dot_in_fp32: bool = key("Gives the output projection float32 operands.")
  attention: Annotated[str, name_or_part(*ATTENTION_KERNELS)] = key(
    "The attention backend. `autoselected` picks by hardware and length; `flash` by hardware alone; "
    "`cudnn_flash_te` and `cudnn_flash_jax` mean `cudnn` on a GPU and `flash` elsewhere. "
    "Yours is `package.module:KERNEL`."
  )
  megablox: bool = key("On TPU, multiplies experts with the megablox kernel; false uses `lax.ragged_dot`.")
  sparse_matmul: bool = key("False multiplies experts with ordinary matmuls, a tile of rows at a time, on TPU too.")
  grouped_matmul: Literal["autoselected", "hopper", "blackwell", "static", "tiled"] = key(
    "The experts' matmul. `hopper` and `blackwell` are bfloat16 kernels for those GPUs, `static` is for any GPU, and "
    "`tiled` is for CPUs. `autoselected` takes the fastest that works; on TPU it follows the two keys above."
  )
  expert_exchange: Literal["autoselected", "ragged", "padded"] = key(
    "How tokens reach experts on other devices. `ragged` sends the rows in use, and `padded` blocks of a fixed size. "
    "`autoselected` is `ragged`, except on CPUs, between GPU processes, and where it fails its check at the start."
  )
  num_vocab_tiling: Size = key("The least number of pieces in which the loss works through a device's logits.")


_Tile = Annotated[Size, Field(multiple_of=128)]


def _tile_keys() -> dict[str, Any]:
  """Each with its type and its declaration."""
  keys: dict[str, Any] = {}
  for name in ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"):
    keys[f"sa_block_{name}"] = (_Tile, key(f"Splash attention's `block_{name}`; `auto` is 512."))
  description = "Splash works out all its gradients in one kernel, which takes more memory."
  keys["sa_use_fused_bwd_kernel"] = (bool, key(description))

  uses = {"fwd": "the forward pass", "dlhs": "the input's gradient", "drhs": "the weight's gradient"}
  for weight, use, side in itertools.product(("wi", "wo"), uses, ("batch_seq", "embed_dim", "mlp_dim")):
    is_rows = side == "batch_seq"
    rounding = "" if is_rows else " It is rounded up to a multiple of 128, or to the whole side."
    description = f"Megablox's tile for `{weight}` in {uses[use]}; `auto` follows the array.{rounding}"
    keys[f"{weight}_tile_{use}_{side}"] = (_Tile if is_rows else Size, key(description))
  return keys


class _CompiledKeys(Section):
  affects = (Effect.COMPILED_STEP,)


TileKeys = create_model("TileKeys", __base__=_CompiledKeys, __doc__="Tiles of the TPU kernels", **_tile_keys())
TILE_SIZES = tuple(name for name, field in TileKeys.model_fields.items() if field.annotation is int)


class RematKeys(Section):
  """Recomputation"""

  affects = (Effect.COMPILED_STEP,)

  remat_policy: RematPolicy = key(
    "What a layer keeps for the backward pass. `auto` keeps the most that fits; `custom` reads the keys below. "
    "`minimal_flash` is an older name of `minimal_with_context`."
  )
  decoder_layer_input: Placement = key("A layer's input. It cannot be recomputed, so `remat` means `device`.")
  query_proj: Placement = key("Queries.")
  key_proj: Placement = key("Keys.")
  value_proj: Placement = key("Values.")
  qkv_proj: Placement = key("Those of queries, keys and values that are left at `remat`.")
  mla_q: Placement = key("MLA's low-rank query.")
  mla_kv: Placement = key("MLA's compressed keys and values.")
  context: Placement = key("Attention's result, before the output projection.")
  out_proj: Placement = key("Attention's output projection.")
  mlpwi_0: Placement = key("An MLP's or expert's first input projection.")
  mlpwi_1: Placement = key("Its second input projection.")
  mlpwi: Placement = key("Those of the input projections that are left at `remat`.")
  mlpwo: Placement = key("Its output projection.")
