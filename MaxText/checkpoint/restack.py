"""Between scanned and unscanned layers, and between scan axes, in weights and optimizer state alike."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.model.layers.stack import Stack
from MaxText.model.transformer import Transformer


def stacking_keys(stored: Mapping[str, Any], model: Transformer, recorded_axis: int | None) -> dict[str, Any]:
  """The keys under which this model has the stored tree. Nothing, if that is not this model's under any."""
  decoder, stack = stored.get("params", {}).get("params", {}).get("decoder", {}), model.decoder.stacks[-1]
  if stack.name not in decoder:
    return {"scan_layers": False} if f"{stack.name}_0" in decoder else {}
  shapes = [leaf.shape for leaf in jax.tree.leaves(decoder[stack.name])]
  axes = (stack.scan_axis, 1 - stack.scan_axis) if recorded_axis is None else (recorded_axis,)
  fitting = (axis for axis in axes if all(shape[min(axis, len(shape) - 1)] == stack.depth for shape in shapes))
  return {"scan_layers": True, "param_scan_axis": next(fitting, stack.scan_axis)}


def _names(stack: Stack) -> list[str]:
  return [stack.name] if stack.scan else [f"{stack.name}_{index}" for index in range(stack.depth)]


def _restack(arrays: Sequence[jax.Array], old: Stack, new: Stack) -> Sequence[jax.Array]:
  arrays = jax.device_put(arrays, jax.memory.Space.Device)  # an optimizer's state may be offloaded
  layers = jnp.unstack(arrays[0], axis=min(old.scan_axis, arrays[0].ndim - 1)) if old.scan else arrays
  return [jnp.stack(layers, min(new.scan_axis, layers[0].ndim))] if new.scan else list(layers)


def restacked(state: Any, source: Transformer, target: Transformer, like: Any) -> Any:
  """`like` has the result's shardings. Each old array is freed as its new one is made."""

  def convert(like: Any, tree: Any) -> Any:
    if not isinstance(tree, dict):
      return tree
    decoder = dict(tree["decoder"])
    for old, new in zip(source.decoder.stacks, target.decoder.stacks):
      olds = zip(*(jax.tree.leaves(decoder.pop(name)) for name in _names(old)))
      likes = zip(*(jax.tree.leaves(like["decoder"][name]) for name in _names(new)))
      made, restack = [], functools.partial(_restack, old=old, new=new)
      for arrays, wanted in zip(olds, likes):
        made.append(jax.block_until_ready(jax.jit(restack, out_shardings=[leaf.sharding for leaf in wanted])(arrays)))
        for array in arrays:
          array.delete()
      structure: Any = jax.tree.structure(like["decoder"][_names(new)[0]])
      decoder |= {name: structure.unflatten(leaves) for name, leaves in zip(_names(new), zip(*made))}
    return tree | {"decoder": decoder}

  return jax.tree.map(convert, like, state, is_leaf=lambda node: isinstance(node, dict) and "decoder" in node)
