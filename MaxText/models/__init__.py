"""Model families: each takes the config and returns wired layers."""

from flax import nnx

from MaxText.config import Config
from MaxText.layers.env import Env
from MaxText.models import custom, deepseek, llama, mixtral
from MaxText.models.transformer import Transformer

FAMILIES = {"llama2": llama.stacks, "mistral": llama.stacks, "mixtral": mixtral.stacks, "deepseek": deepseek.stacks}


def build_model(config: Config, env: Env) -> Transformer:
  """A model with freshly drawn weights. Under `eval_shape` or `jit`, nothing is allocated or all is sharded."""
  stacks = FAMILIES.get(config.model.decoder_block, custom.stacks)(config, env)
  return Transformer(config, stacks, env, nnx.Rngs(config.run.init_weights_seed))
