"""Takes a call's arguments apart into arrays and the rest, and traces the function on the arrays."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, AxisType

from MaxText.auto_shard.trace.function import PARAMS
from MaxText.auto_shard.trace.state import Path
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate, suggest

_NUMBERS = (bool, int, float, complex)
_NEEDS_A_VALUE = (TypeError, IndexError)  # what JAX raises for a tracer in a shape, a slice or an `if`


@dataclass(frozen=True)
class Static:
  """An argument that is passed as it is, whatever it holds."""

  value: Any


@dataclass(frozen=True)
class _SameObject:
  """In a result: an NNX object among the arguments, or a part of one."""

  path: tuple[Any, ...]  # from the list of those

  def within(self, objects: Sequence[Any]) -> Any:
    return dict(nnx.iter_graph(objects))[self.path] if len(self.path) > 1 else objects[self.path[0]]


class _Constant:
  """A leaf that is no array, as it was when the function was traced. Its type and its attributes count too."""

  def __init__(self, leaf: Any) -> None:
    self._value = leaf.value if isinstance(leaf, Static) else leaf
    self._attributes = dict(getattr(self._value, "__dict__", {})) if type(self._value).__eq__ is object.__eq__ else {}

  def matches(self, leaf: Any) -> bool:
    other = _Constant(leaf)
    if type(other._value) is not type(self._value) or other._attributes.keys() != self._attributes.keys():
      return False
    is_equal = other._value is self._value or other._value == self._value
    return is_equal and all(value is other._attributes[name] for name, value in self._attributes.items())


def plain_path(keys: Any) -> Path:
  """A key path as strings, the same for a dict's key and an attribute, so that a dict can annotate any container."""
  return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def is_array(leaf: Any) -> bool:
  return hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)


def _is_object(node: Any) -> bool:
  """Whether a function may change it in place."""
  return isinstance(node, nnx.Pytree | nnx.Variable)


def _ends_search(node: Any) -> bool:
  return _is_object(node) or isinstance(node, nnx.State)


class Form(NamedTuple):
  """How leaves become arguments again."""

  tree: Any  # of (args, kwargs), with a State for each NNX object
  outer: Any = None  # the same, down to those objects
  slots: tuple[int, ...] = ()  # their places among its leaves
  graph: Any = None

  def states(self, leaves: Sequence[Any]) -> nnx.State:
    parts = self.outer.flatten_up_to(self.tree.unflatten(leaves))
    return nnx.State({index: parts[slot] for index, slot in enumerate(self.slots)})

  def rebuild(self, leaves: Sequence[Any]) -> tuple[Any, list[Any]]:
    """(args, kwargs), and the new NNX objects among them."""
    tree = self.tree.unflatten(leaves)
    if not self.slots:
      return tree, []
    parts = self.outer.flatten_up_to(tree)
    objects = nnx.merge(self.graph, self.states(leaves))
    for slot, made in zip(self.slots, objects):
      parts[slot] = made
    return self.outer.unflatten(parts), objects


class Call:
  """With `in_place`, NNX objects keep their identity and their sharing, and the function may change them."""

  def __init__(self, args: Sequence[Any], kwargs: Mapping[str, Any], in_place: bool = False) -> None:
    self.tree: Any = (tuple(args), dict(kwargs))
    parts, outer = jax.tree.flatten(self.tree, _ends_search)
    slots = tuple(slot for slot, part in enumerate(parts) if in_place and _is_object(part))
    self.objects = [parts[slot] for slot in slots]

    graph = None
    if slots:
      graph, states = nnx.split(self.objects)
      for index, slot in enumerate(slots):
        parts[slot] = states.get(index, nnx.State({}))
      self.tree = jax.tree.unflatten(outer, parts)
    self.leaves, tree = jax.tree.flatten(self.tree)
    self.form = Form(tree, outer, slots, graph)

  @functools.cached_property
  def keys(self) -> list[tuple[int | str, Path]]:
    """For each leaf: its argument's position or keyword, and its path within that."""
    found = []
    for (_, argument, *rest), _ in jax.tree.leaves_with_path(self.tree):
      is_positional = isinstance(argument, jax.tree_util.SequenceKey)
      found.append((argument.idx if is_positional else argument.key, plain_path(rest)))
    return found

  def path(self, index: int) -> Path:
    argument, rest = self.keys[index]
    if argument == 0:
      return PARAMS, *rest
    return "inputs", str(argument - 1 if isinstance(argument, int) else argument), *rest

  def name(self, index: int, parameters: Sequence[str]) -> str:
    """The leaf as the function's author knows it."""
    argument, rest = self.keys[index]
    is_named = isinstance(argument, int) and argument < len(parameters)
    return "/".join([parameters[int(argument)] if is_named else str(argument), *rest])

  def boxes(self, is_box: Callable[[Any], bool]) -> list[Any]:
    """For each leaf, the outermost such node that holds it, or else the leaf."""
    return [box for box in jax.tree.leaves(self.tree, is_box) for _ in jax.tree.leaves(box)]

  def object_leaves(self) -> list[int]:
    """The indices of the leaves that lie in NNX objects."""
    return jax.tree.leaves(self.form.states(range(len(self.leaves)))) if self.objects else []


