"""Typed, frozen settings from MaxText's flat keys, each with its origin. Nothing here imports JAX."""

from MaxText.config.loader import load_config
from MaxText.config.schema import Config

__all__ = ["Config", "load_config"]
