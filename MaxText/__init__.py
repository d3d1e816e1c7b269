"""A JAX trainer for large language models that explains its own sharding. docs/extending.md describes these names."""

import importlib
import logging
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
  from MaxText.commands.fit import fit
  from MaxText.commands.harness import harness_model
  from MaxText.commands.load import load
  from MaxText.model.head import token_log_probs
  from MaxText.model.kernels.attention.protocol import AttentionKernel
  from MaxText.model.protocol import StepAux
  from MaxText.training.hooks.protocol import Stop

__all__ = ["AttentionKernel", "StepAux", "Stop", "fit", "harness_model", "load", "token_log_probs"]

# Imported on first use, so that commands can check their config before JAX loads.
_MODULES = {
  "fit": "commands.fit",
  "harness_model": "commands.harness",
  "load": "commands.load",
  "token_log_probs": "model.head",
  "AttentionKernel": "model.kernels.attention.protocol",
  "StepAux": "model.protocol",
  "Stop": "training.hooks.protocol",
}


def __getattr__(name: str) -> Any:
  if name not in _MODULES:
    raise AttributeError(f"module 'MaxText' has no attribute {name!r}")

  # As Orbax is imported, it gives the root logger a handler, after which a program's own basicConfig would do nothing.
  root = logging.getLogger()
  handlers = list(root.handlers)
  try:
    return getattr(importlib.import_module(f"MaxText.{_MODULES[name]}"), name)
  finally:
    root.handlers = handlers
