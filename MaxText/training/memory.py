"""Whether a run fits its devices, and what to change if it does not."""

import re

import jax

from MaxText.messages import Refusal, first_line, human_bytes
from MaxText.training.optimizer import state_bytes_per_element
from MaxText.training.plan import Plan


def state_bytes(plan: Plan) -> tuple[int, int]:
  """The bytes of weights and of optimizer state on one device."""
  weights = sum(weight.bytes_per_device(plan.layout) for weight in plan.weights)
  return weights, weights // plan.weights[0].dtype.itemsize * state_bytes_per_element(plan.config)


def _against_capacity(plan: Plan, needed: int) -> str:
  target = plan.target
  if target.platform == "cpu":  # simulated devices share the host's memory
    count = target.devices // jax.process_count()
    return f"{human_bytes(needed * count)} of memory, and this host has {human_bytes(target.memory_bytes * count)}"
  return f"{human_bytes(needed)} on each device, which has {human_bytes(target.memory_bytes)}"


def state_shortfall(plan: Plan) -> str | None:
  """Why the model cannot fit, whatever the batch; None if it may."""
  weights, optimizer = state_bytes(plan)
  needed = 2 * weights + optimizer
  if needed <= plan.target.memory_bytes:
    return None
  return (
    f"Weights, gradients and optimizer state need {_against_capacity(plan, needed)}.\n"
    "Use a smaller model, more devices on the fsdp axis, or mu_dtype=bfloat16. "
    "train_compile with compile_topology=NAME tries a TPU slice from here."
  )


def _remedies(plan: Plan) -> str:
  config, options = plan.config, []
  weights, optimizer = state_bytes(plan)
  if weights + optimizer < 0.75 * plan.target.memory_bytes:  # else the gradients alone take the rest
    if config.run.per_device_batch_size > 1:
      options.append(
        f"a per_device_batch_size below {config.run.per_device_batch_size:g} "
        "(gradient_accumulation_steps keeps the global batch)"
      )
    if config.remat.remat_policy != "full":
      options.append("remat_policy=full")
    options.append(f"a max_target_length below {config.data.max_target_length}")
  if config.optimizer.mu_dtype != "bfloat16" and optimizer:
    options.append("mu_dtype=bfloat16")
  options.append("more devices on the fsdp or tensor axis")
  return (
    f"Weights and optimizer state take {human_bytes(weights + optimizer)} of each device. Try {'; or '.join(options)}."
  )


def _compilers_figures(message: str) -> str:
  size = r"([\d.]+)([KMGT]?)B?"
  patterns = (
    rf"Used {size} of {size} hbm",
    rf"required for HLO temporaries \({size}\) exceeds available HBM \({size}\)",
    r"Allocation \(size=(\d+)()\) would exceed memory \(size=(\d+)()\)",
  )
  for pattern in patterns:
    if match := re.search(pattern, message):
      needed, present = (float(match[i]) * 1024 ** " KMGT".index(match[i + 1] or " ") for i in (1, 3))
      return f"it needs at least {human_bytes(needed)} on each device, which has {human_bytes(present)}."
  return message[:300]


def compile_to_fit(lowered: jax.stages.Lowered, plan: Plan) -> jax.stages.Compiled:
  """Compiles, and turns the compiler's pages on running out of memory into a few lines."""
  try:
    return lowered.compile()
  except jax.errors.JaxRuntimeError as error:
    if "RESOURCE_EXHAUSTED" not in str(error):
      raise
    raise Refusal(f"The step runs out of memory: {_compilers_figures(first_line(error))}\n{_remedies(plan)}") from None


def refuse_oversized(compiled: jax.stages.Compiled, plan: Plan) -> None:
  """Only the TPU compiler knows its device's capacity; elsewhere a step that is too big would die while running."""
  sizes = compiled.memory_analysis()
  if plan.target.platform != "tpu" and sizes is not None:
    needed = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes
    if needed > plan.target.memory_bytes:
      raise Refusal(f"The step would run out of memory: it needs {_against_capacity(plan, needed)}.\n{_remedies(plan)}")
