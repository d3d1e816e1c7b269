"""Between scanned and unscanned layers, and between scan axes, in weights and optimizer state alike."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from MaxText.sharding.weights import WeightInfo, leaves_with_weights
from MaxText.system.errors import UsageError


def stacking_keys(
  stored: Mapping[str, Any], weights: Sequence[WeightInfo], scan_axis: int, recorded_axis: int | None
) -> dict[str, Any]:
  """The keys under which these weights have the stored tree. Nothing, if it is not theirs under any."""
  in_stacks = [weight for weight in weights if weight.stack]
  if not in_stacks:
    return {}
  name = max(in_stacks, key=lambda weight: weight.blocks.start).stack
  decoder = stored.get("params", {}).get("params", {}).get("decoder", {})
  if name not in decoder:
    return {"scan_layers": False} if f"{name}_0" in decoder else {}

  depth = max((weight.layer_index or 0) + len(weight.blocks) for weight in in_stacks if weight.stack == name)
  shapes = [leaf.shape for leaf in jax.tree.leaves(decoder[name])]
  for axis in (scan_axis, 1 - scan_axis) if recorded_axis is None else (recorded_axis,):
    if all(shape[min(axis, len(shape) - 1)] == depth for shape in shapes):
      return {"scan_layers": True, "param_scan_axis": axis}
  return {"scan_layers": True, "param_scan_axis": scan_axis}


def _restack(arrays: Sequence[jax.Array], old_axis: int | None, new_axis: int | None) -> Sequence[jax.Array]:
  """An axis of None stands for one array for each layer."""
  arrays = jax.device_put(arrays, jax.memory.Space.Device)  # an optimizer's state may be offloaded
  layers = arrays if old_axis is None else jnp.unstack(arrays[0], axis=old_axis)
  return list(layers) if new_axis is None else [jnp.stack(layers, new_axis)]


def _grouped(tree: Any, weights: Sequence[WeightInfo]) -> dict[Any, list[tuple[int, Any, WeightInfo | None]]]:
  """The leaves with their numbers, under a name that is the same for all layers, however they are stacked."""
  groups = defaultdict(list)
  for number, (path, leaf, weight) in enumerate(leaves_with_weights(tree, weights)):
    if weight and weight.stack and weight.shape != leaf.shape:
      raise UsageError(
        f"This optimizer's state for {weight.path} has another shape than the weight, so it cannot be restacked. "
        "Resume with the scan_layers and param_scan_axis of the checkpoint."
      )
    name = (path[: -len(weight.keys)], weight.stack, weight.keys[2:]) if weight and weight.stack else path
    groups[name].append((number, leaf, weight))

  for group in groups.values():
    group.sort(key=lambda entry: entry[2].blocks.start if entry[2] else 0)
  return groups


def restacked(state: Any, source: Sequence[WeightInfo], target: Sequence[WeightInfo], like: Any) -> Any:
  """`like` has the result's structure and shardings. Each old array is freed as its new one is made."""
  old_groups = _grouped(state, source)
  leaves = {}
  for name, group in _grouped(like, target).items():
    numbers, likes, new_weights = zip(*group)
    _, arrays, old_weights = zip(*old_groups[name])
    if not (new_weights[0] and new_weights[0].stack):
      leaves[numbers[0]] = arrays[0]
      continue

    restack = functools.partial(_restack, old_axis=old_weights[0].stacked_on, new_axis=new_weights[0].stacked_on)
    made = jax.jit(restack, out_shardings=[leaf.sharding for leaf in likes])(arrays)
    leaves.update(zip(numbers, jax.block_until_ready(made)))
    for array in arrays:
      array.delete()
  return jax.tree.unflatten(jax.tree.structure(like), [leaves[number] for number in sorted(leaves)])
