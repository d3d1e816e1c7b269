"""Reads an `items` folder onto the devices, after checking that it holds exactly what the model needs."""

from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from etils import epath

from MaxText.hardware.host import expand
from MaxText.messages import Refusal, first_line, some


def find_items(path: str, cited: str) -> Path:
  """The `items` folder at a path, or in the step's folder at that path."""
  folder = expand(path).resolve()
  for candidate in (folder, folder / "items"):
    if (candidate / "_METADATA").is_file():
      return candidate
  raise Refusal(f"{cited} is not a checkpoint. Name a folder such as <run>/checkpoints/<step>/items.")


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
  leaves = jax.tree.leaves_with_path(tree)
  return {jax.tree_util.keystr(path, simple=True, separator="/"): tuple(leaf.shape or ()) for path, leaf in leaves}


def check_fits(items: Path, wanted: dict[str, Any]) -> None:
  """`wanted` holds abstract arrays under some of the checkpoint's top-level keys."""
  try:
    tree = ocp.PyTreeCheckpointHandler().metadata(epath.Path(items)).tree
  except (OSError, ValueError, KeyError) as error:
    raise _damaged(items, error) from None
  stored, needed = _shapes({key: tree[key] for key in wanted if key in tree}), _shapes(wanted)
  differences = {
    "missing from it": sorted(needed.keys() - stored.keys()),
    "only in it": sorted(stored.keys() - needed.keys()),
    "of another shape": [
      f"{path} (stored {list(stored[path])}, needed {list(shape)})"
      for path, shape in needed.items()
      if stored.get(path, shape) != shape
    ],
  }
  if lines := [f"{kind}: {some(paths, 12)}" for kind, paths in differences.items() if paths]:
    remedy = "Use the model keys, scan_layers and opt_type that it was saved with."
    raise Refusal("\n".join([f"The checkpoint {items} does not fit this run.", *lines, remedy]))


def _damaged(items: Path, error: Exception) -> Refusal:
  return Refusal(
    f"Cannot read the checkpoint {items}: {first_line(error)[:300]}\nUse another step, or move this one away."
  )


def restore(items: Path, wanted: dict[str, Any]) -> dict[str, Any]:
  """Each device reads its own shards, in the shardings and types of the abstract arrays in `wanted`."""
  how = jax.tree.map(lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, dtype=leaf.dtype), wanted)
  try:
    return ocp.PyTreeCheckpointer().restore(items, ocp.args.PyTreeRestore(wanted, how, partial_restore=True))
  except Exception as error:  # Orbax wraps TensorStore's errors in a bare Exception
    raise _damaged(items, error) from None
