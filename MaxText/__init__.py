"""A JAX trainer for large language models that explains its own sharding."""

from typing import Any

__all__ = ["load"]


def __getattr__(name: str) -> Any:
  # Imported on first use, so that commands can check their config before JAX loads.
  if name == "load":
    import importlib

    return importlib.import_module("MaxText.commands.load").load
  raise AttributeError(f"module 'MaxText' has no attribute {name!r}")
