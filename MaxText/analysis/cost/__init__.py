"""Estimates of one step: its work, memory, traffic and time."""

from MaxText.training.compile import interim  # noqa: F401
