"""The layers that families share, sized from the config."""

import math
import operator
from typing import NamedTuple

from flax import nnx

from MaxText.config import Config
from MaxText.layers import rope
from MaxText.layers.attention import GroupedQueryAttention, Heads, LatentAttention, SelfAttention
from MaxText.layers.env import Env
from MaxText.layers.experts import Experts
from MaxText.layers.linear import MLP
from MaxText.layers.router import Routing
from MaxText.layers.stack import CallLayer, MakeLayer


class Layers(NamedTuple):
  """A run of identical layers, as a family asks for it."""

  name: str
  depth: int
  make: MakeLayer
  has_loss: bool = False  # whether they count in the mean of the auxiliary losses
  call: CallLayer = operator.call


def _rope(config: Config, dim: int) -> rope.Rope:
  keys = config.attention
  frequencies, gain = rope.plain_frequencies(dim, keys.rope_min_timescale, keys.rope_max_timescale), 1.0
  if keys.rope_type == "llama3.1" and keys.rope_use_scale:
    frequencies = rope.llama3_frequencies(frequencies)
  elif keys.rope_type == "yarn":
    turns, length = (keys.beta_fast, keys.beta_slow), keys.original_max_position_embeddings
    frequencies = rope.yarn_frequencies(
      frequencies, keys.rope_max_timescale, keys.rope_factor, length, turns, keys.rope_truncate
    )
    gain += 0.1 * max(math.log(keys.rope_factor), 0) * keys.rope_attention_scaling
  interleaved = keys.rope_interleave and keys.rope_type != "default"
  return rope.Rope(tuple((frequencies / keys.rope_linear_scaling_factor).tolist()), interleaved, gain)


def heads(config: Config) -> Heads:
  model, keys = config.model, config.attention
  count, cap = model.widened(model.base_num_query_heads), keys.attn_logits_soft_cap
  if keys.attention_type == "mla":
    qk_dim = keys.qk_nope_head_dim + keys.qk_rope_head_dim
    return Heads(count, count, qk_dim, keys.v_head_dim, _rope(config, keys.qk_rope_head_dim), soft_cap=cap)
  window = keys.sliding_window_size if keys.attention_type == "local_sliding" else 0
  dim = model.head_dim
  return Heads(count, model.widened(model.base_num_kv_heads), dim, dim, _rope(config, dim), window, cap)


def attention(config: Config, env: Env, rngs: nnx.Rngs) -> SelfAttention:
  keys, emb_dim, shape = config.attention, config.model.emb_dim, heads(config)
  if keys.attention_type != "mla":
    return GroupedQueryAttention(emb_dim, shape, env, rngs)
  scale = shape.qk_dim**-0.5
  if keys.max_position_embeddings > keys.original_max_position_embeddings:
    scale *= (0.1 * keys.mscale * math.log(keys.rope_factor) + 1) ** 2
  return LatentAttention(emb_dim, shape, keys.q_lora_rank, keys.kv_lora_rank, scale, env, rngs)


def mlp(config: Config, base_width: int, env: Env, rngs: nnx.Rngs) -> MLP:
  model = config.model
  return MLP(model.emb_dim, model.widened(base_width), model.mlp_activations, env, rngs)


def experts(config: Config, routing: Routing, env: Env, rngs: nnx.Rngs, kind: type[Experts] = Experts) -> Experts:
  model = config.model
  return kind(model.emb_dim, model.widened(config.experts.base_moe_mlp_dim), model.mlp_activations, routing, env, rngs)
