"""Whether a run goes on with the model and data of the checkpoint that it starts from."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from MaxText.checkpoint.metadata import CheckpointMetadata
from MaxText.config import Config, validation
from MaxText.config.datasets import HF_FORMATS, SOURCE_KEYS
from MaxText.config.loader import with_settings
from MaxText.config.mixtures import split_mixture
from MaxText.config.sections.model import AttentionKeys, ExpertKeys, ModelKeys
from MaxText.config.sources import OriginKind
from MaxText.config.unused import unused_keys
from MaxText.data.corpus import ROWS_VERSION
from MaxText.data.dataset import Dataset
from MaxText.data.sources.files import Outage
from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.hardware.host import expand
from MaxText.system.log import log, warn
from MaxText.training.setup.run_spec import RunSpec

_DATA_KEYS = (
  "dataset_type",
  *SOURCE_KEYS,
  "train_data_columns",
  "eval_data_columns",
  "tokenize_train_data",
  "tokenize_eval_data",
  "token_file_dtype",
  "use_sft",
  "sft_train_on_completion_only",
)
TOKENIZER_KEYS = (
  "tokenizer_type",
  "tokenizer_path",
  "add_bos",
  "add_eos",
  "chat_template",
  "chat_template_path",
  "chat_template_date",
)
_TOKEN_KEYS = [key for key in (*_DATA_KEYS, *TOKENIZER_KEYS) if "eval" not in key]
_READING_KEYS = [key for key in _TOKEN_KEYS if not key.endswith(("_path", "_files", "_dir"))]  # files may be moved
_ORDER_KEYS = ("max_target_length", "data_shuffle_seed", "packing", "max_segments_per_seq", "enable_data_shuffling")
STACKING_KEYS = ("scan_layers", "param_scan_axis")
_NOT_ARCHITECTURE = (
  "model_name",
  "override_model_config",
  "load_balance_loss_weight",
  "capacity_factor",
  "routed_bias_update_rate",
  *STACKING_KEYS,
)
MODEL_KEYS = [
  key for part in (ModelKeys, AttentionKeys, ExpertKeys) for key in part.model_fields if key not in _NOT_ARCHITECTURE
]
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
  return values | {key: storage.absolute(values[key]) for key in paths if values[key]}


def changes(config: Config, record: CheckpointMetadata, keys: Iterable[str]) -> list[str]:
  now = recorded_config(config)
  return [
    f"{config.cite(key)}, where the checkpoint has {record.config[key]!r}"
    for key in keys
    if record.config.get(key, now[key]) != now[key]
  ]


def model_changes(config: Config, record: CheckpointMetadata) -> list[str]:
  idle = unused_keys(config)
  return changes(config, record, (key for key in MODEL_KEYS if key not in idle))


def _inherit(config: Config, source: str, recorded: dict[str, Any], keys: Iterable[str]) -> Config:
  known = (key for key in keys if recorded.get(key) is not None)
  inherited = {key: recorded[key] for key in known if config[key] == "" or not config.is_set(key)}
  if config.data.chat_template or config.data.chat_template_path:
    inherited = {key: value for key, value in inherited.items() if key not in ("chat_template", "chat_template_path")}
  return with_settings(config, inherited, f"recorded in {source}", OriginKind.CHECKPOINT)


def names_no_model(config: Config) -> bool:
  return config.model.model_name == "default" and not config.run.quickstart and not any(map(config.is_set, MODEL_KEYS))


def inherit_model(config: Config, source: str, record: CheckpointMetadata | None) -> Config:
  """A command that only uses the model also takes the length and the type that it was trained with."""
  recorded, keys = record.config if record else {}, list[str]()
  if recorded and names_no_model(config):
    if ":" in recorded["decoder_block"]:  # a checkpoint must not choose the code that is run
      raise UsageError(
        f"{source} is of your own block, {recorded['decoder_block']}. Give the model keys it was trained with."
      )
    log("Using the model that the checkpoint records.")
    keys += ["model_name", *MODEL_KEYS, *STACKING_KEYS]
    keys += ["max_target_length", "dtype"] if config.command not in ("train", "train_compile", "plan") else []
  return _inherit(config, source, recorded, keys)


def _knows_tokenizer(recorded: dict[str, Any]) -> bool:
  return bool(recorded.get("tokenizer_path")) or recorded.get("dataset_type", "synthetic") != "synthetic"


def _names_tokenizer(config: Config, recorded: dict[str, Any]) -> bool:
  """The one that `model_name=hf:` implies gives way to the checkpoint's."""
  is_implied = not config.is_set("tokenizer_path") and _knows_tokenizer(recorded)
  return bool(config.data.tokenizer_type or (config.data.tokenizer_path and not is_implied))


def inherit_tokenizer(config: Config, source: str, record: CheckpointMetadata | None) -> Config:
  """Leaves both of its keys empty if the tokenizer is unknown."""
  if not (record and _knows_tokenizer(record.config)) or _names_tokenizer(config, record.config):
    return config
  kind = record.config["tokenizer_type"] or ("" if record.config["tokenizer_path"] else "bytes")
  return _inherit(config, source, record.config | {"tokenizer_type": kind}, TOKENIZER_KEYS)


