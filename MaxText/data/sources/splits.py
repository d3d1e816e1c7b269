"""Tells training files from held-out ones by their names."""

import re
from collections.abc import Sequence

from MaxText.data.sources.files import TOKEN_FORMATS, File
from MaxText.data.sources.left_out import Why
from MaxText.data.sources.search import Search
from MaxText.system.log import warn
from MaxText.system.phrases import abbreviate

# The words by which the hub tells a file's split from its path.
_WORDS = {
  "train": ("train", "training"),
  "validation": ("validation", "valid", "dev", "val"),
  "test": ("test", "testing", "eval"),
}
TRAINING = _WORDS["train"]
HELD_OUT = _WORDS["validation"] + _WORDS["test"]


def words_for(split: str) -> tuple[str, ...]:
  return _WORDS.get(split, (split,))


def _named(files: Sequence[File], root: str, words: Sequence[str]) -> list[File]:
  """The files in whose paths below `root` one of the words stands alone."""
  pattern = re.compile(rf"(^|[-._ /\d])({'|'.join(map(re.escape, words))})[-._ /\d]")
  return [file for file in files if pattern.search(file.url.removeprefix(root))]


def _common_folder(files: Sequence[File]) -> str:
  folder = files[0].url
  for file in files:
    while folder and not file.url.startswith(f"{folder}/"):
      folder = folder.rpartition("/")[0]
  return folder


def of_hub_split(search: Search, files: list[File], root: str, split: str) -> list[File]:
  """The files of one split, as the hub tells them. If no file names a split, all are for training."""
  of_any_split = _named(files, root, TRAINING + HELD_OUT)
  if not of_any_split and split == "train":
    return files

  search.leave_out(files, Why.NO_SPLIT)
  search.leave_out(of_any_split, Why.NOT_ASKED)
  return _named(files, root, words_for(split))


def of_one_use(search: Search, files: list[File], for_evaluation: bool) -> list[File]:
  """Where token files are of several splits, those of one. Other files all stay, with a warning."""
  root = _common_folder(files)
  training = _named(files, root, TRAINING)
  for_training = set(training)
  held_out = [file for file in _named(files, root, HELD_OUT) if file not in for_training]
  if len(held_out) in (0, len(files)):
    return files

  if all(file.format in TOKEN_FORMATS for file in files):
    search.leave_out(files, Why.SPLIT)
    if for_evaluation:
      return _named(held_out, root, words_for("validation")) or held_out
    not_for_training = set(held_out)
    return [file for file in files if file not in not_for_training]

  if training:
    use, others = ("evaluated", training) if for_evaluation else ("trained", held_out)
    warn(
      f"{search.cited} holds several splits, so {abbreviate(others, 3)} will be {use} on too. Name one split's files."
    )
  return files
