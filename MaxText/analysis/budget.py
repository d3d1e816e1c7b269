"""What a plan comes to over a whole run: steps, days, chip-hours and cost."""

from MaxText.analysis.search import Search
from MaxText.sharding.report_schema import Proposal
from MaxText.training.setup.devices import DeviceSet

NOT_COUNTED = (
  "The days count training steps alone, and every token of a row: not compiling, restarts, evaluation, saves, "
  "waiting for data, or the further steps that padding in rows takes."
)
SECONDS_A_DAY = 86_400


def chips_in(target: DeviceSet) -> int:
  """What is paid for. JAX sees two devices in a tpu7x chip, and one in any other, though v4 and v5p have two cores."""
  has_halves = target.chip is not None and target.chip.name == "tpu7x"
  return target.devices // 2 if has_halves else target.devices


def with_budget(plan: Proposal, search: Search, price: float | None) -> Proposal:
  """The plan with its speed, and with as much of a budget as the keys ask for. `price` is for one chip and hour."""
  keys = search.config.planning
  chips = chips_in(search.target)
  rows = search.choices.global_batch
  tokens_a_step = rows * search.base.sequences_per_row * search.config.data.max_target_length
  fields: dict[str, object] = {
    "chips": chips,
    "global_batch": rows,
    "tokens_per_second": tokens_a_step / plan.step_seconds,
  }
  if not keys.plan_tokens:
    return plan.model_copy(update=fields)

  steps = -(-keys.plan_tokens // tokens_a_step)
  fields["steps"] = steps
  rates = {"days": steps / SECONDS_A_DAY, "chip_hours": steps * chips / 3600}  # for each second of a step
  if price:
    fields["price"] = price
    rates["cost"] = price * rates["chip_hours"]

  assert plan.step_seconds_range
  fastest, slowest = plan.step_seconds_range
  for name, rate in rates.items():
    fields[name] = rate * plan.step_seconds
    fields[f"{name}_range"] = (rate * fastest, rate * slowest)
  if keys.plan_deadline_days:
    fields["meets_deadline"] = rates["days"] * plan.step_seconds <= keys.plan_deadline_days
    fields["slow_end_meets_deadline"] = rates["days"] * slowest <= keys.plan_deadline_days
  return plan.model_copy(update=fields)
