"""`auto_shard.jit`: a function that plans itself on its first call, and then runs as it was planned."""

import functools
import inspect
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from MaxText.auto_shard.api import Names, as_names, current_mesh, make_request
from MaxText.auto_shard.calls import Call, Static, abstract, is_array, leaves_named, parameters_of
from MaxText.auto_shard.cautions import unsplit_batch
from MaxText.auto_shard.explanation import Explanation, explanation_of
from MaxText.auto_shard.machine import AxisNames
from MaxText.auto_shard.planned import Planned, plan_call
from MaxText.checks.private import is_eager
from MaxText.system.errors import UsageError


def _settings() -> Hashable:
  """Those of JAX's that change what a trace computes."""
  config: Any = jax.config
  return config.jax_default_matmul_precision, config.jax_enable_x64, config.jax_threefry_partitionable


class _Program:
  """One plan, and the calls that it serves."""

  def __init__(self, planned: Planned) -> None:
    self.planned = planned
    self.mesh = planned.request.mesh if isinstance(planned.request.mesh, Mesh) else planned.mesh_to_compile_for()
    self.jitted = planned.jitted(self.mesh)
    self.shardings = planned.shardings(planned.function.program.arguments, self.mesh)
    self._dynamic = planned.traced.dynamic

    function = planned.function
    renewed = {successor.argument for successor in function.successors.values()}
    frozen = set(function.weights) - renewed
    self._is_frozen = [tensor in frozen for tensor in function.program.arguments]
    for position in planned.donated:
      self._is_frozen[position] = False
    self._copies: dict[int, tuple[weakref.ref[Any], jax.Array]] = {}  # of frozen weights, by position

  @functools.cached_property
  def explanation(self) -> Explanation:
    return explanation_of(self.planned)

  def _placed(self, position: int, leaf: Any) -> Any:
    """A frozen weight is passed again and again from where it was made, so its placed copy is kept while it lives."""
    sharding = self.shardings[position]
    if isinstance(leaf, jax.core.Tracer) or (isinstance(leaf, jax.Array) and leaf.sharding == sharding):
      return leaf
    if not (self._is_frozen[position] and isinstance(leaf, jax.Array) and is_eager()):
      return jax.device_put(leaf, sharding)

    copies = self._copies
    if position not in copies or copies[position][0]() is not leaf:
      copies[position] = (weakref.ref(leaf, lambda _: copies.pop(position, None)), jax.device_put(leaf, sharding))
    return copies[position][1]

  def __call__(self, call: Call) -> Any:
    traced = self.planned.traced
    arrays = [self._placed(position, call.leaves[index]) for position, index in enumerate(self._dynamic)]
    outputs = self.jitted(*arrays)

    count = len(traced.result_paths)
    if call.objects and (traced.changed or is_eager()):  # they keep the placed arrays too, so that nothing moves again
      leaves = list(call.leaves)
      for index, array in [*zip(self._dynamic, arrays), *zip(traced.changed, outputs[count:])]:
        leaves[index] = array
      nnx.update(call.objects, call.form.states(leaves))
    return traced.result_of(outputs[:count], call.objects)


