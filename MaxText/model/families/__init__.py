"""Model families: each takes the config and returns wired layers."""

from flax import nnx

from MaxText.config import Config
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


def build_model(config: Config, ctx: LayerContext) -> Transformer:
  """A model with freshly drawn weights. Under `eval_shape` or `jit`, nothing is allocated or all is sharded."""
  stacks = FAMILIES.get(config.model.decoder_block, custom.stacks)(config, ctx)
  return Transformer(config, stacks, ctx, nnx.Rngs(config.run.init_weights_seed))
