"""Whether a run goes on with the model and data of the checkpoint that it starts from."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from MaxText.checkpoint.metadata import CheckpointMetadata
from MaxText.config import Config, validation
from MaxText.config.datasets import HF_FORMATS
from MaxText.config.effects import Effect, keys_affecting
from MaxText.config.loader import after_a_look_into_bucket, with_settings
from MaxText.config.mixtures import split_mixture
from MaxText.config.parsing import parse
from MaxText.config.sections.section import Section, attribute_of
from MaxText.config.sources import OriginKind, base_layer
from MaxText.config.unused import unused_keys
from MaxText.data.corpus import ROWS_VERSION
from MaxText.data.dataset import Dataset
from MaxText.data.sources.files import Outage
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.hardware.host import expand
from MaxText.system.log import log, warn
from MaxText.system.parts import is_part_name
from MaxText.training.setup.run_spec import RunSpec

MODEL_KEYS = keys_affecting(Effect.MODEL)
_DATA_KEYS = keys_affecting(Effect.DATA)
_TOKENIZER_KEYS = keys_affecting(Effect.TOKENIZER)
# Only the past of a mixture's schedule has to stay, which mixture_schedule.py sees to.
_ORDER_KEYS = tuple(key for key in keys_affecting(Effect.ROW_ORDER) if key != "mixture_schedule")
_TOKEN_KEYS = [key for key in (*_DATA_KEYS, *_TOKENIZER_KEYS) if "eval" not in key]
_READING_KEYS = [key for key in _TOKEN_KEYS if not key.endswith(("_path", "_files", "_dir"))]  # files may be moved
# These name a user's code, which a checkpoint must never choose. That code may move to another module.
_CODE_KEYS = ("model_class", "model_transform")
TRAINING_CODE_KEYS = ("objective", "opt_type")
_LOSS_KEYS = ("dpo.dpo_beta", "dpo.dpo_label_smoothing", "dpo.orpo_lambda", "distill_alpha", "distill_temperature")
_RECIPE_KEYS = (
  *("dropout_rate", "lora.lora_dropout", "enable_dropout", "use_qk_clip", "qk_clip_threshold"),
  *("z_loss_multiplier", "router_z_loss_multiplier", "mtp_loss_scaling_factor", "quantization"),
  *("muon_beta", "muon_weight_decay", "muon_consistent_rms"),
)
_SHORT_RECIPE_KEYS = ("learning_rate", "adam_b1", "adam_b2", "adam_weight_decay")
# A checkpoint has None for these if they were `auto`. Before rows of version 3, it had these values instead.
_FORMERLY_AUTO = {"eval_data_columns": ["text"], "eval_split": "validation"}


def recorded_config(config: Config) -> dict[str, Any]:
  """The config as a checkpoint keeps it, with paths that still hold from another working folder."""
  values: dict[str, Any] = config.to_dict() | ({"add_bos": None} if config.leaves_bos_to_tokenizer else {})
  values |= {key: None for key in _FORMERLY_AUTO if config.is_auto(key)}
  for key in ("dataset_path", "eval_dataset_path", "grain_train_files", "grain_eval_files"):
    parts = split_mixture(values[key])
    values[key] = ";".join(storage.absolute(path) + (f",{weight}" if weight else "") for path, weight in parts)
  paths = ["grain_train_mixture_config_path", "load_full_state_path", "chat_template_path"]
  paths += [
    key for key in ("tokenizer_path", "hf_path") if expand(values[key]).exists() and values[key] not in HF_FORMATS
  ]
  if values["hf_path"] in ("", *HF_FORMATS):
    paths += ["hf_data_dir"] if values["hf_data_dir"] else ["hf_train_files", "hf_eval_files"]
  if config.has_own_data:  # so that no command takes the default text for this run's
    del values["dataset_type"]
  return values | {key: storage.absolute(values[key]) for key in paths if values[key]}


def _compared(key: str, value: Any) -> Any:
  is_code = key in (*_CODE_KEYS, *TRAINING_CODE_KEYS) and is_part_name(value)
  return value.partition(":")[2] if is_code else value


def changes(config: Config, metadata: CheckpointMetadata, keys: Iterable[str]) -> list[str]:
  """A line for each of these keys that the checkpoint records with another value."""
  now = recorded_config(config)
  return [
    f"{config.cite(key)}, where the checkpoint has {metadata.config[key]!r}"
    for key in keys
    if key in now and key in metadata.config and _compared(key, metadata.config[key]) != _compared(key, now[key])
  ]


def _keys_of_model(config: Config) -> tuple[str, ...]:
  """Those that change what it computes. Some only say how weights are stored, unless the family reads them."""
  family = config.model.family
  return (*MODEL_KEYS, *(key for key in keys_affecting(Effect.STACKING) if family and key in family.reads))


def model_changes(config: Config, metadata: CheckpointMetadata) -> list[str]:
  """A transform that the checkpoint lacks is none: it is there to be applied to stored weights."""
  ignored = set(unused_keys(config))
  if not metadata.config.get("model_transform"):
    ignored.add("model_transform")
  return changes(config, metadata, [key for key in _keys_of_model(config) if key not in ignored])


def warn_of_changes(config: Config, metadata: CheckpointMetadata, is_resume: bool) -> None:
  of_model = model_changes(config, metadata)
  if of_model:
    warn(f"these weights were trained as another model: {'; '.join(of_model)}.")
  defaults = {key: parse(base_layer()[key]) for key in ("objective", *_RECIPE_KEYS)}  # for releases before these keys
  metadata = metadata.model_copy(update={"config": defaults | metadata.config})
  keys = [*TRAINING_CODE_KEYS, "trainable_parameters_mask", *_LOSS_KEYS, *_RECIPE_KEYS]
  if config.run.quickstart:  # whose short recipe comes and goes with other keys
    keys += [key for key in _SHORT_RECIPE_KEYS if not config.is_set(key)]
  if not (config["dropout_rate"] or config["lora.lora_dropout"]):  # the switch then has nothing to turn off
    keys.remove("enable_dropout")
  if "load_balance_loss_weight" not in unused_keys(config):  # whose default depends on the config's path
    keys.append("load_balance_loss_weight")
  of_training = changes(config, metadata, keys) if is_resume else []
  if of_training:
    warn(f"this run was trained in another way: {'; '.join(of_training)}.")


def warn_of_another_model(config: Config, sections: Iterable[Section]) -> None:
  """`sections` are those that a built-in model in memory was made from."""
  ignored = {*unused_keys(config), *_CODE_KEYS}
  values = {key: getattr(section, attribute_of(key)) for section in sections for key in section.declared()}
  compared = (*_keys_of_model(config), *(["lora.lora_alpha"] if values.get("lora.enable_lora") else []))
  made_with = {key: value for key, value in values.items() if key in compared and key not in ignored}
  lines = [f"{config.cite(key)}, where it has {value!r}" for key, value in made_with.items() if config[key] != value]
  if lines:
    warn(f"the model that fit was given is rebuilt with other keys: {'; '.join(lines)}.")


def _inherit(config: Config, source: str, recorded: dict[str, Any], keys: Iterable[str]) -> Config:
  known = (key for key in keys if recorded.get(key) is not None)
  inherited = {key: recorded[key] for key in known if config[key] == "" or not config.is_set(key)}
  if config.data.chat_template or config.data.chat_template_path:
    inherited = {key: value for key, value in inherited.items() if key not in ("chat_template", "chat_template_path")}
  return with_settings(config, inherited, f"recorded in {source}", OriginKind.CHECKPOINT)


def names_no_model(config: Config) -> bool:
  """Naming only a class of one's own leaves its sizes to a checkpoint."""
  is_named = any(config.is_set(key) for key in MODEL_KEYS if key not in _CODE_KEYS)
  return config.model.model_name == "default" and not config.run.quickstart and not is_named


