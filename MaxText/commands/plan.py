"""The `plan` command."""

import json
from collections.abc import Sequence

from MaxText.analysis import offers
from MaxText.analysis.compiled import collectives_of
from MaxText.analysis.report import terminal
from MaxText.analysis.report.builder import ReportBuilder
from MaxText.analysis.search import Candidate, Search, best_of_each_mesh
from MaxText.commands.compile import config_and_target
from MaxText.commands.reporting import compile_step
from MaxText.config import Config
from MaxText.sharding.report_schema import Proposal
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.log import log
from MaxText.training.compile import compiler, memory
from MaxText.training.setup.run_spec import RunSpec, make_context, make_run_spec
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


def rank_plans(config: Config) -> None:
  config, target = config_and_target(config)
  keys = config.planning
  search = Search(config, target)
  found = search.run()
  offers.log_search(search)
  proposals = {candidate: offers.proposal(candidate) for candidate in found}

  def spec_of(candidate: Candidate) -> RunSpec:
    like = search.base if search.config.model == config.model else None  # the search may have scanned the layers
    return make_run_spec(offers.configured(config, candidate.overrides), target, like)

  def leaders() -> list[Candidate]:
    """The best plan of each mesh. One whose best has failed comes back with its next, which keeps less."""
    return best_of_each_mesh([candidate for candidate in found if proposals[candidate].fits])

  for index, candidate in enumerate(leaders()[: keys.verify], 1):
    log(f"Compiling plan {index}, {terminal.pasteable(proposals[candidate].overrides)}")
    proposals[candidate] = _verified(spec_of(candidate), proposals[candidate])

  best = leaders()[: max(keys.plan_count, keys.verify)]
  if best:
    log("\n".join(["", *terminal.proposals([proposals[candidate] for candidate in best], target.memory_bytes)]))
  _write_list(config, [proposals[candidate] for candidate in best])

  if config.mesh.sharding_report:
    builder = ReportBuilder(spec_of((best or found)[0]))
    builder.plans = [proposals[candidate] for candidate in dict.fromkeys([*best, *found])]
    builder.notes.append(f"The rest of this report is of the {'first' if best else 'leanest'} plan.")
    builder.write(config.mesh.sharding_report)
    log(f"The report is in {' and '.join(config.mesh.sharding_report)}.")

  if not best and found[0].fits:
    raise UsageError(
      "The compiler dropped every plan that was estimated to fit. Use more devices, or shorter sequences."
    )
  if not best:
    raise offers.nothing_fits(search)
