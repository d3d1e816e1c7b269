"""Findings: symptoms, each with an override. Where planning can show that it works, it has been tried."""

import itertools
import math
from collections.abc import Callable, Sequence

from MaxText.analysis.advice import nearest_that_fits
from MaxText.analysis.cost.estimate import FITS_BELOW
from MaxText.analysis.cost.memory import footprint
from MaxText.analysis.cost.workload import DeviceWorkload
from MaxText.analysis.overrides import Overrides, replanned, restored_rules
from MaxText.analysis.symptoms import DETECTORS, Symptom, state_too_big
from MaxText.config.loader import to_arguments
from MaxText.sharding.hlo.collectives import Collective
from MaxText.sharding.layout import RESIDUAL
from MaxText.sharding.report_schema import Finding
from MaxText.sharding.rules import within
from MaxText.system.phrases import abbreviate, human_bytes
from MaxText.training.compile import memory
from MaxText.training.setup.run_spec import RunSpec

Ranked = tuple[float, Finding]  # the greater, the worse
_MOST_TRIES = 48


def _mended(spec: RunSpec, symptom: Symptom, works: Callable[[RunSpec], bool]) -> Ranked:
  tried = ((cure, replanned(spec, cure)) for cure in itertools.islice(filter(None, symptom.cures), _MOST_TRIES))
  cure = next((cure for cure, new in tried if new and works(new)), {})
  advice = "" if cure else symptom.advice
  return symptom.harm, Finding(kind=symptom.kind, message=symptom.message, overrides=to_arguments(cure), advice=advice)


def _may_fit(spec: RunSpec) -> bool:
  return footprint(spec, DeviceWorkload(spec)).peak <= spec.target.memory_bytes


def of_plan(spec: RunSpec) -> list[Ranked]:
  symptoms = {detect: detect(spec) for detect in DETECTORS}

  def clears(detect: Callable[[RunSpec], Symptom | None]) -> Callable[[RunSpec], bool]:
    def overflows(new: RunSpec) -> bool:
      return bool(state_too_big(new) and not symptoms[state_too_big]) or (not _may_fit(new) and _may_fit(spec))

    return lambda new: not detect(new) and not overflows(new)

  return [_mended(spec, symptom, clears(detect)) for detect, symptom in symptoms.items() if symptom]


def _cure_by_estimate(spec: RunSpec) -> Overrides:
  """One that the verdict then calls a fit, unless that takes more devices and a closer fit does not."""
  safe = nearest_that_fits(spec, at_most=FITS_BELOW * spec.target.memory_bytes)
  if safe and "compile_topology" not in safe:
    return safe
  close = nearest_that_fits(spec)
  return safe if safe and "compile_topology" in close else close


def out_of_memory(spec: RunSpec, error: memory.OutOfMemory, is_estimate: bool = False) -> Ranked:
  """Only the compiler can confirm the override."""
  cures = [_cure_by_estimate(spec) if is_estimate else nearest_that_fits(spec, error.needed)]
  symptom = Symptom("does_not_fit", str(error).splitlines()[0], math.inf, cures, "Use more devices or shorter rows.")
  return _mended(spec, symptom, lambda _: True)


def _gathered_whole(spec: RunSpec, collectives: Sequence[Collective]) -> list[Collective]:
  """Gathers that give a device the rows of all the others."""
  rows, batch = (spec.microbatch_size(), spec.config.data.max_target_length), spec.layout.requested_axes(RESIDUAL)[0]
  return [
    item
    for item in collectives
    if item.kind == "all-gather" and within(item.axes, batch)
    if any(len(array.shape) > 2 and array.shape[:2] == rows and array.dtype[0] in "bf" for array in item.results)
  ]


def of_program(
  spec: RunSpec, collectives: Sequence[Collective], rematerialized: Sequence[str], not_as_planned: Sequence[str]
) -> list[Ranked]:
  advice = "Look for sharding constraints around it that disagree."
  cures, symptoms = list(restored_rules(spec))[-1:], []
  if rematerialized:
    message = (
      f"The compiler found no way to reshard {len(rematerialized)} arrays but to copy each whole to every device: "
      f"{abbreviate(dict.fromkeys(rematerialized), 2)}."
    )
    symptoms.append(Symptom("involuntary_rematerialization", message, 0.6, cures, advice))
  if gathers := _gathered_whole(spec, collectives):
    total = human_bytes(sum(item.bytes * item.count for item in gathers))
    places = abbreviate(dict.fromkeys(item.layer or "an unnamed place" for item in gathers), 3)
    message = f"Each device gathers the whole batch's activations in {places}: {total} a step."
    symptoms.append(Symptom("activation_gathered", message, 0.5, cures, advice))
  if not_as_planned:
    message = f"The compiled step does not hold these as the table says: {abbreviate(not_as_planned, 3)}."
    symptoms.append(
      Symptom("compiled_sharding_differs", message, 1, [], "This is a bug in the trainer. Please report it.")
    )
  return [_mended(spec, symptom, lambda _: True) for symptom in symptoms]
