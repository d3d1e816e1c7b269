"""Gemma 3: Gemma's layers with normalized queries and keys, most of them with a window and a RoPE of their own."""

from dataclasses import replace

from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.families.gemma import GemmaLayer
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.stack import StackSpec


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  scalar = config["query_pre_attn_scalar"] or config.model.head_dim
  heads = [replace(each, score_scale=scalar**-0.5) for each in parts.local_and_global_heads(config)]
  return parts.patterned_stacks(config, len(heads), lambda index, rngs: GemmaLayer(config, ctx, rngs, heads[index]))
