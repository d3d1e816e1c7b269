"""SmolLM3: Llama's layers, of which some have no RoPE and some may have a window."""

import math
from dataclasses import replace

from flax import nnx

from MaxText.config.nope import interval_pattern
from MaxText.config.sections.model import SLIDING
from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.families.llama2 import LlamaLayer
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.rope import NO_ROPE
from MaxText.model.layers.stack import StackSpec


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  heads = parts.heads(config)
  has_rope = config["no_rope_layers"] or interval_pattern(config)
  types = config.layer_types

  def make_block(index: int, rngs: nnx.Rngs) -> LlamaLayer:
    rope = heads.rope if has_rope[index % len(has_rope)] else NO_ROPE
    window = config.attention.sliding_window_size if types[index % len(types)] == SLIDING else 0
    return LlamaLayer(config, ctx, rngs, replace(heads, rope=rope, window=window))

  return parts.patterned_stacks(config, math.lcm(len(has_rope), len(types)), make_block)