class Traced(NamedTuple):
  jaxpr: Any  # takes the `dynamic` leaves; gives the result's arrays, and then the `changed` leaves
  form: Form
  dynamic: list[int]
  changed: list[int]
  result: Any  # the result's structure
  constants: list[Any]  # its leaves that are no arrays, with None for those that are
  result_paths: list[Path]
  baked_in: dict[int, _Constant]  # the other leaves
  is_explicit: bool = False  # whether the function could be traced only over Explicit axes

  def holds_for(self, call: Call) -> bool:
    """Whether tracing this call, which has the same form, would give the same jaxpr."""
    leaves = [call.leaves[index] for index in self.dynamic]
    if not all(is_array(leaf) or isinstance(leaf, _NUMBERS) for leaf in leaves):
      return False
    has_same_types = list(map(_type_of, leaves)) == list(map(_type_of, self.jaxpr.in_avals))
    return has_same_types and all(constant.matches(call.leaves[index]) for index, constant in self.baked_in.items())

  def result_of(self, arrays: Sequence[Any], objects: Sequence[Any]) -> Any:
    remaining = iter(arrays)
    leaves = [next(remaining) if leaf is None else leaf for leaf in self.constants]
    return self.result.unflatten([leaf.within(objects) if isinstance(leaf, _SameObject) else leaf for leaf in leaves])


def _type_of(leaf: Any) -> tuple[tuple[int, ...], Any, bool]:
  """The shape, the dtype and whether that is weak, of a number or of anything like an array."""
  like = leaf if is_array(leaf) else jax.typeof(leaf)
  return tuple(like.shape), jax.dtypes.canonicalize_dtype(like.dtype, True), getattr(like, "weak_type", False)


def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
  """Without its sharding."""
  shape, dtype, is_weak = _type_of(leaf)
  return jax.ShapeDtypeStruct(shape, dtype, weak_type=is_weak)


def _changes(call: Call, objects: list[Any], before: Sequence[Any]) -> dict[int, Any]:
  """The new value of each leaf that the function set in an NNX object."""
  if not objects:
    return {}
  indices = call.object_leaves()
  graph, states = nnx.split(objects)
  after = jax.tree.leaves(states)
  if graph != call.form.graph or len(after) != len(indices):
    old = nnx.merge(call.form.graph, call.form.states(before))
    index = next((index for index, pair in enumerate(zip(old, objects)) if len(set(map(nnx.graphdef, pair))) > 1), 0)
    raise UsageError(
      f"The function adds, removes or sets an attribute of its {type(objects[index]).__name__} argument, so the next "
      "call would need another program. Change only the values of its Variables, and `nnx.pop` what it sows."
    )
  return {index: value for index, value in zip(indices, after) if value is not before[index]}


