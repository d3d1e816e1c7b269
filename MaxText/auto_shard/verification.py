"""Holds a plan to the compiler's figures, and to the values of the unsharded function."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from MaxText.auto_shard.calls import Call, abstract, is_array
from MaxText.auto_shard.comparison import Difference, compare, random_arguments
from MaxText.auto_shard.planned import Planned, plan_call, platform_of
from MaxText.auto_shard.search.solution import by_axis, traffic_of
from MaxText.sharding.hlo.collectives import Collective, find_collectives
from MaxText.sharding.hlo.peak import peak_bytes
from MaxText.sharding.links import REDUCE_SCATTER
from MaxText.sharding.rules import dividing_axes
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate, human_bytes

# Up to these, the function is run on random arguments if none are given.
_MOST_BYTES = 2**31
_MOST_FLOPS = 3e11


@dataclass(frozen=True)
class Verification:
  """Figures are for one device and one call. Print it."""

  compiled_for: str
  traffic: dict[str, float]  # by axis
  estimated_traffic: dict[str, float]
  peak_bytes: int
  estimated_peak_bytes: int
  values_agree: bool | None  # None if they could not be compared
  max_error: float | None  # relative
  differing: list[str]  # the paths of outputs
  note: str  # on what the values were compared, or why not

  def __str__(self) -> str:
    rows = [(f"traffic over {axis}", real, self.estimated_traffic.get(axis, 0)) for axis, real in self.traffic.items()]
    rows.append(("peak memory", self.peak_bytes, self.estimated_peak_bytes))
    lines = [f"{'For ' + self.compiled_for:<32}{'compiled':>12}{'estimated':>12}"]
    lines += [f"  {name:<30}{human_bytes(real):>12}{human_bytes(estimate):>12}" for name, real, estimate in rows]

    if self.values_agree is None:
      verdict = "The values could not be compared"
    elif self.values_agree:
      verdict = f"The values agree with the unsharded function's, to {self.max_error:.1e}"
    else:
      outputs = abbreviate(self.differing)
      verdict = f"The values DIFFER from the unsharded function's, by {self.max_error:.1e}, in {outputs}"
    return "\n".join([*lines, f"{verdict} ({self.note})."])


def _traffic(collective: Collective) -> float:
  whole = collective.bytes * (collective.group_size if collective.kind == REDUCE_SCATTER else 1)
  return traffic_of(collective.kind, whole) * collective.count


def _arrays_of(planned: Planned, call: Call) -> list[Any]:
  is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in call.leaves)
  if is_abstract or len(call.leaves) != planned.traced.form.tree.num_leaves:
    raise UsageError("verify takes real arguments of the structure that was planned; their sizes may be smaller.")
  leaves = [call.leaves[index] for index in planned.traced.dynamic]
  return [leaf if is_array(leaf) else np.asarray(leaf, abstract(leaf).dtype) for leaf in leaves]


def _at_other_sizes(planned: Planned, call: Call, arrays: Sequence[Any]) -> tuple[Planned, str]:
  """The plan for smaller arguments, and a note. They get the same specs and layouts, where those divide."""
  request = planned.request
  pins = {}
  for index, array, tensor in zip(planned.traced.dynamic, arrays, planned.function.program.arguments):
    if array.ndim != len(tensor.shape):
      name = planned.function.name(tensor)
      raise UsageError(f"{name} was planned as {list(tensor.shape)}, but is {list(array.shape)}. Keep its dimensions.")
    spec = planned.outcome.draft.spec(tensor)
    pins[index] = tuple(dividing_axes(axes, size, request.machine.sizes) for axes, size in zip(spec, array.shape))

  unlimited = replace(request.options, memory_budget=None, peak_memory_budget=None)
  smaller = plan_call(replace(request, options=unlimited, machine=planned.outcome.solution.machine), call, pins)
  solution = smaller.outcome.solution.with_splits_of(planned.outcome.solution)
  if solution is None:
    return smaller, "on the given arguments, with the same specs but layouts of their own within"
  outcome = replace(smaller.outcome, solution=solution)
  return replace(smaller, outcome=outcome), "on the given arguments, laid out alike"


def _compared(planned: Planned, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Difference] | None, str]:
  """The differences if the values can be compared, and a note."""
  if not (args or kwargs):
    obstacle = _obstacle(planned)
    return (None, obstacle) if obstacle else (compare(planned, list(random_arguments(planned))), "on random arguments")

  call = planned.request.make_call(args, kwargs)
  arrays = _arrays_of(planned, call)
  if call.form == planned.traced.form and planned.traced.holds_for(call):
    return compare(planned, arrays), "on the given arguments"
  smaller, note = _at_other_sizes(planned, call, arrays)
  return compare(smaller, _arrays_of(smaller, call)), note


def _obstacle(planned: Planned) -> str | None:
  """Why the function is not run on random arguments."""
  program = planned.function.program
  flops = sum(matmul.times * matmul.flops for matmul in program.matmuls)
  if planned.peak_bytes * planned.request.mesh.size > _MOST_BYTES or flops > _MOST_FLOPS:
    return "it is too large to run here: pass verify a smaller model and batch"
  if any(operation.primitive == "while" for operation in program.operations):
    return "a while loop might not end on random arguments: pass verify some"
  return None


def verify(planned: Planned, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Verification:
  if jax.process_count() > 1:
    raise UsageError("verify runs in one process. Plan for mesh.abstract_mesh on one host, and verify there.")
  mesh = planned.mesh_to_compile_for()
  compiled = planned.compile(mesh)
  collectives = find_collectives(compiled.as_text() or "", mesh)
  traffic = ((collective.axes or ("unattributed",), _traffic(collective)) for collective in collectives)

  differences, note = _compared(planned, args, kwargs)
  paths: dict[str, list[str]] = defaultdict(list)  # by verdict
  for difference in differences or ():
    paths[difference.verdict].append(difference.path)
  errors = [difference.error for difference in differences or () if difference.verdict in ("agrees", "differs")]

  # A few outputs may be all rounding, as the gradient of attention's key bias is. More than that proves nothing.
  can_tell = len(errors) > len(paths["sensitive"]) and not paths["not finite"]
  if paths["not finite"]:
    note += f"; the unsharded {abbreviate(paths['not finite'])} is mostly not finite: pass verify other arguments"
  if paths["sensitive"]:
    note += f"; rounding alone changes {abbreviate(paths['sensitive'])} too much to tell"
  return Verification(
    compiled_for=f"{mesh.size} x {mesh.devices.flat[0].device_kind}",
    traffic=by_axis(traffic, planned.request.machine.axes),
    estimated_traffic=planned.outcome.solution.traffic(with_assumed=False),
    peak_bytes=peak_bytes(compiled, platform_of(mesh)),
    estimated_peak_bytes=planned.peak_bytes,
    values_agree=False if paths["differs"] else can_tell or None,
    max_error=max(errors, default=None),
    differing=paths["differs"],
    note=note,
  )
