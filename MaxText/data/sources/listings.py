"""Remembers what a hub or bucket answered, so that a run whose tokens are in the cache outlasts an outage."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from MaxText.data.sources.files import File, Outage, reading
from MaxText.system import storage
from MaxText.system.log import log_progress, warn

VERSION = 1
# The hub's client lists without a timeout, and gcsfs makes six tries of up to a minute each.
PATIENCE_SECONDS = 20.0
SECONDS_PER_FILE = 0.005
SECONDS_WITHOUT_LISTING = 900.0


def _within(seconds: float, cited: str, ask: Callable[[], Any]) -> Any:
  """The answer, if it comes in time. A request cannot be cancelled, so its thread must not hold up the exit."""
  answer: Future[Any] = Future()

  def work() -> None:
    try:
      answer.set_result(ask())
    except BaseException as error:
      answer.set_exception(error)

  threading.Thread(target=work, name="listing", daemon=True).start()
  with log_progress(f"Listing {cited}"):
    if not wait([answer], seconds).done:
      raise Outage(cited, storage.SLOW)
  return answer.result()


def _checksum(value: object) -> str:
  return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _recall(url: str) -> list[Any] | None:
  with contextlib.suppress(Exception):  # it is missing or damaged, or its bucket is down as well
    stored = json.loads(storage.read_bytes(url))
    if stored["version"] == VERSION and stored["checksum"] == _checksum(stored["items"]):
      return stored["items"]
  return None


def remembered(folder: str, question: object, cited: str, ask: Callable[[], list[Any]]) -> list[Any]:
  """What `ask` answers, in JSON's values. In an outage, its last answer to this question, kept in `folder`."""
  url = f"{folder.rstrip('/')}/listings/{_checksum(question)}.listing"
  earlier = _recall(url)
  seconds = SECONDS_WITHOUT_LISTING if earlier is None else PATIENCE_SECONDS + SECONDS_PER_FILE * len(earlier)
  try:
    items = _within(seconds, cited, ask)
  except Outage as outage:
    if earlier is None:
      raise
    warn(f"cannot list {cited}: {outage.trouble}. Going on with it as it was last seen, from the cache in {folder}.")
    return earlier

  if items != earlier:
    # A cache that cannot be written only leaves the next outage unprovided for.
    with contextlib.suppress(Exception), storage.replacing(url) as file:
      file.write(json.dumps({"version": VERSION, "checksum": _checksum(items), "items": items}).encode())
  return items


def _stored(file: File) -> list[Any]:
  return [file.url, file.size, file.version, file.format, file.index and _stored(file.index)]


def _restored(item: list[Any], system: Any) -> File:
  url, size, version, kind, index = item
  return File(url=url, size=size, version=version, format=kind, system=system, index=index and _restored(index, system))


def remembered_files(
  folder: str, url: str, question: object, cited: str, find: Callable[[], list[File]], **options: Any
) -> list[File]:
  """The files that `find` finds at `url`. `question` is all else that decides which they are."""
  if not storage.is_remote(url):
    return find()

  items = remembered(folder, [url, question], cited, lambda: list(map(_stored, find())))
  with reading(cited):
    system = storage.file_system(url, **options)
  return [_restored(item, system) for item in items]
