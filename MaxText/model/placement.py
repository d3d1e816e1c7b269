"""Where each weight lies among a model's stacks, layers and transformer blocks.

A layer is one block, unless it has `block_names` and `place_in_block`, as a Pattern has. None of this is kept on the
weights themselves: layers whose metadata differed would each be traced anew.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from flax import nnx

from MaxText.model.layers.stack import Stack
from MaxText.sharding.weights import WeightInfo


class _Place(NamedTuple):
  """Of one attribute of the decoder: a layer, a block of an unscanned pattern, or all layers of a scanned stack."""

  stack: Stack
  layer: Any
  layer_index: int | None
  block_name: str
  first_blocks: range  # of each of its layers
  prediction_depth: int = 0


def _places(decoder: nnx.Module, stacks: Sequence[Stack]) -> dict[str, _Place]:
  places = {}
  first = 0
  for stack in stacks:
    layer = stack.layer(decoder)
    per_layer = len(layer.block_names) if hasattr(layer, "place_in_block") else 1
    firsts = range(first, first + stack.depth * per_layer, per_layer)
    first = firsts.stop

    for attribute in stack.attributes:
      index, block_name = stack.place_of(attribute)
      own_firsts = firsts if index is None else firsts[index : index + 1]
      places[attribute] = _Place(stack, layer, index, block_name, own_firsts)
  return places


def _placed(weight: WeightInfo, place: _Place) -> WeightInfo:
  weight = replace(weight, block_name=place.block_name)
  in_layer = weight.keys_in_layer
  block = 0
  in_block = in_layer
  if hasattr(place.layer, "place_in_block"):
    block, in_block = place.layer.place_in_block(in_layer)

  firsts = place.first_blocks
  experts = in_layer[:-2]  # of a router's bias, which is their gate/bias
  return replace(
    weight,
    stack=place.stack.name,
    layer_index=place.layer_index,
    blocks=range(firsts.start + block, firsts.stop + block, firsts.step),
    prediction_depth=place.prediction_depth,
    path_in_block="/".join(map(str, in_block)),
    balances="/".join([place.stack.name, *map(str, experts)]) if weight.role == "router_bias" else "",
  )


def place_weights(
  weights: Sequence[WeightInfo], decoder: nnx.Module, stacks: Sequence[Stack], prediction_stacks: Sequence[Stack]
) -> list[WeightInfo]:
  """The blocks of multi-token prediction are numbered after the model's last, as in DeepSeek's checkpoints."""
  places = _places(decoder, [*stacks, *prediction_stacks])
  for depth, stack in enumerate(prediction_stacks, 1):
    places[stack.name] = places[stack.name]._replace(prediction_depth=depth)
  return [_placed(weight, places[weight.keys[1]]) if weight.keys[1] in places else weight for weight in weights]
