"""What a model may offer beyond the LanguageModel protocol. The built-in Transformer offers all of it."""

from typing import Any, NamedTuple

from flax import nnx

from MaxText.model.layers.attention import Heads, SelfAttention
from MaxText.model.layers.delta_net import DeltaHeads, GatedDeltaNet
from MaxText.model.layers.pattern import blocks_of
from MaxText.model.layers.stack import Stack
from MaxText.model.transformer import Transformer


class StackInfo(NamedTuple):
  name: str
  depth: int
  heads: tuple[Heads, ...]  # of the attention in one layer
  period: int = 1  # how many of `base_num_decoder_layers` one layer is
  delta_heads: tuple[DeltaHeads, ...] = ()  # of its blocks that have a Gated DeltaNet in place of attention


def _heads_within(module: Any) -> tuple[Heads, ...]:
  return tuple(part.heads for _, part in nnx.iter_modules(module) if isinstance(part, SelfAttention))


def _stack_info(stack: Stack, layer: nnx.Module) -> StackInfo:
  delta_heads = tuple(part.heads for _, part in nnx.iter_modules(layer) if isinstance(part, GatedDeltaNet))
  return StackInfo(stack.name, stack.depth, _heads_within(layer), len(blocks_of(layer)), delta_heads)


def stacks_of(model: Any) -> tuple[StackInfo, ...]:
  """The runs of identical layers. Last comes the one that a pipeline takes. A user's whole model has none."""
  if not isinstance(model, Transformer):
    return ()
  decoder = model.decoder
  stacks = sorted((*decoder.prediction_stacks, *decoder.stacks), key=lambda stack: stack.name == decoder.main_stack)
  return tuple(_stack_info(stack, stack.layer(decoder)) for stack in stacks)


def attention_heads(model: Any) -> list[Heads]:
  """Of every built-in attention layer that a token passes."""
  if not isinstance(model, Transformer):
    return list(_heads_within(model))
  return [heads for stack in stacks_of(model) for heads in stack.heads * stack.depth]


def has_only_our_layers(model: Any) -> bool:
  """Whether a KV cache or a copy for each replica works. A user's code may mix tokens or name axes as it likes."""
  return isinstance(model, Transformer) and not model.has_users_layers
