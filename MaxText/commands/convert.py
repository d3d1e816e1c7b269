"""The `convert` command."""

import contextlib
import json
import os
import secrets
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

from MaxText.checkpoint import chunks, restore
from MaxText.checkpoint.hf.exporting import export_weights
from MaxText.checkpoint.hf.weight_map import weight_maps
from MaxText.checkpoint.metadata import CheckpointMetadata
from MaxText.commands import opening
from MaxText.config import Config
from MaxText.config.effects import Effect, keys_affecting
from MaxText.config.hf import matching
from MaxText.data.tokenizers.export import write_tokenizer
from MaxText.sharding.weights import WeightInfo, as_tree, describe
from MaxText.system import storage
from MaxText.system.errors import RunError, UsageError
from MaxText.system.log import log, log_progress, warn
from MaxText.system.phrases import abbreviate
from MaxText.training import compatibility, loading, resume
from MaxText.training.hf_import import make_importer
from MaxText.training.setup.devices import use_platform
from MaxText.training.setup.run_spec import abstract_model


@contextlib.contextmanager
def _new_folder(config: Config) -> Iterator[Path]:
  """The output folder, to be filled. It appears under its name whole or not at all, and replaces only an empty one."""
  output = Path(os.path.realpath(os.path.expanduser(config.convert.convert_output)))
  partial = output.with_name(f"{output.name[:56]}.{secrets.token_hex(4)}.partial")
  try:
    with storage.writing(output, "Make room, or name another folder.", RunError):
      partial.mkdir(parents=True)
      with log_progress("Still converting"):
        yield partial
      os.sync()
      partial.replace(output)
  finally:
    shutil.rmtree(partial, ignore_errors=True)


def _import(config: Config, folder: Path) -> None:
  """Writes the Hugging Face model as the checkpoint of step 0, which records its model and tokenizer."""
  importer = make_importer(config, describe(abstract_model(config)))

  values = compatibility.recorded_config(config)
  recorded = {"model_name": values["model_name"]}
  for effect in (Effect.MODEL, Effect.STACKING, Effect.TOKENIZER):
    recorded |= {key: values[key] for key in keys_affecting(effect)}
  recorded["model_transform"] = ""  # its weights are not among the imported ones

  metadata = CheckpointMetadata(config=recorded, rows_consumed=0)
  chunks.write_weights(folder / "0", importer.weights, importer.read, metadata)


def _check_transform(config: Config, weights: Sequence[WeightInfo]) -> None:
  added = [weight.path for weight in weights if weight.is_added]
  if added:
    raise UsageError(
      f"{config.cite('model_transform')} adds weights that transformers has no place for, so an export would give "
      f"other logits: {abbreviate(added)}. Merge them into the model's own weights first."
    )
  if config.model.model_transform:
    warn(f"the export has the weights, but nothing else that {config.cite('model_transform')} changes.")


def _stored_weights(config: Config, start: resume.ResumePoint) -> list[WeightInfo]:
  """The model's weights, stacked as the checkpoint's are. Refuses a checkpoint of another model."""
  assert start.items
  model = abstract_model(config)
  _check_transform(config, describe(model))

  changes = compatibility.model_changes(config, start.metadata) if start.metadata else []
  if changes:
    lines = ["These weights were trained as another model:", *changes, "Leave out the model's keys."]
    raise UsageError("\n".join(lines))

  config = loading.stacked_as_stored(config, model, start)
  weights = describe(abstract_model(config))
  shapes = as_tree(weights, lambda weight: jax.ShapeDtypeStruct(weight.shape, weight.dtype))
  restore.check_fits(start.items, {"params": {"params": shapes}})
  return weights


def _export(config: Config, start: resume.ResumePoint, folder: Path) -> None:
  """Writes the checkpoint's tokenizer, its weights and a config.json."""
  assert start.items
  hf_config = matching.hf_config_for(config)
  weights = _stored_weights(config, start)
  maps = weight_maps(config.for_model, weights, hf_config)

  config = compatibility.inherit_tokenizer(config, start.source, start.metadata)
  special_ids = write_tokenizer(config.for_data, folder, start.is_tuned)

  dtype = config.convert.convert_dtype or chunks.stored_dtype(start.items, f"params/{weights[0].path}")
  checksums = start.metadata.checksums if start.metadata else {}
  export_weights(maps, start.items, checksums, folder, dtype, config.convert.convert_shard_bytes)
  (folder / "config.json").write_text(json.dumps(hf_config | special_ids | {"torch_dtype": dtype}, indent=2) + "\n")


def convert(config: Config) -> None:
  """Exports the weights that the config names if they are a checkpoint, and otherwise imports them."""
  matching.refuse_own_model(config)
  use_platform("cpu")
  config, start = opening.find_weights(config)
  if not start.source:
    raise UsageError(
      "No weights are named. model_name=hf:ORG/NAME imports a model, and load_parameters_path=FOLDER exports one."
    )

  output = config.convert.convert_output
  with _new_folder(config) as folder:
    if start.items:
      _export(config, start, folder)
      use = "transformers loads it as it is"
    else:
      _import(config, folder)
      use = shlex.quote(f"load_parameters_path={output}/0/items") + " loads it"
  log(f"Converted {start.source} into {output}; {use}.")
