"""The layers that families share, sized from the config."""

import math
import operator
from dataclasses import replace
from typing import NamedTuple

from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model.layers import rope
from MaxText.model.layers.attention import GroupedQueryAttention, Heads, LatentAttention, SelfAttention
from MaxText.model.layers.block import Block, Branch
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.linear import MLP
from MaxText.model.layers.moe import Experts, ExpertsWithShared
from MaxText.model.layers.router import Routing
from MaxText.model.layers.stack import CallLayer, MakeLayer


class StackSpec(NamedTuple):
  """A run of identical layers, as a family asks for it."""

  name: str
  depth: int
  make: MakeLayer
  has_loss: bool = False  # whether they count in the mean of the auxiliary losses
  call: CallLayer = operator.call


def _rope(config: ModelConfig, dim: int) -> rope.Rope:
  keys = config.attention
  frequencies = rope.plain_frequencies(dim, keys.rope_min_timescale, keys.rope_max_timescale)
  if keys.rope_type == "llama3.1" and keys.rope_use_scale:
    turns = keys.llama3_high_freq_factor, keys.llama3_low_freq_factor
    frequencies = rope.llama3_frequencies(frequencies, keys.llama3_rope_factor, keys.llama3_original_length, turns)
  elif keys.rope_type == "yarn":
    turns, length = (keys.beta_fast, keys.beta_slow), keys.original_max_position_embeddings
    frequencies = rope.yarn_frequencies(
      frequencies, keys.rope_max_timescale, keys.rope_factor, length, turns, keys.rope_truncate
    )
  interleaved = keys.rope_interleave and keys.rope_type != "default"
  return rope.Rope(tuple((frequencies / keys.rope_linear_scaling_factor).tolist()), interleaved, keys.rope_gain)


def heads(config: ModelConfig) -> Heads:
  model, keys = config.model, config.attention
  count, cap = model.widened(model.base_num_query_heads), keys.attn_logits_soft_cap
  if keys.attention_type == "mla":
    qk_dim, is_extended = (
      keys.qk_nope_head_dim + keys.qk_rope_head_dim,
      keys.max_position_embeddings > keys.original_max_position_embeddings,
    )
    scale = qk_dim**-0.5 * (0.1 * keys.mscale * math.log(keys.rope_factor) * is_extended + 1) ** 2
    return Heads(count, count, qk_dim, keys.v_head_dim, _rope(config, keys.qk_rope_head_dim), 0, cap, scale)
  window = keys.sliding_window_size if keys.attention_type == "local_sliding" else 0
  dim = model.head_dim
  scale = dim**-0.5 if keys.use_qk_norm or model.decoder_block.startswith("qwen3") else 1.0
  return Heads(count, model.widened(model.base_num_kv_heads), dim, dim, _rope(config, dim), window, cap, scale)


def attention(config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, window: int | None = None) -> SelfAttention:
  keys, emb_dim = config.attention, config.model.emb_dim
  shape = heads(config) if window is None else replace(heads(config), window=window)
  if keys.attention_type == "mla":
    return LatentAttention(emb_dim, shape, keys.q_lora_rank, keys.kv_lora_rank, ctx, rngs)
  return GroupedQueryAttention(emb_dim, shape, keys.use_qk_norm, ctx, rngs)


def block(
  config: ModelConfig, ctx: LayerContext, attention: SelfAttention, name: str, layer: MLP | Experts | ExpertsWithShared
) -> Block:
  """Attention and a feed-forward layer, with the names of their norms in most families."""
  first = Branch("self_attention", attention, "pre_self_attention_layer_norm")
  return Block(config.model.emb_dim, ctx, first, Branch(name, layer, "post_self_attention_layer_norm"))


def mlp(config: ModelConfig, base_width: int, ctx: LayerContext, rngs: nnx.Rngs) -> MLP:
  model = config.model
  return MLP(model.emb_dim, model.widened(base_width), model.mlp_activations, ctx, rngs)


def experts(
  config: ModelConfig, routing: Routing, ctx: LayerContext, rngs: nnx.Rngs, kind: type[Experts] = Experts
) -> Experts:
  model, routing = config.model, replace(routing, capacity_factor=max(config.experts.capacity_factor, 0))
  return kind(model.emb_dim, model.widened(config.experts.base_moe_mlp_dim), model.mlp_activations, routing, ctx, rngs)
