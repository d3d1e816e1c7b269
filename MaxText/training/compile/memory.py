"""Whether a run fits its devices. `analysis.remedies` says what to change if it does not."""

import enum
import re
from dataclasses import replace

import jax

from MaxText.sharding.hlo.peak import peak_bytes
from MaxText.sharding.rules import joined
from MaxText.system import job
from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpu_environment import FRACTION_VARIABLE, memory_fraction
from MaxText.system.phrases import human_bytes
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import RunSpec

# How compilers say that a step needs so much, and that a device has so much.
_SIZE = r"([\d.]+)([KMGT]?)B?"
_NEEDED_AND_PRESENT = (
  rf"Used {_SIZE} of {_SIZE} hbm",
  rf"required for HLO temporaries \({_SIZE}\) exceeds available HBM \({_SIZE}\)",
  r"Allocation \(size=(\d+)()\) would exceed memory \(size=(\d+)()\)",
)
_UNITS = {"": 1, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


class Oversized(enum.Enum):
  """What does not fit."""

  WEIGHTS = enum.auto()
  STATE = enum.auto()  # weights, gradients and optimizer state
  STEP = enum.auto()  # by the compiler
  ESTIMATED_STEP = enum.auto()


class OutOfMemory(UsageError):
  """States the problem. Commands add the advice, with `analysis.remedies.memory.advising`."""

  def __init__(self, problem: str, spec: RunSpec, oversized: Oversized, needed: int | None = None) -> None:
    super().__init__(problem)
    self.problem = str(self)
    self.spec = spec
    self.oversized = oversized
    self.needed = needed  # bytes on each device, if the compiler says

  def set_advice(self, advice: str) -> None:
    self.args = (f"{self.problem}\n{advice}",)


def state_bytes(spec: RunSpec) -> tuple[int, int]:
  """The bytes of weights and of optimizer state on one device. A reference's or a teacher's weights count."""
  weights = sum(weight.bytes_per_device(spec.layout) for weight in (*spec.weights, *spec.reference_weights))
  if spec.offloads_optimizer:
    return weights, 0

  optimizer = 0.0
  for weight in spec.weights:
    elements = weight.size // spec.layout.size(joined(spec.moment_axes(weight)))
    optimizer += elements * spec.optimizer_bytes_per_element(weight)
  return weights, round(optimizer)


def usable_bytes(target: DeviceSet) -> int:
  """What a step can get of a device. A GPU that is here reports JAX's pool, and an absent one all of its memory."""
  is_absent_gpu = target.gpu is not None and not target.gpu.is_present
  return round(target.memory_bytes * memory_fraction()) if is_absent_gpu else target.memory_bytes


def with_least_capacity(spec: RunSpec) -> RunSpec:
  """The spec with the memory of the job's smallest device, so that all processes decide alike. All must call it."""
  least = min(job.gather(spec.target.memory_bytes))
  return replace(spec, target=replace(spec.target, memory_bytes=least))


def _against_capacity(spec: RunSpec, needed: int) -> str:
  target = spec.target
  if target.platform == "cpu":  # simulated devices share the host's memory
    count = target.devices // jax.process_count()
    return f"{human_bytes(needed * count)} of memory, and this host has {human_bytes(target.memory_bytes * count)}"
  return f"{human_bytes(needed)} on each device, which has {human_bytes(target.memory_bytes)}"


def state_shortfall(spec: RunSpec) -> str | None:
  """Why the model cannot be trained here, whatever the batch; None if it may be."""
  weights, optimizer = state_bytes(spec)
  gradients = sum(weight.bytes_per_device(spec.layout) for weight in spec.weights if weight.trainable)
  needed = weights + gradients + optimizer
  if needed <= spec.target.memory_bytes:
    return None
  other = " (with the teacher's)" if spec.teacher else " (with the reference's)" if spec.reference_weights else ""
  return f"Weights{other}, gradients and optimizer state need {_against_capacity(spec, needed)}."


def refuse_oversized_state(spec: RunSpec) -> None:
  if shortfall := state_shortfall(spec):
    raise OutOfMemory(shortfall, spec, Oversized.STATE)


def refuse_oversized_weights(spec: RunSpec) -> None:
  needed = sum(weight.bytes_per_device(spec.layout) for weight in (*spec.weights, *spec.reference_weights))
  if needed > spec.target.memory_bytes:
    raise OutOfMemory(f"The weights need {_against_capacity(spec, needed)}.", spec, Oversized.WEIGHTS)


def compilers_verdict(message: str, spec: RunSpec) -> OutOfMemory:
  """Turns the compiler's pages on running out of memory into one line."""
  for pattern in _NEEDED_AND_PRESENT:
    if match := re.search(pattern, message):
      needed = int(float(match[1]) * _UNITS[match[2]])
      present = int(float(match[3]) * _UNITS[match[4]])
      cause = f"it needs at least {human_bytes(needed)} on each device, which has {human_bytes(present)}."
      return OutOfMemory(f"The step runs out of memory: {cause}", spec, Oversized.STEP, needed)
  return OutOfMemory(f"The step runs out of memory: {message[:300]}", spec, Oversized.STEP)


def estimates_verdict(estimated: int, spec: RunSpec) -> OutOfMemory:
  problem = f"By estimate, the step does not fit: it needs {_against_capacity(spec, estimated)}."
  return OutOfMemory(problem, spec, Oversized.ESTIMATED_STEP)


def refuse_oversized(compiled: jax.stages.Compiled, spec: RunSpec) -> None:
  """Refuses a step that would die while running. The TPU compiler knows its capacity, and has done so already."""
  target = spec.target
  has_own_capacity = target.chip and "memory_bytes" in target.chip.described
  if target.platform == "tpu" and not has_own_capacity:
    return
  needed = peak_bytes(compiled, target.platform)
  if needed <= usable_bytes(target):
    return

  problem = f"The step would run out of memory: it needs {_against_capacity(spec, needed)}"
  if needed <= target.memory_bytes:
    problem += f" but gives JAX {human_bytes(usable_bytes(target))}. {FRACTION_VARIABLE} sets that share"
  raise OutOfMemory(f"{problem}.", spec, Oversized.STEP, needed)
