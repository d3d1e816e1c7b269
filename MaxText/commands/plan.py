"""The `plan` command."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Sequence

from MaxText.analysis import offers
from MaxText.analysis.budget import NOT_COUNTED
from MaxText.analysis.compiled import collectives_of
from MaxText.analysis.contrast import why_first
from MaxText.analysis.deadline import Answer, Sizing
from MaxText.analysis.report import terminal
from MaxText.analysis.report.builder import ReportBuilder
from MaxText.analysis.search import Candidate, best_of_each_mesh
from MaxText.analysis.sizes import comes_in_sizes, smallest_that_fits_the_batch
from MaxText.analysis.survey import Question, Survey, configured_name
from MaxText.commands.compile import config_and_target, with_checkpoints_model
from MaxText.commands.reporting import compile_step
from MaxText.config import Config
from MaxText.sharding.report_schema import Proposal, TopologyRow
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.log import log, log_progress
from MaxText.training.compile import compiler, memory
from MaxText.training.setup.context import make_context
from MaxText.training.setup.devices import DeviceSet, use_platform
from MaxText.training.setup.run_spec import RunSpec, make_run_spec
from MaxText.training.step import StepFunctions


def _verified(spec: RunSpec, proposal: Proposal) -> Proposal:
  """The proposal with the compiler's peak and collectives beside the estimates, and with its verdict."""
  steps = StepFunctions(spec, make_context(spec))
  compiler.use_cache(spec.config, spec.target.platform, is_absent=bool(spec.config.compile.compile_topology))
  try:
    executable = compile_step(steps)
    memory.refuse_oversized(executable.compiled, spec)
  except memory.OutOfMemory as error:
    log(f"Dropped. {error.problem}")
    return proposal.model_copy(update={"fits": False, "compiled_peak_bytes": error.needed})

  collectives = collectives_of(executable.compiled, steps)
  return proposal.model_copy(
    update={
      "compiled_peak_bytes": executable.peak_bytes(spec.target.platform),
      "compiled_collective_bytes": sum(item.bytes * item.count for item in collectives),
    }
  )


def _write_list(config: Config, proposals: Sequence[Proposal]) -> None:
  if path := config.planning.plan_file:
    text = json.dumps([proposal.model_dump(exclude_none=True) for proposal in proposals], indent=1)
    storage.write_output(path, text.encode(), config.cite("plan_file"))


def _spec_of(question: Question, candidate: Candidate) -> RunSpec:
  search = question.search
  like = search.base if search.config.model == question.config.model else None  # the search may have scanned the layers
  return make_run_spec(offers.configured(question.config, candidate.overrides), search.target, like)


def _write_report(
  question: Question, plans: dict[Candidate, Proposal], rows: Sequence[TopologyRow], conclusions: Sequence[str]
) -> None:
  """The report of the first of the `plans`, which are those of the question's topology."""
  paths = question.config.mesh.sharding_report
  if not paths:
    return
  candidate, first = next(iter(plans.items()))
  builder = ReportBuilder(_spec_of(question, candidate))
  builder.plans = list(plans.values())
  builder.topologies = list(rows)
  builder.conclusions = list(conclusions)
  place = f" on {question.name}" if rows else ""
  builder.notes.append(f"The rest of this report is of the {'first' if first.fits else 'leanest'} plan{place}.")
  builder.write(paths)
  log(f"The report is in {' and '.join(paths)}.")


def _log_paragraph(lines: Sequence[str]) -> None:
  if lines:
    log("\n".join(["", *lines]))


def _terms(config: Config) -> list[str]:
  """What the budgets are for, and what they leave out."""
  keys = config.planning
  if not keys.plan_tokens:
    return []
  priced = f", at {keys.plan_price[0]:,g} for each chip and hour" if len(keys.plan_price) == 1 else ""
  return [f"Budgets are for {keys.plan_tokens:,} tokens{priced}.", NOT_COUNTED]


def _list_plans(question: Question, rows: Sequence[TopologyRow] = (), answers: Sequence[str] = ()) -> bool:
  """Logs and writes the best plans on one topology, and says whether there are any."""
  config = question.config
  keys = config.planning
  price = next(iter(keys.plan_price), None)
  found = question.found
  offers.log_search(question.search)
  proposals = {candidate: question.proposal(candidate, price) for candidate in found}

  def leaders() -> list[Candidate]:
    """The best plan of each mesh. One whose best has failed comes back with its next, which keeps less."""
    return best_of_each_mesh([candidate for candidate in found if proposals[candidate].fits])

  for index, candidate in enumerate(leaders()[: keys.verify], 1):
    log(f"Compiling plan {index}, {terminal.pasteable(proposals[candidate].overrides)}")
    proposals[candidate] = _verified(_spec_of(question, candidate), proposals[candidate])

  best = leaders()[: max(keys.plan_count, keys.verify)]
  listed = [proposals[candidate] for candidate in best]
  contrast = [why_first(*best[:2])] if len(best) > 1 else []
  conclusions = [*contrast, *answers, *_terms(config)] if best else []
  _log_paragraph(list(terminal.proposals(listed, question.search.target.memory_bytes)))
  _log_paragraph(conclusions)

  _write_list(config, listed)
  _write_report(question, {candidate: proposals[candidate] for candidate in [*best, *found]}, rows, conclusions)
  return bool(best)