def inherit_model(config: Config, source: str, metadata: CheckpointMetadata | None) -> Config:
  """A command that only uses the model also takes the length and the type that it was trained with."""
  recorded = metadata.config if metadata else {}
  keys: list[str] = []
  if recorded and names_no_model(config):
    if is_part_name(recorded["decoder_block"]):
      raise UsageError(
        f"{source} is of your own block, {recorded['decoder_block']}. Give the model keys it was trained with."
      )
    for key in _CODE_KEYS:
      if recorded.get(key) and not config[key]:
        raise UsageError(f"{source} is of your own code, {recorded[key]}. Name that with {key}=package.module:name.")

    log("Using the model that the checkpoint records.")
    keys = ["model_name", *(key for key in MODEL_KEYS if key not in _CODE_KEYS), *keys_affecting(Effect.STACKING)]
    if not config.trains:
      keys += ["max_target_length", "dtype"]
  return _inherit(config, source, recorded, keys)


def inherit_prediction_layers(config: Config, source: str, depth: int) -> Config:
  return _inherit(config, source, {"mtp_num_layers": depth}, ["mtp_num_layers"])


def _knows_tokenizer(recorded: dict[str, Any]) -> bool:
  if "dataset_type" not in recorded:  # the data came from Python, perhaps as token ids
    return bool(recorded.get("tokenizer_path") or recorded.get("tokenizer_type"))
  return bool(recorded.get("tokenizer_path")) or recorded["dataset_type"] != "synthetic"


