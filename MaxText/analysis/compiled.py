"""What the compiler made of a step: its memory, its collectives and its warnings."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import jax

from MaxText.checkpoint.checksums import by_path
from MaxText.sharding.hlo.collectives import Collective, find_collectives, place
from MaxText.sharding.hlo.module import HloArray
from MaxText.sharding.layout import RESIDUAL
from MaxText.sharding.report_schema import Compiled, Traffic
from MaxText.sharding.rules import within
from MaxText.training.compile.compiler import Executable
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.step import StepFunctions


def collectives_of(compiled: jax.stages.Compiled, steps: StepFunctions) -> list[Collective]:
  mesh = steps.ctx.layout.mesh
  assert mesh is not None
  slice_of = {device.id: index for index, devices in enumerate(steps.spec.target.slices()) for device in devices}
  return find_collectives(compiled.as_text() or "", mesh, [slice_of[device.id] for device in mesh.devices.flat])


def rematerialized_array(warning: str) -> str:
  """The array that a warning of involuntary rematerialization names, such as `f32[8,32] in layers/mlp backward`."""
  shape = re.search(r"= (\w+\[[\d,]*\])", warning)
  op_name = re.search(r'op_name="([^"]*)"', warning)
  array = shape[1] if shape else "an array"
  layer = " ".join(place(op_name[1])).strip() if op_name else ""
  return f"{array} in {layer}" if layer else array


def gathers_of_whole_batch(spec: RunSpec, collectives: Sequence[Collective]) -> list[Collective]:
  """The all-gathers that give a device the activations of all the others' sequences."""
  batch_shape = (spec.microbatch_size() * spec.sequences_per_row, spec.config.data.max_target_length)
  batch_axes = spec.layout.requested_axes(RESIDUAL)[0]

  def is_whole_activation(array: HloArray) -> bool:
    return len(array.shape) > 2 and array.shape[:2] == batch_shape and array.dtype.startswith(("f", "bf"))

  gathers = [item for item in collectives if item.kind == "all-gather" and within(item.axes, batch_axes)]
  return [item for item in gathers if any(map(is_whole_activation, item.results))]


def _not_as_planned(compiled: jax.stages.Compiled, steps: StepFunctions) -> list[str]:
  """The paths of the weights that the step takes or returns otherwise than the table says."""
  (taken, _), _ = compiled.input_shardings
  (returned, _), _ = compiled.output_shardings
  sides = [by_path(state.weights) for state in (taken, returned)]
  layout = steps.ctx.layout

  paths = []
  for weight in steps.spec.weights:
    planned = layout.sharding(*weight.dividing_axes(layout))
    if not all(side[weight.path].is_equivalent_to(planned, len(weight.shape)) for side in sides):
      paths.append(weight.path)
  return paths


def _traffic(collectives: list[Collective]) -> list[Traffic]:
  """The collectives as the report lists them. Those that differ only in their shapes are counted together."""
  fields = [name for name in Traffic.model_fields if name != "count"]
  counts = Counter[tuple[Any, ...]]()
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
