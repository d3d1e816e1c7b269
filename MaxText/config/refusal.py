"""How a config is checked beyond its first problem, without blaming a key for what another has caused."""

import contextlib
import re
from collections.abc import Iterable, Iterator

from MaxText.config.parsing import BadValues
from MaxText.config.schema import Config
from MaxText.system.errors import OutOfReach, UsageError
from MaxText.system.problems import Problems, SeveralProblems

_KEY = re.compile(r"[a-z][\w.]*(?==)|\b[a-z][a-z\d.]*_[\w.]*\w")


class Refusal(SeveralProblems):
  """All of a config's problems. It has the `config` if they leave the model and the mesh as they were meant."""

  def __init__(self, problems: Problems, config: Config | None = None) -> None:
    super().__init__(problems.messages)
    self.config = config


class ConfigProblems(Problems):
  def __init__(self) -> None:
    super().__init__()
    self.bad: set[str] = set()  # keys whose values are refused, and are read as if they were left out
    self.unknown: set[str] = set()  # keys that a file or a preset which cannot be read might have set
    self.has_lost_the_model = False
    self.out_of_reach: list[str] = []  # what a dry run would have to fetch

  @property
  def doubted(self) -> set[str]:
    return self.bad | self.unknown

  @contextlib.contextmanager
  def doubting(self, keys: Iterable[str]) -> Iterator[None]:
    """As `noting`, for a block that reads what may set these keys."""
    try:
      yield
    except UsageError as error:
      self.add(str(error))
      self.unknown.update(keys)

  @contextlib.contextmanager
  def losing_the_model(self, keys: Iterable[str]) -> Iterator[None]:
    """As `doubting`, for a block that reads a model's keys. It is no problem if they are out of a dry run's reach."""
    try:
      yield
    except BadValues:
      raise
    except UsageError as error:
      self.has_lost_the_model = True
      self.unknown.update(keys)
      if isinstance(error, OutOfReach):
        self.out_of_reach.append(str(error))
      else:
        self.add(str(error))

  def add_certain(self, messages: Iterable[str]) -> None:
    """Adds those that name no key whose value is in doubt."""
    self.add(*(message for message in messages if self.doubted.isdisjoint(_KEY.findall(message))))
