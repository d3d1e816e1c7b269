"""The `convert` command."""

import contextlib
import os
import secrets
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path

import jax

from MaxText import storage
from MaxText.checkpoint import chunks, restore
from MaxText.checkpoint.record import Record
from MaxText.config import Config
from MaxText.conversion import exporting, matching
from MaxText.conversion.importing import Importer
from MaxText.messages import Failure, Refusal, log, signs_of_life
from MaxText.program.plan import abstract_model
from MaxText.runtime.devices import use_platform
from MaxText.sharding.weights import as_tree, describe
from MaxText.trained import opening
from MaxText.training import continuity, start


@contextlib.contextmanager
def _new_folder(config: Config) -> Iterator[Path]:
  """It appears under its name whole or not at all, and never in place of anything but an empty folder."""
  output = Path(os.path.realpath(os.path.expanduser(config.convert.convert_output)))
  partial = output.with_name(f"{output.name[:56]}.{secrets.token_hex(4)}.partial")
  try:
    partial.mkdir(parents=True)
    with signs_of_life("Still converting"):
      yield partial
    os.sync()
    partial.replace(output)
  except (OSError, ValueError) as error:  # TensorStore raises the latter
    if isinstance(error, Refusal):
      raise
    cause = storage.reason(error)[:400]
    raise Failure(f"Cannot write {output}: {cause}. Make room, or name another folder.") from None
  finally:
    shutil.rmtree(partial, ignore_errors=True)


def _import(config: Config, folder: Path) -> None:
  importer, recorded = Importer(config, abstract_model(config)), continuity.recorded_config(config)
  links = {link.weight: link for link in importer.links}
  keys = ("model_name", *continuity.MODEL_KEYS, *continuity.STACKING_KEYS, *continuity.TOKENIZER_KEYS)
  record = Record(config={key: recorded[key] for key in keys}, rows_consumed=0)
  chunks.write_weights(folder / "0", list(links), lambda weight, index: importer.read(links[weight], index), record)


def _export(config: Config, origin: start.Start, folder: Path) -> None:
  assert origin.items
  stated = matching.stated_for(config)
  if origin.record and (changes := continuity.model_changes(config, origin.record)):
    raise Refusal("\n".join(["These weights were trained as another model:", *changes, "Leave out the model's keys."]))
  config = start.stacked_as_stored(config, abstract_model(config), origin)
  model = abstract_model(config)
  shapes = as_tree(describe(model), lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype))
  restore.check_fits(origin.items, {"params": {"params": shapes}})
  config = continuity.inherit_tokenizer(config, origin.source, origin.record)
  checksums = origin.record.checksums if origin.record else {}
  exporting.export(config, model, stated, origin.items, checksums, folder, origin.is_tuned)


def convert(config: Config) -> None:
  use_platform("cpu")
  config, origin = opening.find_weights(config)
  if not origin.source:
    raise Refusal(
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