def _names_tokenizer(config: Config, recorded: dict[str, Any]) -> bool:
  """One that only follows from `model_name` gives way to the checkpoint's."""
  is_guessed = config.data.tokenizer_path and config.origin("tokenizer_path").kind is OriginKind.DEFAULT
  if is_guessed and recorded.get("tokenizer_path"):  # `tokenizer_type` may be what led to the guess
    return False
  is_implied = not config.is_set("tokenizer_path") and _knows_tokenizer(recorded)
  return bool(config.data.tokenizer_type or (config.data.tokenizer_path and not is_implied))


def _with_moved_tokenizer(config: Config, metadata: CheckpointMetadata) -> CheckpointMetadata:
  """A tokenizer that lay with LoRA's base is looked for where the keys now say that the base is."""
  was_with_base = metadata.base and metadata.config.get("tokenizer_path") == metadata.base.source
  if not was_with_base or config.origin("tokenizer_path").kind is OriginKind.DEFAULT or not config.data.tokenizer_path:
    return metadata
  return metadata.model_copy(update={"config": metadata.config | {"tokenizer_path": config.data.tokenizer_path}})


def inherit_tokenizer(config: Config, source: str, metadata: CheckpointMetadata | None) -> Config:
  """Leaves both of its keys empty if the tokenizer is unknown."""
  if not (metadata and _knows_tokenizer(metadata.config)) or _names_tokenizer(config, metadata.config):
    return config
  metadata = _with_moved_tokenizer(config, metadata)
  kind = metadata.config["tokenizer_type"] or ("" if metadata.config["tokenizer_path"] else "bytes")
  return _inherit(config, source, metadata.config | {"tokenizer_type": kind}, _TOKENIZER_KEYS)


def _recorded_data_keys(metadata: CheckpointMetadata) -> dict[str, Any]:
  if (metadata.rows_version or 0) >= 3:
    return metadata.config
  return metadata.config | {key: None for key, value in _FORMERLY_AUTO.items() if metadata.config.get(key) == value}


def _refuse_unknown_data(config: Config, source: str, recorded: dict[str, Any], names_data: bool) -> None:
  missing = []
  if not names_data and "dataset_type" not in recorded:
    missing.append("data (dataset_path=GLOB, or dataset_type=synthetic)")
  lacks_tokenizer = not _names_tokenizer(config, recorded) and not _knows_tokenizer(recorded)
  if lacks_tokenizer and config.data.tokenize_train_data and (names_data or missing):
    missing.append("tokenizer (tokenizer_path=NAME, or tokenizer_type=bytes)")
  if missing:
    raise UsageError(f"{source} does not record what it was trained with. Name the {' and the '.join(missing)}.")


def _with_kind_of_dataset_path(config: Config, source: str, recorded: dict[str, Any]) -> Config:
  """Whether it holds text or TFDS's data sets, where no key says: as a run on it has recorded, or as it is found."""
  path = config.data.dataset_path
  if not path or config.is_set("dataset_type") or config.is_set("dataset_name"):
    return config
  if "dataset_type" not in recorded or recorded.get("dataset_path") != storage.absolute(path):
    return after_a_look_into_bucket(config)
  if "tfds" in (config.data.kind, recorded["dataset_type"]):
    return _inherit(config, source, recorded, ["dataset_type", "dataset_name"])
  return config


def inherit_data(config: Config, source: str, metadata: CheckpointMetadata | None) -> Config:
  """Trained weights never meet the default text or tokenizer by accident: these are named, or as recorded."""
  config = _with_kind_of_dataset_path(config, source, metadata.config if metadata else {})
  data = config.data
  if not source or data.kind == "synthetic":
    return config
  if config.has_own_data:
    return inherit_tokenizer(config, source, metadata)

  recorded = _recorded_data_keys(_with_moved_tokenizer(config, metadata)) if metadata else {}
  names_data = data.kind != "built-in" or (config.command == "evaluate" and data.names_held_out)
  if data.hf_path and config.origin("hf_path").kind is OriginKind.DEFAULT:  # that of MaxText's sft.yml or dpo.yml
    names_data = not any(config[key] and recorded.get(key) for key in ("use_sft", "use_dpo"))
  _refuse_unknown_data(config, source, recorded, names_data)

  wanted = {}
  if not names_data:
    wanted["data"] = _DATA_KEYS
  if not _names_tokenizer(config, recorded):
    wanted["tokenizer"] = _TOKENIZER_KEYS
  keys = [key for group in wanted.values() for key in group if key in recorded]
  if keys:
    log(f"Using the {' and '.join(wanted)} that the checkpoint records.")
  if config.command == "evaluate" and data.use_sft:
    keys.append("sft_train_on_completion_only")

  config = _inherit(config, source, recorded, keys)
  validation.check(config, reads_text=config.data.kind != "synthetic")
  return config


