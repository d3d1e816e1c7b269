"""A run that starts from peft's adapter: the `lora.` keys that it implies, and its weights on the devices."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax

from MaxText.checkpoint.hf.peft.importing import AdapterReader
from MaxText.config import Config
from MaxText.config.hf import architecture, matching
from MaxText.config.hf.model import HFConfig
from MaxText.config.loader import with_settings
from MaxText.config.sources import OriginKind
from MaxText.model.lora import projection_name
from MaxText.sharding.weights import Params, WeightInfo, as_params, describe
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.hub.repository import Repository, is_hub_name
from MaxText.system.log import log, warn
from MaxText.system.phrases import abbreviate
from MaxText.training.convention import is_import
from MaxText.training.setup.run_spec import abstract_model
from MaxText.training.step import StepFunctions

if TYPE_CHECKING:
  from MaxText.training.resume import ResumePoint


def published_name(base: "ResumePoint") -> str:
  """The Hugging Face model that a base is, or that `convert` imported it from and that is still there. Or empty."""
  if not base.items:
    return base.hf_model
  recorded = base.metadata.config if base.metadata and is_import(base.metadata.config) else {}
  name = recorded.get("model_name", "").partition("hf:")[2]
  return name if name and (is_hub_name(name) or storage.locate(name).is_dir()) else ""


def hf_config_of(config: Config, base: "ResumePoint") -> HFConfig:
  """The config.json in whose terms an adapter for this base is written. An export's may pair RoPE in another way."""
  name = published_name(base)
  if not name:
    return matching.hf_config_for(config)
  matching.refuse_own_model(config)
  hf_config = architecture.read_config(Repository(name, name, config.data.hf_access_token.get_secret_value()))
  matching.check_same_model(config, hf_config, name)
  return hf_config


def base_weights(config: Config) -> list[WeightInfo]:
  """Without adapters, and unquantized."""
  return describe(abstract_model(with_settings(config, {"lora.enable_lora": False}, "for the base")))


def open_adapter(config: Config, point: "ResumePoint") -> AdapterReader:
  """Refuses an adapter that does not fit the config's model, before any weight is read."""
  cited = config.cite("lora.lora_restore_path")
  if not point.source:
    raise UsageError(f"{cited} needs the base that it was trained on. Name that with model_name=hf:ORG/NAME.")
  repository = Repository(point.peft_adapter, cited, config.data.hf_access_token.get_secret_value())
  return AdapterReader(config.for_model, base_weights(config), hf_config_of(config, point), repository)


# Its keys


def _implied_keys(adapter: AdapterReader) -> dict[str, Any]:
  names = dict.fromkeys(map(projection_name, adapter.matrices))
  return {
    "lora.lora_rank": adapter.size.rank,
    "lora.lora_alpha": float(f"{adapter.size.scale * adapter.size.rank:.12g}"),
    "lora.lora_module_path": f"^({'|'.join(map(re.escape, names))})$",
    "lora.lora_fuse_gate_up": adapter.fuses_gate_and_up,
    "lora.lora_train_embeddings": bool(adapter.tables),
  }


def _adapted_projections(config: Config) -> set[str]:
  return {projection_name(weight) for weight in describe(abstract_model(config)) if weight.companion == "lora_b"}


def with_adapters_keys(config: Config, point: "ResumePoint", given: Sequence[str]) -> Config:
  """Refuses those of the `given` keys that contradict the adapter. The embedding may start to train beside it."""
  adapter = open_adapter(config, point)
  implied = _implied_keys(adapter)
  if config.lora.lora_train_embeddings:
    del implied["lora.lora_train_embeddings"]
  place = f"of {point.peft_adapter}"
  result = with_settings(config, implied, place, OriginKind.CHECKPOINT)

  # Where ranks differ, ours is the largest. Whoever repeats the file's own numbers means the same.
  stated = {"lora.lora_rank": adapter.config.r, "lora.lora_alpha": adapter.config.lora_alpha}

  def contradicts(key: str) -> bool:
    if key != "lora.lora_module_path":
      return config[key] not in (implied[key], stated.get(key))
    own_pattern = with_settings(result, {key: config[key].pattern}, str(config.origin(key)))
    return _adapted_projections(own_pattern) != _adapted_projections(result)

  lines = [f"{config.cite(key)}, where it has {implied[key]}" for key in given if key in implied and contradicts(key)]
  if lines:
    problem = f"The adapter in {point.peft_adapter} is not the one of these keys:"
    raise UsageError("\n".join([problem, *lines, "Leave them out: they are taken from the adapter."]))
  return result


