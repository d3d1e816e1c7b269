"""The `plan` command."""

import json
from collections.abc import Sequence

from MaxText import storage
from MaxText.aot.run import config_and_target
from MaxText.config import Config
from MaxText.explain.account import Account
from MaxText.explain.compiled import collectives_of
from MaxText.messages import Refusal, first_line, log
from MaxText.planner import offers
from MaxText.planner.search import Candidate, Search, best_of_each_mesh
from MaxText.program import compiling, memory
from MaxText.program.plan import Plan, make_env, make_plan
from MaxText.program.step import Steps
from MaxText.report import terminal
from MaxText.report.schema import Proposal


def _verified(plan: Plan, proposal: Proposal) -> Proposal:
  steps = Steps(plan, make_env(plan))
  compiling.use_cache(plan.config, plan.target.platform, is_absent=bool(plan.config.compile.compile_topology))
  try:
    executable = compiling.compile_train_step(steps)
    memory.refuse_oversized(compiled := executable.compiled, plan)
  except memory.OutOfMemory as error:
    log(f"Dropped. {first_line(error)}")
    return proposal.model_copy(update={"fits": False, "compiled_peak_bytes": error.needed})
  return proposal.model_copy(
    update={
      "compiled_peak_bytes": executable.peak_bytes(plan.target.platform),
      "compiled_collective_bytes": sum(item.bytes * item.count for item in collectives_of(compiled, steps)),
    }
  )


def _write_list(config: Config, proposals: Sequence[Proposal]) -> None:
  if path := config.planning.plan_file:
    try:
      with storage.replacing(storage.absolute(path)) as file:
        file.write(json.dumps([one.model_dump(exclude_none=True) for one in proposals], indent=1).encode())
    except Exception as error:  # a bucket's errors have many types
      raise Refusal(f"Cannot write {config.cite('plan_file')}: {storage.reason(error)}. Name another file.") from None


def rank_plans(config: Config) -> None:
  config, target = config_and_target(config)
  search, keys = Search(config, target), config.planning
  found = search.run()
  offers.log_search(search)
  proposals = {candidate: offers.proposal(candidate) for candidate in found}

  def planned(candidate: Candidate) -> Plan:
    like = search.base if config.model.scan_layers else None
    return make_plan(offers.configured(config, candidate.overrides), target, like)

  # A mesh whose best plan fails comes back with its next one, which keeps less.
  def leaders() -> list[Candidate]:
    return best_of_each_mesh([candidate for candidate in found if proposals[candidate].fits])

  for index, candidate in enumerate(leaders()[: keys.verify], 1):
    log(f"Compiling plan {index}, {terminal.pasteable(proposals[candidate].overrides)}")
    proposals[candidate] = _verified(planned(candidate), proposals[candidate])
  best = leaders()[: max(keys.plan_count, keys.verify)]
  if best:
    log("\n".join(["", *terminal.proposals([proposals[candidate] for candidate in best], target.memory_bytes)]))
  _write_list(config, [proposals[candidate] for candidate in best])
  if config.mesh.sharding_report:
    account = Account(planned((best or found)[0]))
    account.plans = [proposals[candidate] for candidate in dict.fromkeys([*best, *found])]
    account.notes.append(f"The rest of this report is of the {'first' if best else 'leanest'} plan.")
    account.write(config.mesh.sharding_report)
    log(f"The report is in {' and '.join(config.mesh.sharding_report)}.")
  if not best:
    dropped = Refusal("The compiler dropped every plan that was estimated to fit. Use more devices, or shorter rows.")
    raise dropped if found[0].fits else offers.nothing_fits(search)
