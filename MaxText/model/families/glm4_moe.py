"""GLM-4.5: DeepSeek's layers, except that `attention_bias` leaves out the output and `norm_topk_prob` is a choice."""

import functools
from dataclasses import replace

from MaxText.config.views import ModelConfig
from MaxText.model.families import deepseek
from MaxText.model.families.llama2 import LlamaLayer
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.stack import StackSpec


def stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  routing = replace(deepseek.usual_routing(config), normalizes=config.experts.norm_topk_prob)
  dense = functools.partial(LlamaLayer, config, ctx, biases_out=False)
  moe = functools.partial(deepseek.DeepSeekMoeLayer, config, ctx, routing=routing, biases_out=False)

  dense_depth = config.experts.first_num_dense_layers
  return [
    StackSpec("dense_layers", dense_depth, dense),
    StackSpec("moe_layers", config.model.num_layers - dense_depth, moe, has_aux_loss=True),
  ]
