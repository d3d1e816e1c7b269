"""Builds the model that a config describes."""

from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model.families import custom, deepseek, gemma, llama, mixtral, qwen3
from MaxText.model.layers.context import LayerContext
from MaxText.model.transformer import Transformer

FAMILIES = {
  **dict.fromkeys(("llama2", "mistral", "qwen3"), llama.stacks),
  **dict.fromkeys(("gemma", "gemma2"), gemma.stacks),
  "mixtral": mixtral.stacks,
  "qwen3_moe": qwen3.stacks,
  "deepseek": deepseek.stacks,
}


def build_model(config: ModelConfig, ctx: LayerContext) -> Transformer:
  """A model with freshly drawn weights. Under `eval_shape` or `jit`, nothing is allocated or all is sharded."""
  stacks = FAMILIES.get(config.model.decoder_block, custom.stacks)(config, ctx)
  return Transformer(config, stacks, ctx, nnx.Rngs(config.init_weights_seed))
