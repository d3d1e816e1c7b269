"""The `convert` command."""

import contextlib
import os
import secrets
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax

from MaxText.checkpoint import chunks, restore
from MaxText.checkpoint.hf import exporting
from MaxText.checkpoint.hf.importing import Importer
from MaxText.checkpoint.metadata import CheckpointMetadata
from MaxText.commands import opening
from MaxText.config import Config
from MaxText.config.hf import matching
from MaxText.sharding.weights import as_tree, describe
from MaxText.system import storage
from MaxText.system.errors import RunError, UsageError
from MaxText.system.log import log, log_progress
from MaxText.training import compatibility, resume
from MaxText.training.setup.devices import use_platform
from MaxText.training.setup.run_spec import abstract_model


@contextlib.contextmanager
def _new_folder(config: Config) -> Iterator[Path]:
  """It appears under its name whole or not at all, and never in place of anything but an empty folder."""
  output = Path(os.path.realpath(os.path.expanduser(config.convert.convert_output)))
  partial = output.with_name(f"{output.name[:56]}.{secrets.token_hex(4)}.partial")
  try:
    partial.mkdir(parents=True)
    with log_progress("Still converting"):
      yield partial
    os.sync()
    partial.replace(output)
  except (OSError, ValueError) as error:  # TensorStore raises the latter
    if isinstance(error, UsageError):
      raise
    cause = storage.reason(error)[:400]
    raise RunError(f"Cannot write {output}: {cause}. Make room, or name another folder.") from None
  finally:
    shutil.rmtree(partial, ignore_errors=True)


def _import(config: Config, folder: Path) -> None:
  importer, recorded = Importer(config, abstract_model(config)), compatibility.recorded_config(config)
  links = {link.weight: link for link in importer.links}
  keys = ("model_name", *compatibility.MODEL_KEYS, *compatibility.STACKING_KEYS, *compatibility.TOKENIZER_KEYS)
  record = CheckpointMetadata(config={key: recorded[key] for key in keys}, rows_consumed=0)
  chunks.write_weights(folder / "0", list(links), lambda weight, index: importer.read(links[weight], index), record)


def _export(config: Config, origin: resume.ResumePoint, folder: Path) -> None:
  assert origin.items
  hf_config = matching.stated_for(config)
  if origin.record and (changes := compatibility.model_changes(config, origin.record)):
    raise UsageError(
      "\n".join(["These weights were trained as another model:", *changes, "Leave out the model's keys."])
    )
  config = resume.stacked_as_stored(config, abstract_model(config), origin)
  model = abstract_model(config)
  shapes = as_tree(describe(model), lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype))
  restore.check_fits(origin.items, {"params": {"params": shapes}})
  config = compatibility.inherit_tokenizer(config, origin.source, origin.record)
  checksums = origin.record.checksums if origin.record else {}
  exporting.export(config, model, hf_config, origin.items, checksums, folder, origin.is_tuned)


def convert(config: Config) -> None:
  use_platform("cpu")
  config, origin = opening.find_weights(config)
  if not origin.source:
    raise UsageError(
      "No weights are named. model_name=hf:ORG/NAME imports a model, and load_parameters_path=FOLDER exports one."
    )
  with _new_folder(config) as folder:
    if origin.items:
      _export(config, origin, folder)
    else:
      _import(config, folder)
  output = config.convert.convert_output
  use = (
    f"{shlex.quote(f'load_parameters_path={output}/0/items')} loads it"
    if origin.hf_model
    else "transformers loads it as it is"
  )
  log(f"Converted {origin.source} into {output}; {use}.")
