"""What `train` asks of `analysis`: a review before any heavy work, and a report on the compiled step."""

from MaxText.analysis.remedies.memory import policies_that_may_fit
from MaxText.analysis.report.builder import ReportBuilder
from MaxText.config import Config
from MaxText.config.paths import REPORTS, keeps_reports, run_folder
from MaxText.config.recipes.regularization import dropout_rates
from MaxText.config.unused import warn_of_keys_that_a_class_ignores
from MaxText.model import own
from MaxText.system import garbage
from MaxText.system.errors import UsageError, first_line
from MaxText.system.log import warn
from MaxText.training.compile import compiler, memory, step_file
from MaxText.training.setup.context import refuse_unusable_axes
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.step import StepFunctions


def warn_of_ignored_model_keys(config: Config) -> None:
  """What a user's class reads is known only once it is imported, which `config` does not do."""
  if config.model.model_class:
    warn_of_keys_that_a_class_ignores(config, own.keys_read_by_class(config.for_model))


def review(spec: RunSpec) -> ReportBuilder:
  """Logs the table and the findings, and refuses a run that cannot work."""
  warn_of_ignored_model_keys(spec.config)
  if dropout_rates(spec.config)[0]:
    own.warn_of_a_block_without_dropout(spec.model, spec.config.for_model)
  builder = ReportBuilder(spec)
  with builder.reporting():
    builder.review(spec.config.mesh.debug_sharding)
    refuse_unusable_axes(spec)
    memory.refuse_oversized_state(spec)
  return builder


def compile_step(steps: StepFunctions, folder: str = "") -> compiler.Executable:
  """With remat_policy=auto, an estimate passes over the policies that cannot fit, and the compiler judges the rest."""
  if steps.config.remat.remat_policy != "auto":
    return compiler.compile_train_step(steps, folder)
  policies = policies_that_may_fit(memory.with_least_capacity(steps.spec))
  return compiler.compile_train_step(steps, folder, policies)


@garbage.collected_seldom()
def compile_and_report(steps: StepFunctions, builder: ReportBuilder) -> compiler.Executable:
  """Compiles or loads the training step, and leaves the reports in the run's folder whatever the outcome."""
  config = steps.config
  folder = run_folder(config)
  try:
    with builder.reporting():
      is_saved = bool(config.compile.compiled_trainstep_file)
      executable = step_file.load(steps) if is_saved else compile_step(steps, str(folder))
      try:
        builder.add_step(executable, steps)
      except Exception as error:  # a compiler's text that cannot be read must not cost a run
        warn(f"cannot describe the compiled step: {first_line(error)}")
      memory.refuse_oversized(executable.compiled, steps.spec)
  finally:
    if keeps_reports(config):
      try:
        builder.write([f"{folder}/{name}" for name in REPORTS], "sharding_report=PATH writes one elsewhere.")
      except UsageError as error:
        warn(str(error))
  return executable
