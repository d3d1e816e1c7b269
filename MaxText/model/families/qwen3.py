"""Dense Qwen3: Llama's layers with `use_qk_norm`, and the scale of the scores kept out of the weights."""

import functools

from MaxText.config.views import ModelConfig
from MaxText.model import parts
from MaxText.model.families.llama2 import LlamaLayer
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.stack import StackSpec


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  make = functools.partial(LlamaLayer, config, ctx, heads=parts.heads(config, scales_scores=True))
  return [StackSpec("layers", config.model.num_layers, make)]
