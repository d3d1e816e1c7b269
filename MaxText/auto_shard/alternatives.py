"""Answers "why not this spec?" by planning again with it."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from jax.sharding import PartitionSpec

from MaxText.auto_shard.annotations import as_spec, spec_problems
from MaxText.auto_shard.planned import Planned
from MaxText.auto_shard.reasons import describe
from MaxText.auto_shard.search.solution import Flow
from MaxText.auto_shard.trace.function import PARAMS
from MaxText.auto_shard.trace.graph import Tensor, pins_of
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate, human_bytes, suggest

_COLLECTIVES_SHOWN = 3


@dataclass(frozen=True)
class Alternative:
  """The best plan in which one argument has another spec. Each pair is the present plan's figure, and then its own."""

  path: str
  spec: PartitionSpec
  conflicts: list[str]  # what stands in the way
  traffic: tuple[float, float] | None = None  # none of these if it cannot hold at all
  peak_bytes: tuple[int, int] | None = None
  flops: tuple[float, float] | None = None  # on each device
  collectives: tuple[str, ...] = ()  # the largest that it adds
  changed: tuple[str, ...] = ()  # the paths of other arguments that would change with it

  def __str__(self) -> str:
    subject = f"{self.path} as PartitionSpec{tuple(self.spec)!r}"
    if not (self.traffic and self.peak_bytes and self.flops):
      return "\n".join([f"{subject} cannot hold:", *(f"  {conflict}" for conflict in self.conflicts)])

    lines = [f"With {subject}, on each device and by estimate:"]
    for name, (before, after) in (("traffic", self.traffic), ("peak memory", self.peak_bytes)):
      lines.append(f"  {name} goes from {human_bytes(before)} to {human_bytes(after)}")
    lines.append(f"  work goes from {self.flops[0]:.3g} to {self.flops[1]:.3g} FLOPs")
    lines += [f"  {conflict}" for conflict in self.conflicts]
    lines += [f"  it adds {line}" for line in self.collectives]
    if self.changed:
      lines.append(f"  these would change with it: {abbreviate(self.changed)}")
    return "\n".join(lines)


def _argument_at(planned: Planned, path: str) -> Tensor:
  """`params/` at the start and a Variable's `/value` at the end may be left out."""
  named = {planned.function.name(tensor): tensor for tensor in planned.function.program.arguments}
  for name in (path, f"{PARAMS}/{path}", f"{path}/value", f"{PARAMS}/{path}/value"):
    if name in named:
      return named[name]
  raise UsageError(f"No argument has the path {path!r}.{suggest(path, named) or suggest(f'{PARAMS}/{path}', named)}")


def _added(before: list[Flow], after: list[Flow]) -> list[Flow]:
  def key(flow: Flow) -> Any:
    return flow.edge.tensor, flow.kind, flow.axes, flow.whole_bytes

  present = Counter(map(key, before))
  return [flow for flow in after if key(flow) not in present]


def try_spec(planned: Planned, path: str, spec: Any) -> Alternative:
  """A moment's spec is its weight's, so asking about one is asking about both."""
  function = planned.function
  tensor = function.leader(_argument_at(planned, path))
  name = function.name(tensor)
  spec = as_spec(spec)
  problems = list(spec_problems(spec, tensor.shape, planned.request.machine.sizes))
  if not isinstance(spec, PartitionSpec):
    raise UsageError(f"The spec {spec!r} for {name}: {problems[0]}")
  if problems:
    return Alternative(name, spec, problems)

  pins = pins_of(spec, len(tensor.shape))
  options = planned.request.options
  try:
    outcome = planned.strategy.best(replace(options, pins={**options.pins, tensor: pins}))
  except UsageError as error:  # a budget
    return Alternative(name, spec, [str(error)])
  other = replace(planned, outcome=outcome)

  conflicts = []
  if other.spec(tensor) != planned.spec(tensor) and tensor in planned.outcome.draft.rules.pins:
    conflicts.append(f"it conflicts with its annotation, PartitionSpec{tuple(planned.spec(tensor))!r}")
  looped = function.program.looped
  conflicts += [
    f"it conflicts with {looped[dim]}, which steps through dim {index}"
    for index, dim in enumerate(tensor.dims)
    if pins[index] and dim in looped
  ]

  old = planned.outcome.solution
  new = outcome.solution
  others = [each for each in function.program.arguments if function.leader(each) is each and each is not tensor]
  return Alternative(
    path=name,
    spec=spec,
    conflicts=conflicts,
    traffic=(sum(old.traffic().values()), sum(new.traffic().values())),
    peak_bytes=(planned.peak_bytes, other.peak_bytes),
    flops=(old.flops, new.flops),
    collectives=tuple(describe(_added(old.flows, new.flows), _COLLECTIVES_SHOWN)),
    changed=tuple(function.name(each) for each in others if other.spec(each) != planned.spec(each)),
  )
