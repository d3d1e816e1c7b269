"""Finds the data files that a path or pattern names, each once, and keeps count of what it leaves out."""

import dataclasses
import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from MaxText.data.sources import left_out, names
from MaxText.data.sources.files import TOKEN_FORMATS, File, reading
from MaxText.data.sources.left_out import Why
from MaxText.data.sources.trees import Node, Tree, tree_of
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.phrases import abbreviate

_WILDCARD = re.compile(r"[*?[]")
_MAY_BE_MEANT = (Why.SIDE, Why.DOUBTFUL, Why.SPLIT)


def _in_order(url: str) -> list[str]:
  """The order of the files decides the rows, so it must never change."""
  return url.split("/")


def _format(name: str, fallback: str) -> str:
  """The format of a file that is named or matched. `fallback` is the one that the config states."""
  kind = names.format_of(name)
  if fallback == "lines" and kind in ("csv", "tsv"):
    return fallback
  # .bin says little, and arrayrecord is only grain_file_type's default.
  if kind == "flat" and fallback not in ("", "arrayrecord"):
    return fallback
  return kind or fallback


def _nearly_matches(name: str, part: str) -> bool:
  plain = re.sub(r"\.(gz|zstd?|xz|bz2|lz4|zip)\Z", "", name, flags=re.I)
  return fnmatch.fnmatchcase(plain.lower(), part.lower())