# Its weights


def _is_same_place(recorded: str, used: str) -> bool:
  """A folder is taken for the model whose name it has, unless both are here to be told apart."""
  if os.path.isdir(recorded) and os.path.isdir(used):
    return os.path.samefile(recorded, used)
  if "/" in recorded and "/" in used and is_hub_name(recorded) and is_hub_name(used):
    return recorded.lower() == used.lower()
  return os.path.basename(os.path.normpath(recorded)) == os.path.basename(os.path.normpath(used))


def check_base(adapter: AdapterReader, base: "ResumePoint", fingerprint: Mapping[str, str]) -> None:
  """Once the base has been read. An adapter of ours has its base's fingerprint, and any other only its name."""
  recorded = adapter.fingerprint
  compared = [name for name in fingerprint if name in recorded]
  changed = [name for name in compared if recorded[name] != fingerprint[name]]
  name = adapter.config.base_model_name_or_path
  problem = f"{adapter.file} was trained on {name or 'its base'}, and {base.source}"

  # A conversion rounds the few weights that have a factor folded in, and leaves the others as they are.
  if 2 * len(changed) > len(compared):
    raise UsageError(f"{problem} is another base. These weights differ: {abbreviate(changed, 3)}.\nName that base.")
  if changed:
    warn(f"{problem} differs from that in some weights, if only by rounding: {abbreviate(changed, 3)}.")
  elif name and not compared and not _is_same_place(name, published_name(base) or base.source):
    warn(f"{problem} may be another base. Its shapes fit, but an adapter is of use only on its own.")
  if adapter.config.revision not in (None, "main") and not compared:
    warn(f"{adapter.file} is for revision={adapter.config.revision!r:.60} of its base, which {base.source} may not be.")


def _warn_of_other_training(config: Config, adapter: AdapterReader, tables: int) -> None:
  differences = []
  rate = adapter.config.lora_dropout
  if rate and not config.is_set("lora.lora_dropout"):
    differences.append(f"lora_dropout={rate} is not applied, unless you add lora.lora_dropout={rate}")
  if not adapter.has_one_scale:
    differences.append("its modules have several scales, which are folded into B and so change B's steps")
  if adapter.fuses_projections:
    differences.append("projections that share one A there each train a copy of it")
  if 0 < len(adapter.tables) < tables:
    differences.append("the embedding and the head both train, though modules_to_save has only one")
  if differences and config.command == "train":
    warn(f"{adapter.file} trains in another way than in peft: {'; '.join(differences)}.")


def supplied(adapter: AdapterReader, weights: Sequence[WeightInfo]) -> list[WeightInfo]:
  """Those of a model's weights that come from the adapter."""
  tables = {table.keys for table in adapter.tables}
  return [weight for weight in weights if weight.is_added or weight.keys in tables]


def import_adapter(steps: StepFunctions, adapter: AdapterReader) -> Params:
  """The adapters, and any embedding and head that trained beside them. Each device reads its own shards."""
  weights = steps.spec.weights
  layout = steps.ctx.layout
  log(f"The adapters come from {adapter.file}.")
  _warn_of_other_training(steps.config, adapter, sum(weight.role in ("embedding", "head") for weight in weights))

  def read(weight: WeightInfo) -> jax.Array:
    sharding = layout.sharding(*weight.dividing_axes(layout))
    return jax.make_array_from_callback(weight.shape, sharding, adapter.reader_of(weight))

  return as_params(supplied(adapter, weights), read)
