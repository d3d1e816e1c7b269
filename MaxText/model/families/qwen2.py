"""Qwen2 and Qwen2.5: Llama's layers, with biases on the queries, keys and values."""

import functools

from MaxText.config.views import ModelConfig
from MaxText.model.families.llama2 import LlamaLayer
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.stack import StackSpec


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  make = functools.partial(LlamaLayer, config, ctx, biases_out=False)
  return [StackSpec("layers", config.model.num_layers, make)]
