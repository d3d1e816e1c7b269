"""Searches one model on any number of topologies, tracing it once."""

import functools
import re
from dataclasses import dataclass

from MaxText.analysis import offers
from MaxText.analysis.budget import chips_in, with_budget
from MaxText.analysis.search import Candidate, Search
from MaxText.analysis.search_space import Overrides
from MaxText.config import Config
from MaxText.config.loader import to_arguments, with_settings
from MaxText.sharding.report_schema import Proposal, TopologyRow
from MaxText.system.errors import UsageError, first_line
from MaxText.training.setup.devices import DeviceSet
from MaxText.training.setup.run_spec import RunSpec
from MaxText.training.setup.topology import topology_devices


def sliced(name: str, slices: int) -> str:
  """How plan_topologies writes so many slices of a topology, such as 2xv6e-256."""
  return f"{slices}x{name}" if slices > 1 else name


def configured_name(config: Config) -> str:
  """`compile_topology` with its slices. Empty for the devices of this host."""
  keys = config.compile
  return keys.compile_topology and sliced(keys.compile_topology, keys.compile_topology_num_slices)


@dataclass(frozen=True)
class Question:
  """The command line, put to one topology."""

  name: str
  config: Config
  settings: Overrides  # by which `config` differs from the command line
  search: Search

  @functools.cached_property
  def found(self) -> list[Candidate]:
    """Runs the search, which raises if the topology has no layout."""
    try:
      return self.search.run()
    except UsageError as error:
      if not self.config.planning.plan_global_batch:
        raise
      raise UsageError(str(error).replace("raise per_device_batch_size", "change plan_global_batch")) from None

  @property
  def best(self) -> Candidate:
    """The leanest, if none fits."""
    return self.found[0]

  def proposal(self, candidate: Candidate, price: float | None = None) -> Proposal:
    words = to_arguments(self.settings | candidate.overrides)
    plan = offers.proposal(candidate).model_copy(update={"overrides": words, "topology": self.name or None})
    return with_budget(plan, self.search, price)


class Survey:
  """Topologies are named as in plan_topologies. Each is searched once, however often it is asked for."""

  def __init__(self, config: Config) -> None:
    self.config = config
    self.answered: dict[str, Question] = {}  # those that have plans, whether or not any fits
    self.refusals: dict[str, str] = {}
    self._like: RunSpec | None = None

  def _naming(self, name: str) -> Overrides:
    """The keys that turn the command line to this topology."""
    if name == configured_name(self.config) and not self.config.planning.plan_topologies:
      return {}
    match = re.fullmatch(r"([1-9]\d{0,5})x(.+)", name)
    slices = int(match[1]) if match else 1
    settings: Overrides = {"compile_topology": match[2] if match else name}
    if slices != self.config.compile.compile_topology_num_slices:
      settings["compile_topology_num_slices"] = slices
    return settings

  def target(self, name: str) -> DeviceSet | None:
    """None for a name that is refused."""
    try:
      return topology_devices(with_settings(self.config, self._naming(name), "compared by the planner"))
    except UsageError as error:
      self.refusals[name] = first_line(error).removeprefix(f"{name} ")  # its row has the name
      return None

  def question(self, name: str, target: DeviceSet) -> Question:
    """Prepares a search without running it."""
    settings = self._naming(name)
    config = with_settings(self.config, settings, "compared by the planner")
    if rows := config.planning.plan_global_batch:
      batch = {"per_device_batch_size": rows / target.devices / config.run.gradient_accumulation_steps}
      config = with_settings(config, batch, "from plan_global_batch")
      settings |= batch

    search = Search(config, target, like=self._like)
    self._like = search.base
    return Question(name, config, settings, search)

  def row(self, name: str, price: float | None = None) -> TopologyRow:
    """The topology's best plan, or why it has none."""
    target = self.target(name)
    if target and name not in self.answered and name not in self.refusals:
      self._answer(name, target)

    chips = chips_in(target) if target else None
    if name in self.refusals:
      return TopologyRow(name=name, chips=chips, problem=self.refusals[name])
    question = self.answered[name]
    if not question.best.fits:
      return TopologyRow(name=name, chips=chips, problem=offers.shortfall(question.search))
    return TopologyRow(name=name, chips=chips, plan=question.proposal(question.best, price))

  def _answer(self, name: str, target: DeviceSet) -> None:
    try:
      question = self.question(name, target)
      _ = question.found
    except UsageError as error:
      self.refusals[name] = first_line(error)
    else:
      self.answered[name] = question