def _recorded_data_keys(record: CheckpointMetadata) -> dict[str, Any]:
  if (record.rows_version or 0) >= 3:
    return record.config
  return record.config | {key: None for key, value in _FORMERLY_AUTO.items() if record.config.get(key) == value}


def inherit_data(config: Config, source: str, record: CheckpointMetadata | None) -> Config:
  """Trained weights never meet the default text or tokenizer by accident: these are named, or as recorded."""
  data = config.data
  if not source or data.kind == "synthetic":
    return config
  recorded = _recorded_data_keys(record) if record else {}
  names_data, names_tokenizer = data.kind != "built-in", _names_tokenizer(config, recorded)
  names_data |= config.command == "evaluate" and data.names_held_out
  missing = [] if names_data or "dataset_type" in recorded else ["data (dataset_path=GLOB, or dataset_type=synthetic)"]
  if not names_tokenizer and data.tokenize_train_data and not _knows_tokenizer(recorded) and (names_data or missing):
    missing.append("tokenizer (tokenizer_path=NAME, or tokenizer_type=bytes)")
  if missing:
    raise UsageError(f"{source} does not record what it was trained with. Name the {' and the '.join(missing)}.")
  wanted = {"data": () if names_data else _DATA_KEYS, "tokenizer": () if names_tokenizer else TOKENIZER_KEYS}
  if keys := [key for group in wanted.values() for key in group if key in recorded]:
    log(f"Using the {' and '.join(name for name, group in wanted.items() if group)} that the checkpoint records.")
  keys += ["sft_train_on_completion_only"] if config.command == "evaluate" and data.use_sft else []
  config = _inherit(config, source, recorded, keys)
  validation.check(config, config.command, reads_text=config.data.kind != "synthetic")
  return config


def row_changes(config: Config, record: CheckpointMetadata, rows: Dataset) -> list[str]:
  """Why row i would not be what it was before the checkpoint."""
  found = changes(config, record, _ORDER_KEYS[:2] if rows.count is None else _ORDER_KEYS)
  if record.data_fingerprint != rows.fingerprint:
    causes = changes(config, record, _TOKEN_KEYS)
    found += ["the tokens are not the same" + ("" if causes else ", though their keys are"), *causes]
  return found


def _may_be_read_differently(config: Config, record: CheckpointMetadata, rows: Dataset) -> bool:
  """Whether what may be the same files, read by the same keys, gave an earlier release other tokens."""
  is_earlier = record.rows_version is not None and record.rows_version < ROWS_VERSION
  return is_earlier and record.data_fingerprint != rows.fingerprint and not changes(config, record, _READING_KEYS)


@contextlib.contextmanager
def explaining_upgrade(record: CheckpointMetadata | None) -> Iterator[None]:
  """Data that an earlier release trained on may be refused today."""
  try:
    yield
  except UsageError as refusal:
    if isinstance(refusal, Outage) or not record or (record.rows_version or ROWS_VERSION) >= ROWS_VERSION:
      raise
    raise UsageError(
      f"{refusal}\nAn earlier release began this run. If it read this same data, finish with that release; or mend the "
      "data and add allow_data_change=true. The checkpoint is untouched."
    ) from None


def _batch_changes(spec: RunSpec, record: CheckpointMetadata) -> list[str]:
  config = spec.config
  if not record.global_batch or record.global_batch == spec.global_batch:
    return []
  is_planned = config.origin("gradient_accumulation_steps").kind is OriginKind.PLANNER  # from the user's single pass
  same = record.global_batch / spec.target.devices / (1 if is_planned else config.run.gradient_accumulation_steps)
  return [
    f"the global batch is {spec.global_batch} rows, where the checkpoint has {record.global_batch}; "
    f"per_device_batch_size={same:.10g} gives that"
  ]


def first_row(spec: RunSpec, record: CheckpointMetadata, rows: Dataset, is_own: bool) -> int:
  """Where the data goes on. Other rows start from their first, unless only this release's reading has changed them."""
  config = spec.config
  differences = row_changes(config, record, rows)
  is_reread = _may_be_read_differently(config, record, rows)
  has_same_keys = not changes(config, record, (*_TOKEN_KEYS, *_ORDER_KEYS))
  goes_on = is_reread and has_same_keys and record.rows_consumed < (rows.count or 0)
  row = record.rows_consumed if goes_on or not differences else 0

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
  differences += _batch_changes(spec, record)

  if differences and is_own and not config.checkpoints.allow_data_change:
    raise UsageError("\n".join([f"{config.cite('run_name')} would resume with other data:", *differences, remedy]))
  if differences and (is_own or goes_on):
    warn(f"resuming with other data, from its row {row:,}: {'; '.join(differences)}.{caveat}")
  return row
