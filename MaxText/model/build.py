"""Builds the model that a config describes."""

import functools
import importlib

from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model import own
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.stack import MakeLayer, StackSpec
from MaxText.model.protocol import LanguageModel
from MaxText.model.transformer import Transformer
from MaxText.system.parts import is_part_name


def _stacks(config: ModelConfig, ctx: LayerContext) -> list[StackSpec]:
  name = config.model.decoder_block
  if is_part_name(name):
    return own.block_stacks(config, ctx)
  return importlib.import_module(f"MaxText.model.families.{name}").stacks(config, ctx)


def _transformed_layer(config: ModelConfig, ctx: LayerContext, make: MakeLayer, rngs: nnx.Rngs) -> nnx.Module:
  return own.transformed(make(rngs), config, ctx, rngs)


def build_model(config: ModelConfig, ctx: LayerContext) -> LanguageModel:
  """A model with freshly drawn weights. Under `eval_shape` or `jit`, nothing is allocated or all is sharded."""
  rngs = nnx.Rngs(config.init_weights_seed)
  has_transform = bool(config.model.model_transform)
  if config.model.model_class:
    model = own.whole_model(config, ctx, rngs)
    return own.transformed(model, config, ctx, rngs) if has_transform else model

  specs = _stacks(config, ctx)
  if has_transform:  # on each layer before it is stacked, so that new weights are scanned like the others
    specs = [spec._replace(make=functools.partial(_transformed_layer, config, ctx, spec.make)) for spec in specs]
  return Transformer(config, specs, ctx, rngs)