def _on_one_topology(config: Config) -> None:
  config, target = config_and_target(config)
  survey = Survey(config)
  question = survey.question(configured_name(config), target)
  if _list_plans(question):
    return
  if question.best.fits:
    raise UsageError(
      "The compiler dropped every plan that was estimated to fit. Use more devices, or shorter sequences."
    )
  larger = smallest_that_fits_the_batch(survey, question) if config.planning.plan_global_batch else None
  raise offers.nothing_fits(question.search, larger)


def _log_table(config: Config, rows: Sequence[TopologyRow]) -> None:
  if batch := config.planning.plan_global_batch:
    kept = f"the global batch stays {batch:,}"
  else:
    per_device = config.run.per_device_batch_size * config.run.gradient_accumulation_steps
    kept = f"each device's batch stays {per_device:g}; plan_global_batch would fix the global one"
  log(f"The best plan on each topology, by estimate. Rows have {config.data.max_target_length:,} tokens, and {kept}.")
  _log_paragraph(list(terminal.topologies(rows)))


def _write_comparison(survey: Survey, rows: Sequence[TopologyRow], conclusions: Sequence[str]) -> None:
  """The report, whose other parts are of the first topology that has a plan, or else of one that has a layout."""
  searched = [row for row in rows if row.name in survey.answered]
  if searched and survey.config.mesh.sharding_report:
    row = min(searched, key=lambda row: row.plan is None)
    question = survey.answered[row.name]
    price = row.plan.price if row.plan else None
    plans = {candidate: question.proposal(candidate, price) for candidate in question.found}
    _write_report(question, plans, rows, conclusions)


def _for_a_deadline(config: Config) -> None:
  config, target = config_and_target(config)
  if not comes_in_sizes(target):
    raise UsageError(
      f"{config.cite('plan_deadline_days')} needs a known chip, and {config.cite('compile_topology')} has none. "
      "Name TPUs or GPUs, such as v5p-128."
    )
  survey = Survey(config)
  sizing = Sizing(survey, [(configured_name(config), target)])
  with log_progress("Searching"):
    answer = sizing.answer()
  rows = [survey.row(size.name, next(iter(config.planning.plan_price), None)) for size in sorted(sizing.tried)]
  _log_table(config, rows)

  if not answer.is_met:
    _write_list(config, [])
    _write_comparison(survey, rows, [*answer.lines, *_terms(config)])
    raise UsageError("\n".join(answer.lines))
  log("")
  _list_plans(survey.answered[answer.name], rows, answer.lines)


def _refuse_one_file_for_several_chips(survey: Survey, names: Sequence[str]) -> None:
  chips = {target.chip.name for target in map(survey.target, names) if target and target.chip}
  if survey.config.compile.chip_file and len(chips) > 1:
    raise UsageError(
      f"{survey.config.cite('chip_file')} describes one chip, and plan_topologies has {' and '.join(sorted(chips))}. "
      "Compare sizes of one chip, or remove the file."
    )


def _answers_by_chip(survey: Survey, names: Sequence[str]) -> dict[str, Answer]:
  """The answer to the deadline for each chip, under the first name that has that chip."""
  named: dict[str, list[tuple[str, DeviceSet]]] = defaultdict(list)
  for name in names:
    target = survey.target(name)
    if target and target.chip and comes_in_sizes(target):
      named[target.chip.name].append((name, target))

  answers = {}
  for topologies in named.values():
    with contextlib.suppress(UsageError):  # no search can be set up for this chip, and its rows say why
      answers[topologies[0][0]] = Sizing(survey, topologies).answer()
  return answers


def _compared(survey: Survey) -> tuple[list[TopologyRow], list[str]]:
  """A row for each of plan_topologies, and one for each chip's answer to the deadline; and those answers in words."""
  keys = survey.config.planning
  names = keys.plan_topologies
  _refuse_one_file_for_several_chips(survey, names)
  prices = keys.plan_price if len(keys.plan_price) > 1 else [next(iter(keys.plan_price), None)] * len(names)
  rows = [survey.row(name, price) for name, price in zip(names, prices)]

  answers = _answers_by_chip(survey, names) if keys.plan_deadline_days else {}
  for first, answer in answers.items():
    found = dict.fromkeys(filter(None, (answer.name, answer.safe_name))) if answer.is_met else {}
    rows += [survey.row(name, prices[names.index(first)]) for name in found if name not in names]
  return rows, [line for answer in answers.values() for line in answer.lines]


def _on_several_topologies(config: Config) -> None:
  use_platform("cpu")  # reading a checkpoint may start JAX
  survey = Survey(with_checkpoints_model(config))
  with log_progress("Searching"):
    rows, verdicts = _compared(survey)
  plans = [row.plan for row in rows if row.plan]
  is_late = all(plan.meets_deadline is False for plan in plans)
  conclusions = [*verdicts, *_terms(config)] if plans else []
  if survey.answered:
    offers.log_caveats(next(iter(survey.answered.values())).search)
  _log_table(config, rows)
  _log_paragraph(list(terminal.words_to_paste(rows)))
  _log_paragraph([] if is_late else conclusions)  # the error has them
  _write_list(config, plans)
  _write_comparison(survey, rows, conclusions)

  if not plans:
    problems = [f"{row.name}: {row.problem}" for row in rows]
    raise UsageError("\n".join([f"None of {config.cite('plan_topologies')} has a plan.", *problems]))
  if is_late:
    raise UsageError("\n".join(verdicts) or f"No topology meets {config.cite('plan_deadline_days')}.")


def rank_plans(config: Config) -> None:
  if config.planning.plan_topologies:
    _on_several_topologies(config)
  elif config.planning.plan_deadline_days:
    _for_a_deadline(config)
  else:
    _on_one_topology(config)