def row_changes(config: Config, metadata: CheckpointMetadata, dataset: Dataset) -> list[str]:
  """Why row i would not be what it was before the checkpoint."""
  order_keys = _ORDER_KEYS
  if config.has_own_data:
    order_keys = ("max_target_length",)
  elif dataset.fingerprint is None:
    order_keys = keys_affecting(Effect.SYNTHETIC_ROWS)
  found = changes(config, metadata, order_keys)

  if metadata.data_fingerprint != dataset.fingerprint:
    causes = changes(config, metadata, _TOKEN_KEYS)
    remark = "" if causes or config.has_own_data else ", though their keys are"
    found += [f"the tokens are not the same{remark}", *causes]
  return found


def _may_be_read_differently(config: Config, metadata: CheckpointMetadata, dataset: Dataset) -> bool:
  """Whether what may be the same files, read by the same keys, gave an earlier release other tokens."""
  is_earlier = metadata.rows_version is not None and metadata.rows_version < ROWS_VERSION
  return (
    is_earlier and metadata.data_fingerprint != dataset.fingerprint and not changes(config, metadata, _READING_KEYS)
  )


@contextlib.contextmanager
def explaining_upgrade(metadata: CheckpointMetadata | None) -> Iterator[None]:
  """Data that an earlier release trained on may be refused today."""
  try:
    yield
  except UsageError as error:
    if isinstance(error, Outage) or not metadata or (metadata.rows_version or ROWS_VERSION) >= ROWS_VERSION:
      raise
    raise UsageError(
      f"{error}\nAn earlier release began this run. If it read this same data, finish with that release; or mend the "
      "data and add allow_data_change=true. The checkpoint is untouched."
    ) from None


def _batch_changes(spec: RunSpec, metadata: CheckpointMetadata) -> list[str]:
  config = spec.config
  if not metadata.global_batch or metadata.global_batch == spec.global_batch:
    return []
  is_planned = config.origin("gradient_accumulation_steps").kind is OriginKind.PLANNER  # from the user's single pass
  same = metadata.global_batch / spec.target.devices / (1 if is_planned else config.run.gradient_accumulation_steps)
  return [
    f"the global batch is {spec.global_batch} rows, where the checkpoint has {metadata.global_batch}; "
    f"per_device_batch_size={same:.10g} gives that"
  ]


def _goes_on_reread(config: Config, metadata: CheckpointMetadata, dataset: Dataset) -> bool:
  has_same_keys = not changes(config, metadata, (*_TOKEN_KEYS, *_ORDER_KEYS))
  has_more = metadata.rows_consumed < (dataset.count or 0)
  return _may_be_read_differently(config, metadata, dataset) and has_same_keys and has_more


def row_reached(config: Config, metadata: CheckpointMetadata, dataset: Dataset) -> int:
  """Where the data goes on. Other rows start from their first, unless only this release's reading has changed them."""
  goes_on = _goes_on_reread(config, metadata, dataset) or not row_changes(config, metadata, dataset)
  return metadata.rows_consumed if goes_on else 0


def first_row(spec: RunSpec, metadata: CheckpointMetadata, dataset: Dataset, is_own: bool) -> int:
  """`row_reached`, for a run that is allowed to go on with this data."""
  config = spec.config
  differences = row_changes(config, metadata, dataset)
  is_reread = _may_be_read_differently(config, metadata, dataset)
  goes_on = _goes_on_reread(config, metadata, dataset)
  row = row_reached(config, metadata, dataset)

  remedy = "Give the data it was trained with, or add allow_data_change=true if you mean it."
  caveat = " If the rows have moved, some are repeated or left out in this epoch." if goes_on else ""
  if is_reread:
    differences.append(
      'an earlier release began this run, and this one may read the data differently (see "Upgrading" in '
      "docs/architecture.md)"
    )
    remedy = (
      "Finish with the release that began the run, on its data, or add allow_data_change=true to go on with the new "
      f"tokens, from their row {row:,}.{caveat}"
    )
  differences += _batch_changes(spec, metadata)

  keeps_order = is_own or config.optimizer.cooldown_steps > 0
  if differences and keeps_order and not config.checkpoints.allow_data_change:
    cited = config.cite("run_name" if is_own else "cooldown_steps")
    raise UsageError("\n".join([f"{cited} would resume with other data:", *differences, remedy]))
  if differences and (keeps_order or goes_on):
    warn(f"resuming with other data, from its row {row:,}: {'; '.join(differences)}.{caveat}")
  return row
