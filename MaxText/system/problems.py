"""Gathers all that stands in a command's way, so that one refusal can list it."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from MaxText.system.errors import UsageError


class SeveralProblems(UsageError):
  def __init__(self, messages: Sequence[str]) -> None:
    super().__init__("\n".join(messages))
    self.messages = messages


class Problems:
  """Each is a message that names a cause and its remedy."""

  def __init__(self, messages: Iterable[str] = ()) -> None:
    self.messages: list[str] = []
    self.add(*messages)

  def __bool__(self) -> bool:
    return bool(self.messages)

  def add(self, *messages: str) -> None:
    self.messages = list(dict.fromkeys([*self.messages, *messages]))

  @contextlib.contextmanager
  def noting(self) -> Iterator[None]:
    """A refusal within the block ends only the block."""
    try:
      yield
    except SeveralProblems as error:
      self.add(*error.messages)
    except UsageError as error:
      self.add(str(error))

  def refuse(self) -> None:
    """Raises them all as one error, if there are any."""
    if self.messages:
      raise SeveralProblems(self.messages)
