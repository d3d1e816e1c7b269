"""The `train_compile` command."""

import time

from MaxText.aot import lowering
from MaxText.config import Config
from MaxText.explain import preflight
from MaxText.explain.account import Account
from MaxText.explain.estimate import estimate
from MaxText.messages import human_bytes, log, some
from MaxText.planner import offers, traffic
from MaxText.program import compiling, memory, recomputation, step_file
from MaxText.program.plan import Plan, make_env, make_plan
from MaxText.program.step import Steps
from MaxText.report import terminal
from MaxText.runtime.devices import Target, local_target
from MaxText.runtime.topology import COMPILERS, HOW_TO_INSTALL, has_compiler, topology_target


def _compile(plan: Plan, account: Account) -> None:
  config, platform = plan.config, plan.target.platform
  steps = Steps(plan, make_env(plan))
  preflight.log_backends(plan, steps.env)
  account.notes += preflight.stand_ins(steps.env)
  compiling.use_cache(config, platform, is_absent=platform != "cpu" and bool(config.compile.compile_topology))
  log("Compiling the training step...")
  began = time.perf_counter()
  executable = compiling.compile_train_step(steps)
  log(f"Compiled in {time.perf_counter() - began:.1f} s.")
  if config.compile.compiled_trainstep_file:
    step_file.save(executable, steps)
  account.add_step(executable, steps)
  if compiled := account.compiled:
    log("\n".join([*terminal.memory(account.memory, compiled), *terminal.collectives(compiled.collectives)]))
  if (usable := memory.usable_bytes(plan.target)) < plan.target.memory_bytes:
    _note(account, f"A run gives JAX {human_bytes(usable)} of each GPU, and the peak must fit in that.")
  try:
    memory.refuse_oversized(executable.compiled, plan)
  except memory.OutOfMemory as error:
    if platform != "cpu":
      raise
    account.add_out_of_memory(error)  # simulated devices may stand for real ones, which share no memory


def _log_estimated_traffic(plan: Plan) -> None:
  log("\n".join(terminal.traffic(traffic.estimated_traffic(plan), "Estimated traffic of each device and step")))


def _note(account: Account, text: str) -> None:
  account.notes.append(text)
  log(text)


def _estimate(plan: Plan, account: Account) -> None:
  """Takes the place of `_compile` where the compiler is absent."""
  config, platform, capacity = plan.config, plan.target.platform, plan.target.memory_bytes
  _note(account, f"This host lacks {COMPILERS[platform]}, which gives exact figures. {HOW_TO_INSTALL[platform]}.")
  if config.remat.remat_policy == "auto":
    _note(account, "remat_policy=auto needs the compiler to choose, so this is for its last resort, full.")
    plan = recomputation.with_policy(plan, "full")

  steps = lowering.steps_without_devices(plan)
  preflight.log_backends(plan, steps.env, compiles=False)
  log("Lowering the training step...")
  lowered = lowering.lower(steps)
  log(f"It lowers for {platform.upper()}s, so its shapes and shardings agree.")
  if config.compile.dump_hlo:
    compiling.dump_lowered(lowered, config)
    log("Without the compiler, the dump has only the lowered step.")

  account.estimate = found = estimate(plan)
  log("\n".join(terminal.estimate(found, capacity)))
  _log_estimated_traffic(plan)
  log("\n".join(terminal.verdict(found, capacity)))
  if found.verdict == "does not fit":
    raise memory.estimates_verdict(found.peak_bytes, plan)


def _skip(plan: Plan, account: Account) -> None:
  if shortfall := memory.state_shortfall(plan):
    log(f"warning: {shortfall}")
  _log_estimated_traffic(plan)
  _note(account, "Not compiled, so temporaries and peak memory are unknown.")


def _can_only_estimate(plan: Plan) -> bool:
  """Whoever insists on the compiler gets its refusal instead."""
  keys = plan.config.compile
  insists = keys.require_compiler or keys.compiled_trainstep_file
  return bool(keys.compile_topology) and not insists and not has_compiler(plan.target.platform)


def config_and_target(config: Config) -> tuple[Config, Target]:
  target = topology_target(config) if config.compile.compile_topology else local_target(config)
  if config.checkpoints.load_parameters_path or config.checkpoints.load_full_state_path:
    from MaxText.training.start import with_named_model  # loads Orbax

    config = with_named_model(config)
  return config, target


def compile_ahead(config: Config) -> None:
  config, target = config_and_target(config)
  if config.planning.auto_parallelism:
    config = offers.configured(config, offers.best_overrides(config, target))
  plan = make_plan(config, target)
  account = Account(plan)
  with account.reporting():
    account.review(show_table=config.mesh.debug_sharding)
    if config.compile.skip_compile:
      _skip(plan, account)
  if not config.compile.skip_compile:
    with account.reporting():  # the first reports are there even if the compiler ends this process
      (_estimate if _can_only_estimate(plan) else _compile)(plan, account)
  log(f"Findings: {some(finding.kind.replace('_', ' ') for finding in account.findings) or 'none'}.")
  if config.mesh.sharding_report:
    log(f"The report is in {' and '.join(config.mesh.sharding_report)}.")
