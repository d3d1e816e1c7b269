"""Reads an `items` folder onto the devices, after checking that it holds exactly what the model needs.

Orbax is imported where it is used, since it is slow to load and most dry runs need none of it.
"""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath

from MaxText.checkpoint import literal_paths, prediction_layers
from MaxText.checkpoint.checksums import by_path, checksums
from MaxText.checkpoint.metadata import Damaged
from MaxText.system import reach, storage
from MaxText.system.errors import OutOfReach, RunError, UsageError, first_line
from MaxText.system.log import warn
from MaxText.system.phrases import abbreviate, shape_differences


@contextlib.contextmanager
def reading(items: epath.Path) -> Iterator[None]:
  """Tells damage, after which a run goes back to an earlier checkpoint, from trouble that will pass."""
  try:
    yield
  except (UsageError, RunError, MemoryError, jax.errors.JaxRuntimeError):  # a signal raises a RunError
    raise
  except Exception as error:  # Orbax passes on whatever its parsers raise, and wraps TensorStore's in an Exception
    if storage.is_no_damage(error):
      raise RunError(
        f"Cannot read the checkpoint {items}: {storage.reason(error)}.\n"
        "Nothing was changed. Run the same command once that is mended."
      ) from None
    raise Damaged(items, first_line(error)) from None


def saved_steps(folder: epath.Path) -> list[int]:
  """Newest first. A save that did not finish has a temporary name or, in a bucket, lacks its commit file."""
  if reach.is_confined() and not reach.is_here(folder):
    return []
  import orbax.checkpoint as ocp

  paths = [path for path in folder.iterdir() if path.name.isdecimal()] if folder.exists() else []
  is_whole = ocp.utils.is_checkpoint_finalized if ocp.utils.is_gcs_path(folder) else lambda path: path.is_dir()
  return sorted((int(path.name) for path in paths if is_whole(path)), reverse=True)


def find_items(path: str, cited: str) -> epath.Path:
  """The `items` folder at a path or in a step's folder; or the newest step's in a folder of steps or of a run."""
  if not storage.is_remote(path) and (obstacle := storage.obstacle_to_checkpoints(storage.absolute(path))):
    raise UsageError(f"{cited} cannot be read, since {obstacle}. Move or rename it.")
  if path.lower() in ("none", "null") and not reach.is_here(path):  # which MaxText reads as no path
    raise UsageError(f"{cited} names a folder called {path}. For no checkpoint, write nothing after the =.")

  reach.require(path, cited)
  folder = storage.locate(path)
  for candidate in (folder, folder / "items"):
    if (candidate / "_METADATA").exists():
      return candidate
  for parent in (folder, folder / "checkpoints"):
    if parent.is_dir() and (steps := saved_steps(parent)) and (parent / f"{steps[0]}/items/_METADATA").exists():
      return parent / f"{steps[0]}/items"
  remedy = (
    "hf_model_path takes a Hugging Face model."
    if (folder / "config.json").exists()
    else "Name a folder such as <run>/checkpoints/<step>/items."
  )
  raise UsageError(f"{cited} is not a checkpoint. {remedy}")


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
  return {path: tuple(leaf.shape or ()) for path, leaf in by_path(tree).items()}


def add_missing_index(items: epath.Path) -> None:
  """Writes the index of the parts, which an earlier release left out under a name such as `lr[1]`.

  It changes no file that is there, and is one transaction, so a reader sees all of it or none.
  """
  import orbax.checkpoint as ocp

  literal_paths.install()
  with reading(items):
    has_checksums = (items.parent / "run" / "metadata").exists()  # which would tell of a missing part
    if has_checksums and not (items / "manifest.ocdbt").exists() and any(items.glob("ocdbt.process_*")):
      if reach.is_confined():
        raise OutOfReach(f"the index of {items}, which a run would first write")
      warn(f"{items} lacks the index of its parts, which is now written there.")
      use_zarr3 = json.loads((items / "_METADATA").read_bytes())["use_zarr3"]
      context = ocp.type_handlers.get_ts_context()
      asyncio.run(ocp.type_handlers.merge_ocdbt_per_process_files(items, context, use_zarr3))


def stored_tree(items: epath.Path) -> dict[str, Any]:
  import orbax.checkpoint as ocp

  literal_paths.install()
  with reading(items):
    return ocp.PyTreeCheckpointHandler().metadata(items).tree


def check_fits(items: epath.Path, wanted: dict[str, Any]) -> None:
  """`wanted` holds abstract arrays under some of the checkpoint's top-level keys."""
  tree = stored_tree(items)
  if "params" in wanted and "params" in tree:  # a model may do without stored layers of multi-token prediction
    tree = tree | {"params": prediction_layers.up_to(prediction_layers.depth_of(wanted["params"]), tree["params"])}
  stored = _shapes({key: tree[key] for key in wanted if key in tree})
  lines = shape_differences(stored, _shapes(wanted))
  if lines:
    remedy = "Use the model keys and opt_type that it was saved with."
    if "opt_state" in wanted:
      remedy += " To change opt_type or trainable_parameters_mask, start another run_name with load_parameters_path."
    raise UsageError("\n".join([f"The checkpoint {items} does not fit this run.", *lines, remedy]))


def restore(items: epath.Path, wanted: dict[str, Any]) -> dict[str, Any]:
  """Each device reads its own shards, in the shardings and types of the abstract arrays in `wanted`."""
  import orbax.checkpoint as ocp

  how = jax.tree.map(lambda leaf: ocp.ArrayRestoreArgs(sharding=leaf.sharding, dtype=leaf.dtype), wanted)
  literal_paths.install()
  with reading(items):
    # The handler, unlike a Checkpointer, does not wait for other processes, which may have failed.
    return ocp.PyTreeCheckpointHandler().restore(items, args=ocp.args.PyTreeRestore(wanted, how, partial_restore=True))


def verify(items: epath.Path, restored: dict[str, Any], recorded: dict[str, str]) -> None:
  """Storage notices files that are cut short, but not every changed byte. An array that was cast is passed over."""
  comparable = {path: x for path, x in by_path(restored).items() if recorded.get(path, "").startswith(f"{x.dtype}:")}
  found = checksums(comparable) if comparable else {}
  if changed := [path for path, checksum in found.items() if checksum != recorded[path]]:
    raise Damaged(items, f"these arrays are not as they were saved: {abbreviate(changed, 3)}")
