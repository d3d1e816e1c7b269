"""The specs that a user has given: in `annotations`, in Flax's metadata, or by placing arrays on the mesh."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from flax.core import meta
from jax.sharding import NamedSharding, PartitionSpec

from MaxText.auto_shard.calls import Call, is_array, plain_path
from MaxText.auto_shard.trace.graph import Pins, pins_of
from MaxText.auto_shard.trace.state import Path
from MaxText.system.errors import UsageError
from MaxText.system.phrases import suggest


def spec_problems(spec: Any, shape: Sequence[int], sizes: Mapping[str, int]) -> Iterator[str]:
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


def as_spec(annotation: Any) -> Any:
  if isinstance(annotation, NamedSharding):
    return annotation.spec
  return PartitionSpec() if annotation is None else annotation


def _from_tree(annotations: Any, params: Any, sizes: Mapping[str, int]) -> list[Pins | None]:
  """Each weight's pins, or None for a weight that the annotations leave out."""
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
      pins.append(None if prefix is None else (None,) * len(shape))
      continue

    spec = as_spec(given[prefix])
    name = "/".join(("params", *path))
    found = [f"The annotation {spec!r} for {name}: {problem}" for problem in spec_problems(spec, shape, sizes)]
    problems += found
    pins.append(None if found else pins_of(spec, len(shape)))

  names = ["/".join(path) for path, _ in weights]
  for name in sorted("/".join(path) for path in unused):
    problems.append(f"The annotation for params/{name} matches no weight.{suggest(name, names)}")
  if problems:
    raise UsageError("\n".join(problems))
  return pins


def is_box(node: Any) -> bool:
  return isinstance(node, nnx.Variable | meta.Partitioned)


def _in_metadata(box: Any) -> PartitionSpec | None:
  """A logical name that no rule translates leaves its dimension open."""
  if isinstance(box, nnx.Variable):
    return nnx.spmd.get_var_pspec(box) if box.get_metadata().get("out_sharding") else None
  if not isinstance(box, meta.Partitioned):
    return None
  if not hasattr(box, "rules"):
    return box.get_partition_spec()

  from flax import linen

  rules = box.rules or linen.get_logical_axis_rules()
  ruled = {None, *(name for name, _ in rules)}
  entries = zip(box.names, linen.logical_to_mesh_axes(box.names, rules) or ())
  return PartitionSpec(*(entry if name in ruled else PartitionSpec.UNCONSTRAINED for name, entry in entries))


def _from_metadata(call: Call, sizes: Mapping[str, int], is_strict: bool) -> dict[int, Pins]:
  found = {}
  for index, box in enumerate(call.boxes(is_box)):
    spec = _in_metadata(box)
    shape = np.shape(call.leaves[index])
    # A factored moment, as Adafactor's, inherits the metadata of a weight that has another shape.
    if spec is None or len(spec) > len(shape) or math.prod(shape) == 1:
      continue
    problem = next(spec_problems(spec, shape, sizes), None)
    message = f"The metadata {spec!r} of {'/'.join(call.path(index))}: {problem}"
    if problem is None:
      found[index] = pins_of(spec, len(shape))
    elif is_strict:
      raise UsageError(message)
    else:
      warnings.warn(f"{message} It is planned as if it had none.", stacklevel=2)
  return found


def _placed_specs(call: Call, sizes: Mapping[str, int]) -> dict[int, Pins]:
  """Of the arrays that lie on a mesh of these sizes."""
  found = {}
  for index, leaf in enumerate(call.leaves):
    sharding = None if isinstance(leaf, jax.core.Tracer) else getattr(leaf, "sharding", None)
    if isinstance(sharding, NamedSharding) and dict(sharding.mesh.shape) == sizes and leaf.shape:
      found[index] = pins_of(sharding.spec, len(leaf.shape))
  return found


def _from_placement(call: Call, sizes: Mapping[str, int], with_metadata: Mapping[int, Pins]) -> dict[int, Pins]:
  """Under `jax.set_mesh` every new array is replicated on the mesh. That is no choice of the user's.

  So being replicated counts only in an argument of which something else is split, or is not on the mesh.
  """
  placed = _placed_specs(call, sizes)
  deliberate = set()
  for index, leaf in enumerate(call.leaves):
    is_split = index in placed and any(placed[index])
    if index not in with_metadata and is_array(leaf) and leaf.shape and (is_split or index not in placed):
      deliberate.add(call.keys[index][0])
  return {index: pins for index, pins in placed.items() if call.keys[index][0] in deliberate}


def find_pins(
  call: Call, annotations: Any, sizes: Mapping[str, int], is_strict: bool, keeps_places: bool
) -> dict[int, Pins]:
  """By leaf. `annotations` come first, then metadata. Unless `is_strict`, metadata that cannot hold only warns."""
  in_metadata = _from_metadata(call, sizes, is_strict)
  params = call.tree[0][0] if call.tree[0] else ()
  annotated = {index: pins for index, pins in enumerate(_from_tree(annotations, params, sizes)) if pins is not None}
  placed = _from_placement(call, sizes, in_metadata) if keeps_places else {}
  found = placed | in_metadata | annotated
  return {index: pins for index, pins in found.items() if any(pin is not None for pin in pins)}
