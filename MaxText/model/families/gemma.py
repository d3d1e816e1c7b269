"""Gemma, and Gemma 2, one of whose layers is a sliding-window block followed by a global one."""

from collections.abc import Iterator

from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model.families import parts
from MaxText.model.layers.block import Block, Branch
from MaxText.model.layers.context import LayerContext


def _branches(
  config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs, suffix: str, window: int | None
) -> Iterator[Branch]:
  model = config.model
  attention, mlp = parts.attention(config, ctx, rngs, window), parts.mlp(config, model.base_mlp_dim, ctx, rngs)
  for name, norm, layer, has_norm_after in (
    ("self_attention", "self_attention_norm", attention, model.use_post_attn_norm),
    ("mlp", "ffw_norm", mlp, model.use_post_ffw_norm),
  ):
    yield Branch(name + suffix, layer, f"pre_{norm}{suffix}", f"post_{norm}{suffix}" if has_norm_after else "")


def stacks(config: ModelConfig, ctx: LayerContext) -> list[parts.StackSpec]:
  pair = {"_local": config.attention.sliding_window_size, "_global": 0}
  windows = pair if config.model.decoder_block == "gemma2" else {"": None}

  def layer(rngs: nnx.Rngs) -> Block:
    branches = [branch for suffix, window in windows.items() for branch in _branches(config, ctx, rngs, suffix, window)]
    return Block(config.model.emb_dim, ctx, *branches)

  return [parts.StackSpec("layers", config.model.num_layers, layer)]
