"""Matches a prefix tree of partial specs to the weights, and refuses those that cannot hold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.auto_shard.program import Pins, pins_of
from MaxText.system.errors import UsageError
from MaxText.system.phrases import suggest

Path = tuple[str, ...]


def plain_path(keys: Any) -> Path:
  """The same for a dict's key and an attribute, so that a plain dict can annotate any container."""
  return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _problems(spec: Any, shape: Sequence[int], sizes: Mapping[str, int]) -> Iterator[str]:
  if not isinstance(spec, PartitionSpec):
    yield "that is not a PartitionSpec. Write PartitionSpec(...), None or PartitionSpec.UNCONSTRAINED."
    return
  if len(spec) > len(shape):
    yield f"it has more entries than the shape {tuple(shape)} has dimensions. Shorten it."
    return
  dims = [pin or () for pin in pins_of(spec, len(shape))]
  used = sum(dims, ())
  for axis in dict.fromkeys(used):
    if axis not in sizes:
      yield f"the mesh has no axis {axis!r}, only {', '.join(sizes)}.{suggest(str(axis), sizes)}"
    elif used.count(axis) > 1:
      yield f"it names the axis {axis!r} twice. Name it once."
  for dim, (size, axes) in enumerate(zip(shape, dims)):
    if size % (ways := math.prod(sizes.get(axis, 1) for axis in axes)):
      yield f"{' x '.join(axes)} = {ways} does not divide dimension {dim}, of size {size}. Leave it open."


def resolve(annotations: Any, params: Any, sizes: Mapping[str, int]) -> list[Pins | None]:
  """Each weight's pins. One that the annotations leave out is open."""
  nodes = {
    plain_path(keys): leaf for keys, leaf in jax.tree.leaves_with_path(params, is_leaf=lambda node: node is None)
  }
  weights = [(plain_path(keys), np.shape(leaf)) for keys, leaf in jax.tree.leaves_with_path(params)]
  if annotations is None:
    return [None] * len(weights)
  leaves = jax.tree.leaves_with_path(annotations, is_leaf=lambda node: node is None)
  given = {plain_path(keys): leaf.spec if isinstance(leaf, NamedSharding) else leaf for keys, leaf in leaves}
  unused = given.keys() - nodes.keys()  # params may hold a None of their own
  pins: list[Pins | None] = []
  problems = []
  for path, shape in weights:
    prefix = next((path[:length] for length in range(len(path) + 1) if path[:length] in given), None)
    unused -= {prefix}
    if prefix is None or given[prefix] is PartitionSpec.UNCONSTRAINED:
      pins.append(None)
      continue
    spec = PartitionSpec() if given[prefix] is None else given[prefix]
    found = [
      f"The annotation {spec!r} for {'/'.join(('params', *path))}: {text}" for text in _problems(spec, shape, sizes)
    ]
    problems += found
    pins.append(None if found else pins_of(spec, len(shape)))
  names = ["/".join(path) for path, _ in weights]
  for name in sorted("/".join(path) for path in unused):
    problems.append(f"The annotation for params/{name} matches no weight.{suggest(name, names)}")
  if problems:
    raise UsageError("\n".join(problems))
  return pins