class Search:
  """The search for one source's files, in the tree that holds `url`.

  `outputs` are the real paths of what the command writes, and `splits` the names of the split to take from a
  DatasetDict, best first. `options` go to fsspec.
  """

  def __init__(self, url: str, cited: str, outputs: Collection[str], splits: Sequence[str], **options: Any) -> None:
    self.cited = cited
    with reading(cited):
      self.tree: Tree = tree_of(url, options)
    self._outputs = outputs
    self._splits = splits
    self._left_out: dict[str, Why] = {}
    self._not_data: dict[str, dict[str, Why]] = {}

  def leave_out(self, files: Iterable[File | Node], why: Why) -> None:
    for file in files:
      self._left_out[file.url] = why

  def _children(self, folder: Node) -> list[tuple[Node, Why | None]]:
    """Each with the reason not to read it, if there is one."""
    children = self.tree.children(folder)
    if folder.url not in self._not_data:
      self._not_data[folder.url] = left_out.not_data(self.tree, folder, self._outputs, self._splits)
    return [(children[name], self._not_data[folder.url].get(name)) for name in sorted(children)]

  def _may_list(self, folder: Node) -> bool:
    if storage.is_remote(folder.url) or os.access(folder.url, os.R_OK | os.X_OK):
      return True
    self.leave_out([folder], Why.FORBIDDEN)
    return False

  def _folders_from(self, folder: Node, seen: dict[str, str]) -> Iterator[Node]:
    """A folder and those below it. `seen` has the first path to each real folder."""
    real = self.tree.real(folder.url)
    if real in seen:
      self.leave_out([folder] if seen[real] != folder.url else [], Why.AGAIN)
      return
    seen[real] = folder.url
    if not self._may_list(folder):
      return

    self.tree.list_below(folder)
    yield folder
    for node, why in self._children(folder):
      if not node.is_folder:
        continue
      if why:
        self.leave_out([node], why)
      else:
        yield from self._folders_from(node, seen)

  def _files_below(self, folders: Iterable[Node]) -> Iterator[Node]:
    seen: dict[str, str] = {}
    for top in folders:
      for folder in self._folders_from(top, seen):
        for node, why in self._children(folder):
          if node.is_folder:
            continue
          if why or not names.format_of(node.name):
            self.leave_out([node], why or Why.UNKNOWN)
          else:
            yield node

  def _literal(self, folder: Node, part: str) -> Node | None:
    if "*" in part:  # seldom a name, so not worth a request of its own
      return self.tree.children(folder).get(part)
    return self.tree.node(f"{folder.url.rstrip('/')}/{part}")

  def _note_unmatched(self, node: Node, why: Why | None, part: str) -> None:
    """Remembers a data file that lies beside a pattern's matches."""
    if why or node.is_folder:
      return
    if _nearly_matches(node.name, part):
      self._left_out.setdefault(node.url, Why.NEARLY_MATCHED)
    elif names.format_of(node.name):
      self._left_out.setdefault(node.url, Why.UNMATCHED)

  def _step(self, folders: list[Node], part: str, is_last: bool) -> list[Node]:
    """What one part of a pattern matches in these folders. A name that exists is no pattern."""
    found = []
    passed: dict[Node, Why] = {}
    for folder in folders:
      if "*" in part and not self._may_list(folder):
        continue
      if node := self._literal(folder, part):
        found.append(node)
        continue
      if not _WILDCARD.search(part):
        continue

      for node, why in self._children(folder):
        if not (is_last or node.is_folder):
          continue
        if not fnmatch.fnmatchcase(node.name, part):
          self._note_unmatched(node, why, part)
        elif why and not part.startswith("."):
          passed[node] = why
        else:
          found.append(node)

    self._left_out |= {node.url: why for node, why in passed.items()}
    # A pattern that matches nothing else, such as `saved/te*` or `repos/*/README.t?t`, is meant for these.
    return found or [node for node, why in passed.items() if why in _MAY_BE_MEANT and not node.name.startswith(".")]

  def _matches(self, pattern: str) -> list[Node]:
    if node := self.tree.node(pattern):
      return [node]
    if not (wildcard := _WILDCARD.search(pattern)):
      return []

    start = pattern.rfind("/", 0, wildcard.start()) + 1
    parts = list(filter(None, pattern[start:].split("/")))
    if parts[-1] == "**":
      parts.append("*")

    nodes = list(filter(None, [self.tree.node(pattern[:start] or ".")]))
    for number, part in enumerate(parts, 1):
      folders = [node for node in nodes if node.is_folder]
      if part == "**":
        seen: dict[str, str] = {}
        nodes = [below for folder in folders for below in self._folders_from(folder, seen)]
        continue

      if part == "*" and number < len(parts):
        for folder in folders:
          self.tree.list_below(folder)
      nodes = self._step(folders, part, is_last=number == len(parts))
    return [node for node in nodes if node.is_folder or not pattern.endswith("/")]

  def _beside(self, node: Node, suffix: str) -> Node | None:
    """The other file of a Megatron pair."""
    return self.tree.node(node.url[: -len(suffix)] + suffix)

  def _file(self, node: Node, kind: str) -> File:
    with reading(node.url, "If it is a link, check what it leads to."):
      file = self.tree.file(node, kind)
      if kind == "flat" and (index := self._beside(node, ".idx")):
        return dataclasses.replace(file, format="megatron", index=self.tree.file(index, ""))
    return file

  def _named_files(self, nodes: Iterable[Node], fallback: str) -> list[File]:
    files = []
    for node in nodes:
      if node.name.endswith(".idx") and (tokens := self._beside(node, ".bin")):
        files.append(self._file(tokens, "flat"))
      else:
        files.append(self._file(node, _format(node.name, fallback)))

    if unknown := sorted(file.url for file in files if not file.format):
      remedy = "A .idx file needs its .bin beside it." if unknown[0].endswith(".idx") else "Narrow the pattern."
      raise UsageError(f"{self.cited} matches files that are not {names.SUFFIXES}: {abbreviate(unknown, 3)}. {remedy}")
    return files

  def _without_stray_tokens(self, files: list[File]) -> list[File]:
    """Token files in a folder of text are most often that text again, or no data at all."""
    others = [file for file in files if file.format not in TOKEN_FORMATS]
    if others:
      self.leave_out((file for file in files if file.format in TOKEN_FORMATS), Why.TOKENS)
    return others or files

  def find(self, pattern: str, fallback: str = "") -> list[File]:
    """The files that a path or pattern names, sorted. A folder means the files of known formats below it."""
    pattern = os.path.expanduser(pattern)
    with reading(self.cited, "Check the path, and that you may read it."):
      nodes = self._matches(pattern) or self._matches(f"{pattern}.idx")  # Megatron names a pair by its prefix
      below = self._files_below(node for node in nodes if node.is_folder)
      files = self._without_stray_tokens([self._file(node, names.format_of(node.name)) for node in below])
      files += self._named_files((node for node in nodes if not node.is_folder), fallback)

    if not files:
      advice = "Check the path" + ("." if storage.is_remote(pattern) else f", which is read from {Path.cwd()}.")
      reasons = [f"It {sentence}" for sentence in left_out.describe(self._left_out).values()]
      raise UsageError("\n".join([f"{self.cited} matches no {names.SUFFIXES} file to read. {advice}", *reasons]))
    return sorted(files, key=lambda file: _in_order(file.url))

  def finish(self, files: Iterable[File]) -> list[File]:
    """The chosen files, each at its first path. Names all that was left out."""
    once: dict[object, File] = {}
    for file in files:
      if once.setdefault(file.identity, file) is not file:
        self.leave_out([file], Why.AGAIN)

    chosen = list(once.values())
    for file in chosen:
      self._left_out.pop(file.url, None)
      self._left_out.pop(file.index.url if file.index else "", None)
      for folder in re.finditer("/", file.url):
        self._left_out.pop(file.url[: folder.start()], None)
    left_out.report(self.cited, self._left_out, chosen)
    return chosen
