"""Matches a prefix tree of partial specs to the weights, and refuses those that cannot hold."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.auto_shard.graph import Pins, pins_of
from MaxText.system.errors import UsageError
from MaxText.system.phrases import suggest

Path = tuple[str, ...]


def plain_path(keys: Any) -> Path:
  """A key path as strings, the same for a dict's key and an attribute, so that a dict can annotate any container."""
  return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _problems(spec: Any, shape: Sequence[int], sizes: Mapping[str, int]) -> Iterator[str]:
  """Why a weight of this shape cannot have the spec, on a mesh of these sizes."""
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
    ways = math.prod(sizes.get(axis, 1) for axis in axes)
    if size % ways:
      yield f"{' x '.join(axes)} = {ways} does not divide dimension {dim}, of size {size}. Leave it open."


def _by_path(tree: Any) -> dict[Path, Any]:
  """The leaves, among which None counts as one."""
  leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: node is None)
  return {plain_path(keys): leaf for keys, leaf in leaves}


def _annotated_prefix(path: Path, given: Mapping[Path, Any]) -> Path | None:
  for length in range(len(path) + 1):
    if path[:length] in given:
      return path[:length]
  return None


def _as_spec(annotation: Any) -> Any:
  if isinstance(annotation, NamedSharding):
    return annotation.spec
  return PartitionSpec() if annotation is None else annotation


def resolve(annotations: Any, params: Any, sizes: Mapping[str, int]) -> list[Pins | None]:
  """Each weight's pins, or None for a weight that the annotations leave open."""
  weights = [(plain_path(keys), np.shape(leaf)) for keys, leaf in jax.tree.leaves_with_path(params)]
  if annotations is None:
    return [None] * len(weights)

  given = _by_path(annotations)
  unused = given.keys() - _by_path(params).keys()  # params may hold a None of their own
  pins: list[Pins | None] = []
  problems = []
  for path, shape in weights:
    prefix = _annotated_prefix(path, given)
    unused -= {prefix}
    if prefix is None or given[prefix] is PartitionSpec.UNCONSTRAINED:
      pins.append(None)
      continue

    spec = _as_spec(given[prefix])
    name = "/".join(("params", *path))
    found = [f"The annotation {spec!r} for {name}: {problem}" for problem in _problems(spec, shape, sizes)]
    problems += found
    pins.append(None if found else pins_of(spec, len(shape)))

  names = ["/".join(path) for path, _ in weights]
  for name in sorted("/".join(path) for path in unused):
    problems.append(f"The annotation for params/{name} matches no weight.{suggest(name, names)}")
  if problems:
    raise UsageError("\n".join(problems))
  return pins
