"""Whose weights the optimizer moves: ours, or those of transformers."""

from MaxText.config import Config
from MaxText.training.resume import ResumePoint


def settled(config: Config, point: ResumePoint) -> Config:
  """The config with the `optimizer_convention` that `auto` comes to for a run that starts here."""
  return config
