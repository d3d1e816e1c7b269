"""The `train_compile` command."""

import time

from MaxText.analysis import offers, preflight
from MaxText.analysis.cost import traffic
from MaxText.analysis.cost.estimate import blind_spot, estimate
from MaxText.analysis.remedies.memory import advice
from MaxText.analysis.report import terminal
from MaxText.analysis.report.builder import ReportBuilder
from MaxText.commands.reporting import compile_step, warn_of_ignored_model_keys
from MaxText.config import Config
from MaxText.sharding.stand_ins import COMPILERS, HOW_TO_INSTALL, has_compiler
from MaxText.system.log import log
from MaxText.system.phrases import abbreviate, human_bytes
from MaxText.training import convention
from MaxText.training.compile import compiler, lowering, memory, step_file
from MaxText.training.setup.context import make_context
from MaxText.training.setup.devices import DeviceSet, local_devices
from MaxText.training.setup.run_spec import RunSpec, make_run_spec
from MaxText.training.setup.topology import topology_devices
from MaxText.training.step import StepFunctions


def _compile(spec: RunSpec, builder: ReportBuilder) -> None:
  """Compiles the step, and logs what the compiler made of it."""
  config = spec.config
  platform = spec.target.platform
  steps = StepFunctions(spec, make_context(spec))
  preflight.log_backends(spec, steps.ctx)
  builder.notes += preflight.stand_ins(steps.ctx)
  if not (platform == "cpu" and config.compile.compiled_trainstep_file):  # XLA saves a cached CPU step without its code
    compiler.use_cache(config, platform, is_absent=platform != "cpu" and bool(config.compile.compile_topology))

  log("Compiling the training step...")
  began = time.perf_counter()
  executable = compile_step(steps)
  log(f"Compiled in {time.perf_counter() - began:.1f} s.")
  if config.compile.compiled_trainstep_file:
    step_file.save(executable, steps)

  builder.add_step(executable, steps)
  if compiled := builder.compiled:
    log("\n".join([*terminal.memory(builder.memory, compiled), *terminal.collectives(compiled.collectives)]))
  if (usable := memory.usable_bytes(spec.target)) < spec.target.memory_bytes:
    _note(builder, f"A run gives JAX {human_bytes(usable)} of each GPU, and the peak must fit in that.")

  try:
    memory.refuse_oversized(executable.compiled, spec)
  except memory.OutOfMemory as error:
    if platform != "cpu":
      raise
    builder.add_out_of_memory(error)  # simulated devices may stand for real ones, which share no memory


def _log_estimated_traffic(spec: RunSpec) -> None:
  log("\n".join(terminal.traffic(traffic.estimated_traffic(spec), "Estimated traffic of each device and step")))


def _note(builder: ReportBuilder, text: str) -> None:
  builder.notes.append(text)
  log(text)


def _estimate(spec: RunSpec, builder: ReportBuilder) -> None:
  """Takes the place of `_compile` where the compiler is absent."""
  config = spec.config
  platform = spec.target.platform
  capacity = spec.target.memory_bytes
  _note(builder, f"This host lacks {COMPILERS[platform]}, which gives exact figures. {HOW_TO_INSTALL[platform]}.")
  if config.remat.remat_policy == "auto":
    _note(builder, "remat_policy=auto needs the compiler to choose, so this is for its last resort, full.")
    spec = compiler.with_remat_policy(spec, "full")

  steps = lowering.steps_without_devices(spec)
  preflight.log_backends(spec, steps.ctx, compiles=False)
  log("Lowering the training step...")
  lowered = lowering.lower(steps)
  log(f"It lowers for {platform.upper()}s, so its shapes and shardings agree.")
  if config.compile.dump_hlo:
    compiler.dump_lowered(lowered, config)
    log("Without the compiler, the dump has only the lowered step.")

  found = estimate(spec)
  builder.estimate = found
  log("\n".join(terminal.estimate(found, capacity)))
  _log_estimated_traffic(spec)
  log("\n".join(terminal.verdict(found, capacity)))
  if found.verdict == "does not fit":
    raise memory.estimates_verdict(found.peak_bytes, spec)


def _skip(spec: RunSpec, builder: ReportBuilder) -> None:
  if shortfall := memory.state_shortfall(spec):
    log(f"warning: {shortfall}\n{advice(spec, memory.Oversized.STATE)}")
  _log_estimated_traffic(spec)
  if unseen := blind_spot(spec.config):
    log(unseen)
  _note(builder, "Not compiled, so temporaries and peak memory are unknown.")


def _can_only_estimate(spec: RunSpec) -> bool:
  """Whether the compiler is absent. Whoever insists on it gets a refusal instead of an estimate."""
  keys = spec.config.compile
  insists = keys.require_compiler or keys.compiled_trainstep_file
  return bool(keys.compile_topology) and not insists and not has_compiler(spec.target.platform)


def with_checkpoints_model(config: Config) -> Config:
  """The config with the model of the checkpoint that it names, if any, and likewise with its teacher's."""
  if config.has_teacher:
    from MaxText.training.teacher import with_named_teacher  # loads Orbax

    config = with_named_teacher(config)
  if not config.stored_weights_key:
    return config
  from MaxText.training.resume import with_named_model  # loads Orbax

  return with_named_model(config)


def config_and_target(config: Config) -> tuple[Config, DeviceSet]:
  """The config with the model of the checkpoint that it names, if any, and the devices that it describes."""
  target = topology_devices(config) if config.compile.compile_topology else local_devices(config)
  return with_checkpoints_model(config), target


def compile_ahead(config: Config) -> None:
  config, target = config_and_target(config)
  if config.planning.auto_parallelism:
    config = offers.configured(config, offers.best_overrides(config, target))
  spec = make_run_spec(convention.settled_ahead(config), target)

  warn_of_ignored_model_keys(config)
  builder = ReportBuilder(spec)
  with builder.reporting():
    builder.review(show_table=config.mesh.debug_sharding)
    if config.compile.skip_compile:
      _skip(spec, builder)
  if not config.compile.skip_compile:
    with builder.reporting():  # the first reports are there even if the compiler ends this process
      if _can_only_estimate(spec):
        _estimate(spec, builder)
      else:
        _compile(spec, builder)

  log(f"Findings: {abbreviate(finding.kind.replace('_', ' ') for finding in builder.findings) or 'none'}.")
  if config.mesh.sharding_report:
    log(f"The report is in {' and '.join(config.mesh.sharding_report)}.")
