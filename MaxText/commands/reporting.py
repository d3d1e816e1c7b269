"""What `train` asks of `analysis`: a review before any heavy work, and a report on the compiled step."""

import jax

from MaxText.analysis.report.builder import ReportBuilder
from MaxText.config.paths import REPORTS, fills_run_folder, run_folder
from MaxText.system import storage
from MaxText.system.errors import UsageError, first_line
from MaxText.system.log import warn
from MaxText.training.compile import compiler, memory, step_file
from MaxText.training.setup.run_spec import RunSpec, refuse_unusable_axes
from MaxText.training.step import StepFunctions


def review(spec: RunSpec) -> ReportBuilder:
  config = spec.config
  builder = ReportBuilder(spec)
  with builder.reporting():
    builder.review(config.mesh.debug_sharding)
    refuse_unusable_axes(builder.spec)
    if shortfall := memory.state_shortfall(builder.spec):
      raise UsageError(shortfall)
  return builder


def compile_and_report(steps: StepFunctions, builder: ReportBuilder) -> jax.stages.Compiled:
  config = steps.config
  folder = run_folder(config)
  try:
    with builder.reporting():
      if config.compile.compiled_trainstep_file:
        executable = step_file.load(steps)
      else:
        executable = compiler.compile_train_step(steps, str(folder))
      try:
        builder.add_step(executable, steps)
      except Exception as error:  # a compiler's text that cannot be read must not cost a run
        warn(f"cannot describe the compiled step: {first_line(error)}")
      memory.refuse_oversized(executable.compiled, steps.spec)
  finally:
    if fills_run_folder(config) or not storage.is_remote(folder):
      try:
        builder.write([f"{folder}/{name}" for name in REPORTS])
      except UsageError as refusal:
        warn(str(refusal).removesuffix(" Name another file."))
  return executable.compiled
