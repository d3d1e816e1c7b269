"""Builds the model that a config describes."""

import functools
import importlib
from dataclasses import replace
from types import ModuleType

from flax import nnx

from MaxText.config.views import ModelConfig
from MaxText.model import lora, own, parts
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.pattern import Pattern, blocks_of
from MaxText.model.layers.stack import MakeLayer, StackSpec
from MaxText.model.protocol import LanguageModel
from MaxText.model.transformer import MakeNorm, Transformer
from MaxText.system.errors import UsageError
from MaxText.system.parts import is_part_name


def _family(config: ModelConfig) -> ModuleType | None:
  """None for a block of the user's."""
  name = config.model.decoder_block
  return None if is_part_name(name) else importlib.import_module(f"MaxText.model.families.{name}")


def _transformed_layer(config: ModelConfig, ctx: LayerContext, make: MakeLayer, rngs: nnx.Rngs) -> nnx.Module:
  layer = make(rngs)
  blocks = [own.transformed(block, config, ctx, rngs) for block in blocks_of(layer)]
  return Pattern(blocks) if isinstance(layer, Pattern) else blocks[0]


def _adapted_layer(config: ModelConfig, ctx: LayerContext, spec: StackSpec, rngs: nnx.Rngs) -> nnx.Module:
  return lora.adapted(spec.make(rngs), config, ctx, rngs, spec.name)


def _users_model(config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs) -> LanguageModel:
  model = own.whole_model(config, ctx, rngs)
  if config.model.model_transform:
    model = own.transformed(model, config, ctx, rngs)
  if config.lora.enable_lora:
    model = lora.adapted(model, config, ctx, rngs)
    lora.refuse_without_adapters([model], config)
  return model


def _transformer(config: ModelConfig, ctx: LayerContext, rngs: nnx.Rngs) -> Transformer:
  """A transform and LoRA change each layer before it is stacked, so that new weights are scanned like the others."""
  family = _family(config)
  specs = family.stacks(config, ctx) if family else own.block_stacks(config, ctx)
  make_norm: MakeNorm = getattr(family, "final_norm", parts.norm)
  if config.model.model_transform:
    specs = [spec._replace(make=functools.partial(_transformed_layer, config, ctx, spec.make)) for spec in specs]
  if not config.lora.enable_lora:
    return Transformer(config, specs, make_norm, ctx, rngs)

  if config.mtp.mtp_num_layers:  # here, since a checkpoint may have turned LoRA on after the keys were checked
    raise UsageError(
      f"{config.cite('mtp_num_layers')} adds whole layers, but {config.cite('lora.enable_lora')} keeps only adapters. "
      "Remove one of the two. trainable_parameters_mask=[mtp_] trains those layers alone."
    )
  specs = [spec._replace(make=functools.partial(_adapted_layer, config, ctx, spec)) for spec in specs]
  model = Transformer(config, specs, make_norm, ctx, rngs)
  layers = [stack.layer(model.decoder) for stack in model.decoder.stacks]
  lora.refuse_without_adapters(layers, config)
  return model


def build_model(config: ModelConfig, ctx: LayerContext) -> LanguageModel:
  """A model with freshly drawn weights. Under `eval_shape` or `jit`, nothing is allocated or all is sharded."""
  if config.model.family and config.model.family.has_zero_centered_norms:
    ctx = replace(ctx, norm_offset=1.0)

  rngs = nnx.Rngs(config.init_weights_seed)
  model = _users_model(config, ctx, rngs) if config.model.model_class else _transformer(config, ctx, rngs)
  if config.lora.enable_lora:
    lora.freeze_base(model, config, ctx)
  return model
