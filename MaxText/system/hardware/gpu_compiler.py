"""Where XLA's GPU compiler is, and how it is kept out of runs that do not need it.

The compiler is JAX's CUDA plugin. JAX loads every plugin that it can import, and on a host without a GPU that one
prints errors. So setup.sh puts it in a folder of its own, and commands hide a copy that is in site-packages.
"""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

FOLDER = Path(sys.prefix, "gpu-compile")

_EXTENSIONS = ("jax_cuda12_plugin", "jax_cuda13_plugin")  # jaxlib imports these with JAX
_PLUGINS = ("jax_plugins.xla_cuda12", "jax_plugins.xla_cuda13")  # JAX initializes these with its backends
_hidden: set[str] = set()


class _IdlePlugin(ModuleType):
  def initialize(self) -> None:
    pass


def is_installed() -> bool:
  for name in _EXTENSIONS:
    if name in sys.modules and name not in _hidden:
      if sys.modules[name] is not None:
        return True
    elif PathFinder.find_spec(name, [*sys.path, str(FOLDER)]):
      return True
  return False


def hide() -> None:
  """Has no effect on what JAX has already loaded."""
  for name in (*_EXTENSIONS, *_PLUGINS):
    if name not in sys.modules:
      # Importing a name whose module is None fails, as if it were not installed.
      sys.modules[name] = _IdlePlugin(name) if name in _PLUGINS else None  # type: ignore[assignment]
      _hidden.add(name)


def _unhide(names: set[str]) -> None:
  for name in names:
    sys.modules.pop(name, None)
    _hidden.remove(name)


@contextlib.contextmanager
def restoring_modules() -> Iterator[None]:
  """Takes out of `sys.modules`, at the end, the stand-ins that `hide` puts there meanwhile."""
  before = set(_hidden)
  try:
    yield
  finally:
    _unhide(_hidden - before)


def reveal() -> None:
  """Makes the compiler importable."""
  _unhide(set(_hidden))
  if FOLDER.is_dir() and not any(map(importlib.util.find_spec, _EXTENSIONS)):
    sys.path.append(str(FOLDER))
    os.environ.setdefault("CUDA_ROOT", str(FOLDER / "nvidia/cuda_nvcc"))  # where JAX looks for ptxas
    importlib.invalidate_caches()
