"""Local folders and those of a bucket or the hub, behind one interface that hides no error.

fsspec's own `exists`, `isdir`, `walk` and `glob` take an outage for a missing file, and `glob` has no literal brackets.
"""

import abc
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from MaxText.data.sources.files import File, local_file
from MaxText.system import storage

_VERSION_MARKS = ("generation", "blob_id", "etag", "ETag", "mtime", "created")


@dataclass(frozen=True)
class Node:
  url: str
  is_folder: bool
  details: dict[str, Any] = field(default_factory=dict, compare=False)  # fsspec's

  @property
  def name(self) -> str:
    return self.url.rpartition("/")[2]


class Tree(abc.ABC):
  """Lists each folder at most once."""

  def __init__(self) -> None:
    self._listed: dict[str, dict[str, Node]] = {}

  @abc.abstractmethod
  def _look_up(self, url: str) -> Node | None: ...

  @abc.abstractmethod
  def _list(self, folder: Node) -> list[Node]: ...

  @abc.abstractmethod
  def file(self, node: Node, kind: str) -> File: ...

  def real(self, url: str) -> str:
    """The path without links."""
    return url

  def list_below(self, folder: Node) -> None:  # noqa: B027
    """Says that the folders below this one will be listed too."""

  def node(self, url: str) -> Node | None:
    """None if there is nothing of this name."""
    parent, _, name = url.rpartition("/")
    if parent in self._listed and name not in ("", ".", ".."):
      return self._listed[parent].get(name)
    return self._look_up(url)

  def children(self, folder: Node) -> dict[str, Node]:
    if folder.url not in self._listed:
      self._listed[folder.url] = {node.name: node for node in self._list(folder)}
    return self._listed[folder.url]

  def read(self, node: Node) -> bytes:
    with self.file(node, "").open() as raw:
      return raw.read()


class LocalTree(Tree):
  def _look_up(self, url: str) -> Node | None:
    try:
      os.lstat(url)
    except (FileNotFoundError, NotADirectoryError):
      return None
    return Node(str(Path(url)), os.path.isdir(url))

  def _list(self, folder: Node) -> list[Node]:
    return [Node(str(path), os.path.isdir(path)) for path in Path(folder.url).iterdir()]

  def file(self, node: Node, kind: str) -> File:
    return local_file(node.url, kind)

  def real(self, url: str) -> str:
    return os.path.realpath(url)


class RemoteTree(Tree):
  def __init__(self, url: str, options: dict[str, Any]) -> None:
    super().__init__()
    self._system = storage.file_system(url, **options)
    self._scheme = url.partition("://")[0]

  def _node(self, details: dict[str, Any]) -> Node:
    name = details["name"].rpartition("://")[2]
    # A bucket's console marks a folder with an empty object whose name ends in a slash.
    is_folder = details["type"] == "directory" or name.endswith("/")
    return Node(f"{self._scheme}://{name.rstrip('/')}", is_folder, details)

  def _look_up(self, url: str) -> Node | None:
    try:
      return self._node(self._system.info(url))
    except FileNotFoundError as error:
      if type(error.__cause__).__module__.startswith("huggingface_hub"):  # the whole repository is missing or gated
        raise
      return None

  def _list(self, folder: Node) -> list[Node]:
    nodes = map(self._node, self._system.ls(folder.url, detail=True))
    return [node for node in nodes if node.url != folder.url]

  def list_below(self, folder: Node) -> None:
    """Buckets and the hub list a whole tree in a few requests, where a walk would take one for each folder."""
    from fsspec import AbstractFileSystem

    if type(self._system).find is AbstractFileSystem.find:  # a walk that passes over errors
      return
    if all(node.url in self._listed for node in self.children(folder).values() if node.is_folder):
      return

    for node in map(self._node, self._system.find(folder.url, detail=True).values()):
      if node.is_folder:
        self._listed.setdefault(node.url, {})
      while node.url.startswith(f"{folder.url}/"):
        parent = node.url.rpartition("/")[0]
        self._listed.setdefault(parent, {}).setdefault(node.name, node)
        node = Node(parent, is_folder=True)

  def file(self, node: Node, kind: str) -> File:
    version = next((str(node.details[mark]) for mark in _VERSION_MARKS if node.details.get(mark)), "")
    return File(url=node.url, size=node.details["size"], version=version, format=kind, system=self._system)


def tree_of(url: str, options: dict[str, Any]) -> Tree:
  """The tree that holds a path. The options are those of its fsspec file system."""
  return RemoteTree(url, options) if storage.is_remote(url) else LocalTree()
