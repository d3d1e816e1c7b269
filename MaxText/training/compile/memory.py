"""Whether a run fits its devices, and what to change if it does not."""

import re

import jax

from MaxText.system.errors import UsageError
from MaxText.system.hardware.gpu_environment import FRACTION_VARIABLE, memory_fraction
from MaxText.system.phrases import human_bytes
from MaxText.training.optimizers import state_bytes_per_element
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import RunSpec


class OutOfMemory(UsageError):
  def __init__(self, message: str, needed: int | None) -> None:
    super().__init__(message)
    self.needed = needed  # on each device, if known


def state_bytes(spec: RunSpec) -> tuple[int, int]:
  """The bytes of weights and of optimizer state on one device."""
  weights = sum(weight.bytes_per_device(spec.layout) for weight in spec.weights)
  elements = sum(weight.size // spec.layout.size(sum(spec.moment_axes(weight), ())) for weight in spec.weights)
  return weights, 0 if spec.offloads_optimizer else elements * state_bytes_per_element(spec.config)


def usable_bytes(target: DeviceSet) -> int:
  """What a step can get of a device. A GPU that is here reports JAX's pool, and an absent one all of its memory."""
  is_absent_gpu = target.gpu is not None and not target.gpu.is_present
  return round(target.memory_bytes * memory_fraction()) if is_absent_gpu else target.memory_bytes


def _against_capacity(spec: RunSpec, needed: int) -> str:
  target = spec.target
  if target.platform == "cpu":  # simulated devices share the host's memory
    count = target.devices // jax.process_count()
    return f"{human_bytes(needed * count)} of memory, and this host has {human_bytes(target.memory_bytes * count)}"
  return f"{human_bytes(needed)} on each device, which has {human_bytes(target.memory_bytes)}"


def state_shortfall(spec: RunSpec) -> str | None:
  """Why the model cannot fit, whatever the batch; None if it may."""
  weights, optimizer = state_bytes(spec)
  needed = 2 * weights + optimizer
  if needed <= spec.target.memory_bytes:
    return None
  return (
    f"Weights, gradients and optimizer state need {_against_capacity(spec, needed)}.\n"
    "Use a smaller model, more devices on the fsdp axis, or mu_dtype=bfloat16. "
    "train_compile with compile_topology=NAME tries a TPU slice from here."
  )


def refuse_oversized_weights(spec: RunSpec) -> None:
  if (needed := state_bytes(spec)[0]) > spec.target.memory_bytes:
    raise UsageError(f"The weights need {_against_capacity(spec, needed)}. Use more devices, or weight_dtype=bfloat16.")


def _remedies(spec: RunSpec) -> str:
  config, options = spec.config, []
  weights, optimizer = state_bytes(spec)
  if weights + optimizer < 0.75 * spec.target.memory_bytes:  # else the gradients alone take the rest
    if config.run.per_device_batch_size > 1:
      options.append(
        f"a per_device_batch_size below {config.run.per_device_batch_size:g} "
        "(gradient_accumulation_steps keeps the global batch)"
      )
    if config.remat.remat_policy not in ("full", "auto"):
      options.append("remat_policy=full")
    options.append(f"a max_target_length below {config.data.max_target_length}")
  if config.optimizer.mu_dtype != "bfloat16" and optimizer:
    options.append("mu_dtype=bfloat16")
  options.append("more devices on the fsdp or tensor axis")
  return (
    f"Weights and optimizer state take {human_bytes(weights + optimizer)} of each device. Try {'; or '.join(options)}."
  )


def compilers_verdict(message: str, spec: RunSpec) -> OutOfMemory:
  """Turns the compiler's pages on running out of memory into a few lines."""
  size = r"([\d.]+)([KMGT]?)B?"
  patterns = (
    rf"Used {size} of {size} hbm",
    rf"required for HLO temporaries \({size}\) exceeds available HBM \({size}\)",
    r"Allocation \(size=(\d+)()\) would exceed memory \(size=(\d+)()\)",
  )
  needed, cause = None, message[:300]
  if match := next(filter(None, (re.search(pattern, message) for pattern in patterns)), None):
    needed, present = (int(float(match[i]) * 1024 ** " KMGT".index(match[i + 1] or " ")) for i in (1, 3))
    cause = f"it needs at least {human_bytes(needed)} on each device, which has {human_bytes(present)}."
  return OutOfMemory(f"The step runs out of memory: {cause}\n{_remedies(spec)}", needed)


def estimates_verdict(estimated: int, spec: RunSpec) -> OutOfMemory:
  problem = f"By estimate, the step does not fit: it needs {_against_capacity(spec, estimated)}."
  return OutOfMemory(f"{problem}\nThe first finding above says what to change.", None)


def peak_bytes(compiled: jax.stages.Compiled, platform: str) -> int:
  """Of one device, without what is on its host.

  The compiler's own peak may be below its temporaries on a CPU. On a GPU it counts the host's memory too, and the
  sum is what the device allocates. On a TPU it counts the arguments on the host, and the host's temporaries in place
  of the device's if they are larger; the sum is then the only bound there is.
  """
  sizes = compiled.memory_analysis()
  assert sizes is not None
  new_outputs = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
  total = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + new_outputs
  if platform == "gpu":
    return total
  if platform == "tpu":
    return min(sizes.peak_memory_in_bytes - sizes.host_argument_size_in_bytes, total)
  return max(sizes.peak_memory_in_bytes, total)


def refuse_oversized(compiled: jax.stages.Compiled, spec: RunSpec) -> None:
  """Only the TPU compiler knows its device's capacity; elsewhere a step that is too big would die while running."""
  target = spec.target
  if target.platform == "tpu" or (needed := peak_bytes(compiled, target.platform)) <= usable_bytes(target):
    return
  message = f"The step would run out of memory: it needs {_against_capacity(spec, needed)}"
  if needed <= target.memory_bytes:
    message += f" but gives JAX {human_bytes(usable_bytes(target))}. {FRACTION_VARIABLE} sets that share"
  raise OutOfMemory(f"{message}.\n{_remedies(spec)}", needed)
