"""Between scanned and unscanned layers, and between scan axes, in weights and optimizer state alike."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText.sharding.weights import REMAINDER, WeightInfo, leaves_with_weights
from MaxText.system.errors import UsageError


def stacking_keys(
  stored: Mapping[str, Any], weights: Sequence[WeightInfo], scan_axis: int, recorded_axis: int | None
) -> dict[str, Any]:
  """The keys under which these weights have the stored tree. Nothing, if it is not theirs under any."""
  in_stacks = [weight for weight in weights if weight.stack and not weight.prediction_depth]
  if not in_stacks:
    return {}
  name = max(in_stacks, key=lambda weight: (not weight.stack.endswith(REMAINDER), weight.blocks.start)).stack
  decoder = stored.get("params", {}).get("params", {}).get("decoder", {})
  if name not in decoder:
    return {"scan_layers": False} if f"{name.removesuffix(REMAINDER)}_0" in decoder else {}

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


def check_restackable(opt_state: Any, weights: Sequence[WeightInfo]) -> None:
  for _, leaf, weight in leaves_with_weights(opt_state, weights):
    if weight and weight.stack and weight.shape != leaf.shape:
      raise UsageError(f"the optimizer's state for {weight.path} has another shape than that weight.")


class _Leaf(NamedTuple):
  number: int  # among the leaves of its tree
  array: Any
  weight: WeightInfo


def _grouped(tree: Any, weights: Sequence[WeightInfo]) -> tuple[dict[Any, list[_Leaf]], dict[Any, tuple[int, Any]]]:
  """The stacks' leaves, layer by layer, under names that do not depend on the stacking; and all others, by path."""
  groups = defaultdict(list)
  others = {}
  for number, (path, array, weight) in enumerate(leaves_with_weights(tree, weights)):
    if weight and weight.stack:
      holder = path[: -len(weight.keys)]  # the weights themselves, or one of their moments
      groups[holder, weight.stack, weight.keys_in_layer].append(_Leaf(number, array, weight))
    else:
      others[path] = (number, array)

  for group in groups.values():
    group.sort(key=lambda leaf: leaf.weight.blocks.start)
  return groups, others


def restacked(state: Any, source: Sequence[WeightInfo], target: Sequence[WeightInfo], like: Any) -> Any:
  """`like` has the result's structure and shardings. Each old array is freed as its new one is made."""
  old_groups, old_others = _grouped(state, source)
  new_groups, new_others = _grouped(like, target)
  arrays = {number: old_others[path][1] for path, (number, _) in new_others.items()}

  for name, new in new_groups.items():
    old = old_groups[name]
    restack = functools.partial(_restack, old_axis=old[0].weight.stacked_on, new_axis=new[0].weight.stacked_on)
    made = jax.jit(restack, out_shardings=[leaf.array.sharding for leaf in new])([leaf.array for leaf in old])
    arrays.update(zip([leaf.number for leaf in new], jax.block_until_ready(made)))
    for leaf in old:
      leaf.array.delete()
  return jax.tree.unflatten(jax.tree.structure(like), [arrays[number] for number in sorted(arrays)])