class ShardedStep:
  """What `auto_shard.jit` returns."""

  def __init__(
    self,
    fn: Callable[..., Any],
    mesh: Mesh | AbstractMesh | None,
    options: Mapping[str, Any],
    static: Sequence[int | str],
    donated: Sequence[int | str],
    batches: Names | None,
  ) -> None:
    functools.update_wrapper(self, fn, updated=())
    self._mesh = mesh
    self._make_request = functools.partial(make_request, fn, mesh, **options)
    if mesh is not None:
      self._make_request()  # so that a bad option is refused where it is written
    self._signature = inspect.signature(fn)
    self._parameters = parameters_of(fn)
    self._static = self._arguments(static, "static")
    self._donated = self._arguments(donated, "donate")
    self._batches = batches
    self._programs: dict[Hashable, list[_Program]] = {}  # by the arguments' form and the surroundings
    self._last: _Program | None = None

  def _arguments(self, names: Sequence[int | str], word: str) -> set[int | str]:
    """Each by its position and by its name, since it may be given either way."""
    kinds = {parameter.kind for parameter in self._signature.parameters.values()}
    found: set[int | str] = set()
    for name in names:
      if isinstance(name, str):
        is_known = name in self._signature.parameters or inspect.Parameter.VAR_KEYWORD in kinds
        found |= {name, *(position for position, each in enumerate(self._parameters) if each == name)}
      else:
        is_variadic = inspect.Parameter.VAR_POSITIONAL in kinds
        is_known = name >= 0 if is_variadic else -len(self._parameters) <= name < len(self._parameters)
        position = name + len(self._parameters) if name < 0 else name
        found |= {position, *self._parameters[position : position + 1]}
      if not is_known:
        option = f"{word}_argnames" if isinstance(name, str) else f"{word}_argnums"
        raise UsageError(f"{option} has {name!r}, but the function takes {self._signature}. Mend it.")
    return found

  def _call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    bound = self._signature.bind(*args, **kwargs)
    args = [Static(value) if position in self._static else value for position, value in enumerate(bound.args)]
    kwargs = {name: Static(value) if name in self._static else value for name, value in bound.kwargs.items()}
    return Call(args, kwargs, in_place=True)

  def _program(self, call: Call) -> _Program:
    programs = self._programs.setdefault((call.form, self._mesh or current_mesh(), _settings()), [])
    program = next((program for program in programs if program.planned.traced.holds_for(call)), None)
    if program is None:
      program = _Program(self._plan(call))
      programs.append(program)
    self._last = program
    return program

  def _plan(self, call: Call) -> Planned:
    for index, leaf in enumerate(call.leaves):
      _refuse_unusable(leaf, call.name(index, self._parameters))
    donated = {index for index, (argument, _) in enumerate(call.keys) if argument in self._donated}
    request = replace(self._make_request(), is_jitted=True, donated=donated, make_call=self._call)
    if self._batches is not None:
      request = replace(request, batches=leaves_named(call, as_names(self._batches), self._parameters, "batches"))
    planned = plan_call(request, call)
    if caution := unsplit_batch(planned):
      warnings.warn(caution, stacklevel=4)
    return planned

  def __call__(self, *args: Any, **kwargs: Any) -> Any:
    call = self._call(args, kwargs)
    program = self._program(call)
    _refuse_abstract(program.planned.request.mesh)
    for index, leaf in enumerate(call.leaves):
      if isinstance(leaf, jax.ShapeDtypeStruct):
        raise UsageError(f"The argument {call.name(index, self._parameters)} has no values. Use the step's `lower`.")
    return program(call)

  def __get__(self, instance: Any, owner: type | None = None) -> Any:
    """As a method, it binds like a function."""
    return self if instance is None else types.MethodType(self, instance)

  @property
  def plan(self) -> Explanation:
    """That of the last call."""
    if self._last is None:
      raise UsageError("There is no plan yet. Call the step, or its `lower` or `init`, first.")
    return self._last.explanation

  def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
    """Plans and lowers for arguments that may be abstract. The program takes and gives flat arrays."""
    program = self._program(self._call(args, kwargs))
    return program.jitted.lower(*program.planned.abstract_arguments)

  def init(self, make: Callable[[], Any], /, *args: Any, **kwargs: Any) -> Any:
    """Returns `make()`, with each array made where the plan has it, so that no device ever holds the whole.

    `make` gives the step's first argument, or a tuple of its first few. `args` and `kwargs` are the rest, and may be
    abstract.
    """
    mesh = self._make_request().mesh
    _refuse_abstract(mesh)
    if not callable(make):
      raise UsageError(f"init takes a function that makes the arguments, not a {type(make).__name__}. Use a lambda.")
    made: list[Call] = []

    def leading_arrays() -> list[Any]:
      value = make()
      made[:] = [Call([value], {}, in_place=True)]
      return list(filter(is_array, made[0].leaves))

    def with_arrays(arrays: Sequence[Any]) -> Any:
      remaining = iter(arrays)
      ((value,), _), _ = made[0].form.rebuild([next(remaining) if is_array(leaf) else leaf for leaf in made[0].leaves])
      return value

    assert isinstance(mesh, Mesh)
    auto = Mesh(mesh.devices, mesh.axis_names)
    with jax.set_mesh(auto):
      shapes = list(map(abstract, jax.eval_shape(leading_arrays)))
    value = with_arrays(shapes)
    call = self._call([*(value if type(value) is tuple else [value]), *args], kwargs)
    program = self._program(call)

    planned = {id(call.leaves[index]): each for index, each in zip(program.planned.traced.dynamic, program.shardings)}
    shardings = [planned[id(shape)] for shape in shapes]
    with jax.set_mesh(auto):
      arrays = jax.jit(leading_arrays, out_shardings=[NamedSharding(auto, each.spec) for each in shardings])()
    return with_arrays(jax.device_put(arrays, shardings))


def _refuse_abstract(mesh: Mesh | AbstractMesh) -> None:
  if not isinstance(mesh, Mesh):
    raise UsageError("An AbstractMesh has no devices to run on. Pass a Mesh, or use the step's `lower` and `plan`.")


def _refuse_unusable(leaf: Any, name: str) -> None:
  if isinstance(leaf, jax.Ref):
    raise UsageError(f"The argument {name} is a Ref, which cannot be placed. Pass and return an array.")
  try:  # a value that can change in place would keep the program that was compiled for its old contents
    hash(None if is_array(leaf) else leaf)
  except TypeError:
    kind = type(leaf.value if isinstance(leaf, Static) else leaf).__name__
    raise UsageError(
      f"The argument {name} is a {kind}, which is neither an array nor hashable. "
      "Make it immutable, register it as a pytree, or bind it with functools.partial."
    ) from None


def jit(
  fn: Callable[..., Any] | None = None,
  /,
  *,
  mesh: Mesh | AbstractMesh | None = None,
  static_argnums: Names | None = None,
  static_argnames: Names | None = None,
  donate_argnums: Names | None = None,
  donate_argnames: Names | None = None,
  batches: Names | None = None,
  min_shard_size: int = 0,
  data_axis_name: AxisNames = "data",
  model_axis_name: AxisNames = "model",
  sequence_axis_name: AxisNames = "sequence",
  annotations: Any = None,
  memory_budget: float | None = None,
  peak_memory_budget: float | None = None,
  topology: str | None = None,
) -> Any:
  """Like `jax.jit`, but it plans on the first call, places the arguments, and constrains every value within.

  NNX objects among the arguments are updated in place. The static and donated arguments are named as for `jax.jit`,
  and the other options are those of `get_shardings`. Without `fn` it returns a decorator.
  """
  options: dict[str, Any] = {
    "min_shard_size": min_shard_size,
    "data_axis_name": data_axis_name,
    "model_axis_name": model_axis_name,
    "sequence_axis_name": sequence_axis_name,
    "annotations": annotations,
    "memory_budget": memory_budget,
    "peak_memory_budget": peak_memory_budget,
    "topology": topology,
  }

  def decorate(fn: Callable[..., Any]) -> ShardedStep:
    static = as_names(static_argnums) + as_names(static_argnames)
    return ShardedStep(fn, mesh, options, static, as_names(donate_argnums) + as_names(donate_argnames), batches)

  return decorate if fn is None else decorate(fn)
