"""Findings: symptoms, each with an override. Where planning can show that it works, it has been tried."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from MaxText.explain.overrides import Overrides, replanned, resized, restored_rules, words
from MaxText.explain.symptoms import DETECTORS, Symptom, larger_topologies, more_sharding, state_too_big
from MaxText.hlo.collectives import Collective
from MaxText.messages import human_bytes, some
from MaxText.program import memory
from MaxText.program.plan import Plan
from MaxText.report.schema import Finding
from MaxText.sharding.layout import RESIDUAL
from MaxText.sharding.rules import within

Ranked = tuple[float, Finding]  # the greater, the worse
_MOST_TRIES = 48


def _mended(plan: Plan, symptom: Symptom, works: Callable[[Plan], bool]) -> Ranked:
  tried = ((cure, replanned(plan, cure)) for cure in itertools.islice(filter(None, symptom.cures), _MOST_TRIES))
  cure = next((cure for cure, new in tried if new and works(new)), {})
  advice = "" if cure else symptom.advice
  return symptom.harm, Finding(kind=symptom.kind, message=symptom.message, overrides=words(cure), advice=advice)


def of_plan(plan: Plan) -> list[Ranked]:
  symptoms = {detect: detect(plan) for detect in DETECTORS}

  def clears(detect: Callable[[Plan], Symptom | None]) -> Callable[[Plan], bool]:
    return lambda new: not detect(new) and bool(symptoms[state_too_big] or not state_too_big(new))

  return [_mended(plan, symptom, clears(detect)) for detect, symptom in symptoms.items() if symptom]


def _state_bytes(plan: Plan) -> int:
  """With the gradients."""
  weights, optimizer = memory.state_bytes(plan)
  return 2 * weights + optimizer


def _leaner(plan: Plan) -> Iterator[Overrides]:
  """First on the same devices, with the same global batch."""
  run, tensor = plan.config.run, plan.ici.get("tensor", 1)
  recomputed: Overrides = {} if plan.config.remat.remat_policy in ("full", "auto") else {"remat_policy": "full"}
  yield from more_sharding(plan)
  for topology in (Overrides(), *larger_topologies(plan)):
    yield topology | recomputed
    for factor in [factor for factor in range(2, 1025) if plan.rows_per_pass() % factor == 0][:10]:
      rows, passes = run.per_device_batch_size / factor, run.gradient_accumulation_steps * factor
      split = topology | recomputed | {"per_device_batch_size": rows, "gradient_accumulation_steps": passes}
      if (rows * tensor).is_integer():
        yield split
      elif not topology and rows < 1 and (sharing := math.ceil(1 / rows / tensor)) * tensor <= 4:
        yield split | resized(plan, ici=("fsdp", "tensor", sharing))  # less than a row each: devices share rows


def out_of_memory(plan: Plan, error: memory.OutOfMemory) -> Ranked:
  """What is not state is taken to grow with the rows of a pass. Only the compiler can confirm the override."""
  needed = error.needed or 2 * plan.target.memory_bytes
  rest = max(needed - _state_bytes(plan), needed / 10)

  def may_fit(new: Plan) -> bool:
    if new.config.remat.remat_policy != plan.config.remat.remat_policy:
      return True
    rows = new.config.run.per_device_batch_size / plan.config.run.per_device_batch_size
    summed_gradients = memory.state_bytes(new)[0] * (new.config.run.gradient_accumulation_steps > 1)
    return _state_bytes(new) + summed_gradients + rest * rows < 0.95 * new.target.memory_bytes

  symptom = Symptom(
    "does_not_fit", str(error).splitlines()[0], math.inf, _leaner(plan), "Use more devices or shorter rows."
  )
  return _mended(plan, symptom, may_fit)


def _gathered_whole(plan: Plan, collectives: Sequence[Collective]) -> list[Collective]:
  """Gathers that give a device the rows of all the others."""
  rows, batch = (plan.rows_per_pass(), plan.config.data.max_target_length), plan.layout.wanted(RESIDUAL)[0]
  return [
    item
    for item in collectives
    if item.kind == "all-gather" and within(item.axes, batch)
    if any(len(array.shape) > 2 and array.shape[:2] == rows and array.dtype[0] in "bf" for array in item.results)
  ]


def of_program(
  plan: Plan, collectives: Sequence[Collective], rematerialized: Sequence[str], not_as_planned: Sequence[str]
) -> list[Ranked]:
  advice = "Look for sharding constraints around it that disagree."
  cures, symptoms = list(restored_rules(plan))[-1:], []
  if rematerialized:
    message = (
      f"The compiler found no way to reshard {len(rematerialized)} arrays but to copy each whole to every device: "
      f"{some(dict.fromkeys(rematerialized), 2)}."
    )
    symptoms.append(Symptom("involuntary_rematerialization", message, 0.6, cures, advice))
  if gathers := _gathered_whole(plan, collectives):
    total = human_bytes(sum(item.bytes * item.count for item in gathers))
    places = some(dict.fromkeys(item.layer or "an unnamed place" for item in gathers), 3)
    message = f"Each device gathers the whole batch's activations in {places}: {total} a step."
    symptoms.append(Symptom("activation_gathered", message, 0.5, cures, advice))
  if not_as_planned:
    message = f"The compiled step does not hold these as the table says: {some(not_as_planned, 3)}."
    symptoms.append(
      Symptom("compiled_sharding_differs", message, 1, [], "This is a bug in the trainer. Please report it.")
    )
  return [_mended(plan, symptom, lambda _: True) for symptom in symptoms]
