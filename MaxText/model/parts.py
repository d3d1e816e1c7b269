"""The layers that families share, sized from the config."""

import math
from collections.abc import Callable
from dataclasses import replace

from flax import nnx

from MaxText.config.sections.model import SLIDING
from MaxText.config.views import ModelConfig
from MaxText.model.layers.attention import GroupedQueryAttention, Heads, SelfAttention
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.mla import LatentAttention
from MaxText.model.layers.mlp import MLP
from MaxText.model.layers.moe import Experts
from MaxText.model.layers.norm import RMSNorm
from MaxText.model.layers.pattern import Pattern
from MaxText.model.layers.rope import Rope, llama3_frequencies, plain_frequencies, yarn_frequencies
from MaxText.model.layers.rope_stretch import DynamicStretch, LongStretch, Stretch
from MaxText.model.layers.router import Routing
from MaxText.model.layers.stack import StackSpec
from MaxText.sharding.weights import REMAINDER


def rope(config: ModelConfig, dim: int) -> Rope:
  """The RoPE that the keys describe, for heads of this width."""
  keys = config.attention
  frequencies = plain_frequencies(keys.rotated_part(dim), keys.rope_min_timescale, keys.rope_max_timescale)
  if keys.rope_type == "llama3.1" and keys.rope_use_scale:
    turns = (keys.llama3_high_freq_factor, keys.llama3_low_freq_factor)
    frequencies = llama3_frequencies(frequencies, keys.llama3_rope_factor, keys.llama3_original_length, turns)
  elif keys.rope_type == "yarn":
    frequencies = yarn_frequencies(
      frequencies,
      base=keys.rope_max_timescale,
      factor=keys.rope_factor,
      original_length=keys.original_max_position_embeddings,
      turns=(keys.beta_fast, keys.beta_slow),
      truncate=keys.rope_truncate,
    )

  frequencies = frequencies / keys.rope_linear_scaling_factor
  stretch: Stretch | None = None
  if keys.rope_type == "dynamic":
    stretch = DynamicStretch(keys.original_max_position_embeddings, keys.rope_factor, keys.rotated_part(dim))
  elif keys.rope_type == "longrope":
    long = frequencies / keys.longrope_long_factors
    stretch = LongStretch(keys.original_max_position_embeddings, tuple(long.tolist()))
    frequencies = frequencies / keys.longrope_short_factors

  interleaved = keys.rope_interleave and keys.rope_type in ("llama3.1", "yarn")
  return Rope(tuple(frequencies.tolist()), interleaved, keys.rope_gain, stretch)


def _latent_heads(config: ModelConfig) -> Heads:
  keys = config.attention
  count = config.model.widened(config.model.base_num_query_heads)
  qk_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
  is_extended = keys.max_position_embeddings > keys.original_max_position_embeddings
  correction = 0.1 * keys.mscale * math.log(keys.rope_factor) + 1 if is_extended else 1
  return Heads(
    count=count,
    kv_count=count,
    qk_dim=qk_dim,
    v_dim=keys.v_head_dim,
    rope=rope(config, keys.qk_rope_head_dim),
    soft_cap=keys.attn_logits_soft_cap,
    score_scale=qk_dim**-0.5 * correction**2,
    has_sinks=keys.attention_sink,
  )


def heads(config: ModelConfig, scales_scores: bool = False) -> Heads:
  """The heads that the keys describe. A family changes some with `dataclasses.replace`.

  1/sqrt(head_dim) is part of the query kernel, unless a norm would undo it there, or with `scales_scores`.
  """
  model = config.model
  keys = config.attention
  if keys.attention_type == "mla":
    return _latent_heads(config)
  return Heads(
    count=model.widened(model.base_num_query_heads),
    kv_count=model.widened(model.base_num_kv_heads),
    qk_dim=model.head_dim,
    v_dim=model.head_dim,
    rope=rope(config, model.head_dim),
    window=keys.sliding_window_size if keys.attention_type == "local_sliding" else 0,
    chunk=keys.chunk_attn_window_size if keys.attention_type == "chunk" else 0,
    soft_cap=keys.attn_logits_soft_cap,
    score_scale=model.head_dim**-0.5 if keys.use_qk_norm or scales_scores else 1.0,
    has_sinks=keys.attention_sink,
  )


def local_and_global_heads(config: ModelConfig) -> list[Heads]:
  """For each block of the pattern of `layer_types`. Those with a window have plain RoPE, with a base of their own."""
  keys = config.attention
  full = heads(config)
  frequencies = plain_frequencies(keys.rotated_part(full.qk_dim), keys.rope_min_timescale, keys.local_timescale)
  local = replace(full, window=keys.sliding_window_size, rope=Rope(tuple(frequencies.tolist())))
  return [local if kind == SLIDING else full for kind in config.layer_types]


def attention(
  config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, own_heads: Heads | None = None, biases_out: bool = True
) -> SelfAttention:
  """`biases_out` says whether `attention_bias` also covers the output projection."""
  keys = config.attention
  shape = own_heads or heads(config)
  if keys.attention_type == "mla":
    return LatentAttention(config.model.emb_dim, shape, keys.q_lora_rank, keys.kv_lora_rank, ctx, rngs)
  return GroupedQueryAttention(
    config.model.emb_dim,
    shape,
    ctx,
    rngs,
    use_qk_norm=keys.use_qk_norm,
    qkv_bias=keys.attention_bias,
    out_bias=keys.attention_bias and biases_out,
  )


def norm(config: ModelConfig, ctx: LayerContext) -> RMSNorm:
  return RMSNorm(config.model.emb_dim, ctx)


def mlp(config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, base_width: int | None = None) -> MLP:
  model = config.model
  width = model.widened(base_width or model.base_mlp_dim)
  return MLP(model.emb_dim, width, model.mlp_activations, ctx, rngs, model.mlp_bias)


def routing(config: ModelConfig) -> Routing:
  """Mixtral's: a softmax over the chosen experts. A family changes it with `dataclasses.replace`."""
  keys = config.experts
  z_multiplier = config.regularization.router_z_loss_multiplier
  return Routing(keys.num_experts, keys.num_experts_per_tok, keys.load_balance_loss_weight, z_multiplier=z_multiplier)


def experts(
  config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, own_routing: Routing, kind: Callable[..., Experts] = Experts
) -> Experts:
  model = config.model
  width = model.widened(config.experts.base_moe_mlp_dim)
  keys = config.experts
  capped = replace(own_routing, capacity_factor=max(keys.capacity_factor, 0), is_random=keys.use_random_routing)
  return kind(model.emb_dim, width, model.mlp_activations, capped, ctx, rngs)


def patterned_stacks(
  config: ModelConfig, period: int, make_block: Callable[[int, nnx.Rngs], nnx.Module], has_aux_loss: bool = False
) -> list[StackSpec]:
  """The stacks of a model whose blocks repeat after `period`. `make_block(index, rngs)` builds one of the pattern.

  `has_aux_loss` says that some of them have experts. Only those count in the mean of the auxiliary losses.
  """

  def first(count: int) -> Callable[[nnx.Rngs], Pattern]:
    return lambda rngs: Pattern([make_block(index, rngs) for index in range(count)])

  repeats, left_over = divmod(config.model.num_layers, period)
  return [
    StackSpec("layers", repeats, first(period), has_aux_loss, period=period),
    StackSpec("layers" + REMAINDER, min(left_over, 1), first(left_over), has_aux_loss, period=left_over),
  ]
