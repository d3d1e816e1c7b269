"""What the compiler made of a plan."""

from collections import Counter
from typing import Any

import jax

from MaxText.checkpoint.checksums import by_path
from MaxText.sharding.hlo.collectives import Collective, find_collectives
from MaxText.sharding.report_schema import Compiled, Traffic
from MaxText.training.compile.compiler import Executable
from MaxText.training.step import StepFunctions


def collectives_of(compiled: jax.stages.Compiled, steps: StepFunctions) -> list[Collective]:
  mesh = steps.ctx.layout.mesh
  assert mesh is not None
  slice_of = {device.id: index for index, devices in enumerate(steps.spec.target.slices()) for device in devices}
  return find_collectives(compiled.as_text() or "", mesh, [slice_of[device.id] for device in mesh.devices.flat])


def _not_as_planned(compiled: jax.stages.Compiled, steps: StepFunctions) -> list[str]:
  (taken, _), _ = compiled.input_shardings
  (returned, _), _ = compiled.output_shardings
  sides, layout = [by_path(state["params"]) for state in (taken, returned)], steps.ctx.layout
  return [
    weight.path
    for weight in steps.spec.weights
    if not all(
      side[weight.path].is_equivalent_to(layout.sharding(*weight.dividing_axes(layout)), len(weight.shape))
      for side in sides
    )
  ]


def _traffic(collectives: list[Collective]) -> list[Traffic]:
  """Those that differ only in their shapes are counted together."""
  fields, counts = [name for name in Traffic.model_fields if name != "count"], Counter[tuple[Any, ...]]()
  for item in collectives:
    counts[tuple(getattr(item, name) for name in fields)] += item.count
  items = [Traffic(count=count, **dict(zip(fields, values))) for values, count in counts.items()]
  return sorted(items, key=lambda item: -item.bytes * item.count)


def compiled_facts(executable: Executable, steps: StepFunctions, collectives: list[Collective]) -> Compiled:
  sizes = executable.compiled.memory_analysis()
  assert sizes is not None
  return Compiled(
    argument_bytes=sizes.argument_size_in_bytes,
    temp_bytes=sizes.temp_size_in_bytes,
    peak_bytes=executable.peak_bytes(steps.spec.target.platform),
    host_bytes=sizes.host_temp_size_in_bytes + sizes.host_argument_size_in_bytes,
    program_bytes=sizes.generated_code_size_in_bytes,
    collectives=_traffic(collectives),
    weights_not_as_planned=_not_as_planned(executable.compiled, steps),
  )