def _trace(fn: Callable[..., Any], call: Call, dynamic: list[int], mesh: AbstractMesh) -> Traced:
  found: dict[str, Any] = {}
  static = sorted(set(range(len(call.leaves))) - set(dynamic))
  # A number that comes as a constant leaves as one.
  constants = {id(call.leaves[index]) for index in static}

  def is_output(value: Any) -> bool:
    is_traced = is_array(value) or isinstance(value, jax.core.Tracer)
    return is_traced or (isinstance(value, _NUMBERS) and id(value) not in constants)

  def flat(*arrays: Any) -> list[Any]:
    leaves = list(call.leaves)
    for index, array in zip(dynamic, arrays):
      leaves[index] = array
    (args, kwargs), objects = call.form.rebuild([leaf.value if isinstance(leaf, Static) else leaf for leaf in leaves])
    result = fn(*args, **kwargs)

    same = {id(node): _SameObject(path) for path, node in nnx.iter_graph(objects) if _is_object(node)}
    with_paths, structure = jax.tree.flatten_with_path(result, lambda node: id(node) in same)
    values = [same.get(id(leaf), leaf) for _, leaf in with_paths]
    changes = _changes(call, objects, leaves)

    paths = [("output", *plain_path(keys)) for (keys, _), value in zip(with_paths, values) if is_output(value)]
    others = [None if is_output(value) else value for value in values]
    found.update(changed=list(changes), result=structure, constants=others, result_paths=paths)
    return [*filter(is_output, values), *changes.values()]

  flat.__name__ = getattr(fn, "__name__", "step")
  # The empty mesh first, or JAX refuses one of another size than the current.
  with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.sharding.use_abstract_mesh(mesh):
    jaxpr = jax.make_jaxpr(flat)(*(abstract(call.leaves[index]) for index in dynamic))
  baked_in = {index: _Constant(call.leaves[index]) for index in static}
  return Traced(jaxpr, call.form, dynamic, baked_in=baked_in, **found)


def _trace_numbers(fn: Callable[..., Any], call: Call, mesh: AbstractMesh) -> Traced:
  """A Python number is traced, as by `jax.jit`, unless the function needs its value: for a shape, say, or an `if`."""
  arrays = [index for index, leaf in enumerate(call.leaves) if is_array(leaf)]
  numbers: dict[Hashable, list[int]] = {}  # those under one name, as in each layer, are taken together
  for index, leaf in enumerate(call.leaves):
    if isinstance(leaf, _NUMBERS) and not is_array(leaf):
      argument, path = call.keys[index]
      names = [key for key in path if not key.isdigit()]
      numbers.setdefault((argument, *names[-1:]), []).append(index)

  try:
    return _trace(fn, call, sorted([*arrays, *(index for group in numbers.values() for index in group)]), mesh)
  except _NEEDS_A_VALUE:
    if not numbers:
      raise

  traced = _trace(fn, call, arrays, mesh)
  for group in numbers.values():
    try:
      traced = _trace(fn, call, sorted(traced.dynamic + group), mesh)
    except _NEEDS_A_VALUE:
      continue
  return traced


def automatic(mesh: AbstractMesh) -> AbstractMesh:
  return mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def trace(fn: Callable[..., Any], call: Call, mesh: AbstractMesh) -> Traced:
  """Some primitives cannot be traced over Explicit axes, and `reshard` cannot be traced over Auto ones."""
  for index, leaf in enumerate(call.leaves):
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OUSM":
      raise UsageError(
        f"{'/'.join(call.path(index))} is an array of {leaf.dtype}, which JAX cannot hold. Leave it out."
      )
  try:
    return _trace_numbers(fn, call, automatic(mesh))
  except ValueError as error:
    if not mesh.explicit_axes or isinstance(error, UsageError):
      raise
    return _trace_numbers(fn, call, mesh)._replace(is_explicit=True)


def parameters_of(fn: Callable[..., Any]) -> list[str]:
  """The names of those that can be given by position."""
  parameters = inspect.signature(fn).parameters.values()
  return [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]


def leaves_named(call: Call, names: Collection[int | str], parameters: Sequence[str], option: str) -> set[int]:
  """The leaves of the arguments with these positions or names. A name may go on into an argument: `batch/image`."""
  found: set[int] = set()
  for name in names:
    first, *rest = str(name).split("/")
    argument: int | str = int(first) if first.isdigit() else parameters.index(first) if first in parameters else first
    named = {
      index for index, (key, path) in enumerate(call.keys) if key == argument and list(path[: len(rest)]) == rest
    }
    if not named:
      known = [call.name(index, parameters) for index in range(len(call.leaves))]
      remedy = suggest(str(name), known) or f" There are {abbreviate(known)}."
      raise UsageError(f"{option} names {name!r}, which is no array among the arguments.{remedy}")
    found |= named
  return found
