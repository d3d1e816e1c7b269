"""What the library's cache holds of a model, and what it knows of the files that it lacks."""

import contextlib
import filecmp
import json
from dataclasses import dataclass
from pathlib import Path

from MaxText.system import storage

# Folders of lists of a revision's files: ours, and the one that snapshot_download writes.
_LISTS = ("shardwright_files", "trees")


def _files(snapshot: Path) -> dict[str, Path]:
  return {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()}


def _part(file: str) -> str:
  """The files of one part of a model must not be mixed from revisions in which they differ."""
  if "safetensors" in file:
    return "weights"
  return file if file == "config.json" or file.endswith(".md") else "tokenizer"


@dataclass(frozen=True)
class ModelCache:
  folder: Path

  @property
  def revision(self) -> str:
    """The one that was last fetched. Empty if none was."""
    try:
      return (self.folder / "refs" / "main").read_text().strip()
    except OSError:
      return ""

  def current(self) -> dict[str, Path]:
    """The files of that revision that are on disk, by their names."""
    return _files(self.folder / "snapshots" / self.revision) if self.revision else {}

  def _snapshots(self) -> list[dict[str, Path]]:
    """The current one, and then the others from the newest on, except those of other branches."""
    with contextlib.suppress(OSError):
      named = {path.read_text().strip() for path in _files(self.folder / "refs").values()}
      others = [path for path in (self.folder / "snapshots").iterdir() if self.revision and path.name not in named]
      others.sort(key=lambda path: path.stat().st_mtime, reverse=True)
      return [self.current(), *map(_files, others)]
    return [self.current()]

  def listed(self) -> set[str] | None:
    """All files of the current revision, if a list of them is kept."""
    for name in _LISTS:
      with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        return set(json.loads((self.folder / name / f"{self.revision}.json").read_bytes())["files"])
    return None

  def keep_list(self, files: list[str]) -> None:
    path = self.folder / _LISTS[0] / f"{self.revision}.json"
    with contextlib.suppress(OSError), storage.replacing(str(path)) as kept:  # a cache may be read-only
      kept.write(json.dumps({"files": files}).encode())

  def is_absent(self, file: str) -> bool:
    """Whether the model is known to have no such file."""
    if file in self.current():
      return False
    if (listed := self.listed()) is not None:
      return file not in listed
    return (self.folder / ".no_exist" / self.revision / file).is_file()

  def known_files(self) -> set[str]:
    """Those that the model is known to have, on disk or not."""
    seen = {file for snapshot in self._snapshots() for file in snapshot if not self.is_absent(file)}
    return seen | (self.listed() or set())

  def newest(self, file: str) -> Path | None:
    """The file in the newest snapshot that has it. Each commit to a model starts a snapshot that is empty."""
    if self.is_absent(file):
      return None

    newer: dict[str, Path] = {}
    for snapshot in self._snapshots():
      shared = [(newer[name], path) for name, path in snapshot.items() if name in newer and _part(name) == _part(file)]
      if file in snapshot and all(filecmp.cmp(*pair) for pair in shared):
        return snapshot[file]
      newer = snapshot | newer
    return None
