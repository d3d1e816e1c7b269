"""Gemma, and Gemma 2, one of whose layers is a sliding-window block followed by a global one."""

from collections.abc import Iterator

from flax import nnx

from MaxText.config import Config
from MaxText.layers.block import Block, Branch
from MaxText.layers.env import Env
from MaxText.models import parts


def _branches(config: Config, env: Env, rngs: nnx.Rngs, suffix: str, window: int | None) -> Iterator[Branch]:
  model = config.model
  attention, mlp = parts.attention(config, env, rngs, window), parts.mlp(config, model.base_mlp_dim, env, rngs)
  for name, norm, layer, has_norm_after in (
    ("self_attention", "self_attention_norm", attention, model.use_post_attn_norm),
    ("mlp", "ffw_norm", mlp, model.use_post_ffw_norm),
  ):
    yield Branch(name + suffix, layer, f"pre_{norm}{suffix}", f"post_{norm}{suffix}" if has_norm_after else "")


def stacks(config: Config, env: Env) -> list[parts.Layers]:
  pair = {"_local": config.attention.sliding_window_size, "_global": 0}
  windows = pair if config.model.decoder_block == "gemma2" else {"": None}

  def layer(rngs: nnx.Rngs) -> Block:
    branches = [branch for suffix, window in windows.items() for branch in _branches(config, env, rngs, suffix, window)]
    return Block(config.model.emb_dim, env, *branches)

  return [parts.Layers("layers", config.model.num_layers, layer)]
