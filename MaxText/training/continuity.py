"""Whether a run goes on with the model and data of the checkpoint that it starts from."""

from collections.abc import Iterable
from typing import Any

from etils import epath

from MaxText import storage
from MaxText.checkpoint.record import Record
from MaxText.config import Config, validation
from MaxText.config.datasets import HF_FORMATS, SOURCE_KEYS
from MaxText.config.loader import with_settings
from MaxText.config.model_keys import Attention, Experts, Model
from MaxText.data.rows import Rows
from MaxText.data.sources import split_mixture
from MaxText.hardware.host import expand
from MaxText.messages import Refusal, log, warn
from MaxText.program.plan import Plan

_DATA_KEYS = (
  "dataset_type",
  *SOURCE_KEYS,
  "train_data_columns",
  "eval_data_columns",
  "tokenize_train_data",
  "tokenize_eval_data",
)
_TOKENIZER_KEYS = ("tokenizer_type", "tokenizer_path", "add_bos", "add_eos")
_ORDER_KEYS = ("max_target_length", "data_shuffle_seed", "packing", "max_segments_per_seq", "enable_data_shuffling")
_NOT_ARCHITECTURE = ("model_name", "override_model_config", "load_balance_loss_weight")
MODEL_KEYS = [key for part in (Model, Attention, Experts) for key in part.model_fields if key not in _NOT_ARCHITECTURE]


def recorded_config(config: Config) -> dict[str, Any]:
  """The config as a checkpoint keeps it, with paths that still hold from another working folder."""
  values = config.to_dict()
  for key in ("dataset_path", "eval_dataset_path", "grain_train_files", "grain_eval_files"):
    parts = split_mixture(values[key])
    values[key] = ";".join(storage.absolute(path) + (f",{weight}" if weight else "") for path, weight in parts)
  paths = ["grain_train_mixture_config_path", "load_full_state_path"]
  paths += [
    key for key in ("tokenizer_path", "hf_path") if expand(values[key]).exists() and values[key] not in HF_FORMATS
  ]
  if values["hf_path"] in ("", *HF_FORMATS):
    paths += ["hf_data_dir"] if values["hf_data_dir"] else ["hf_train_files", "hf_eval_files"]
  return values | {key: storage.absolute(values[key]) for key in paths if values[key]}


def changes(config: Config, record: Record, keys: Iterable[str]) -> list[str]:
  now = recorded_config(config)
  return [
    f"{config.cite(key)}, where the checkpoint has {record.config[key]!r}"
    for key in keys
    if record.config.get(key, now[key]) != now[key]
  ]


def inherit_data(config: Config, items: epath.Path | None, record: Record | None) -> Config:
  """Trained weights never meet the default text or tokenizer by accident: these are named, or as recorded."""
  data = config.data
  if items is None or data.kind == "synthetic":
    return config
  recorded = record.config if record else {}
  names_data, names_tokenizer = data.kind != "built-in", data.tokenizer_type or data.tokenizer_path
  missing = [] if names_data or recorded else ["data (dataset_path=GLOB, or dataset_type=synthetic)"]
  if not names_tokenizer and data.tokenize_train_data and recorded.get("dataset_type", "synthetic") == "synthetic":
    missing += ["tokenizer (tokenizer_path=NAME, or tokenizer_type=bytes)"] if names_data or not recorded else []
  if missing:
    raise Refusal(
      f"The checkpoint {items} does not record what it was trained with. Name the {' and the '.join(missing)}."
    )
  wanted = {"data": () if names_data else _DATA_KEYS, "tokenizer": () if names_tokenizer else _TOKENIZER_KEYS}
  keys = [key for group in wanted.values() for key in group if key in recorded]
  if keys:
    log(f"Using the {' and '.join(name for name, group in wanted.items() if group)} that the checkpoint records.")
  inherited = {key: recorded[key] for key in keys if config[key] == "" or not config.is_set(key)}
  config = with_settings(config, inherited, f"recorded in {items}")
  validation.check(config, "train", reads_text=config.data.kind != "synthetic")
  return config


def row_changes(config: Config, record: Record, rows: Rows) -> list[str]:
  """Why row i would not be what it was before the checkpoint."""
  found = changes(config, record, _ORDER_KEYS[:2] if rows.count is None else _ORDER_KEYS)
  if record.data_fingerprint != rows.fingerprint:
    causes = changes(config, record, (key for key in (*_DATA_KEYS, *_TOKENIZER_KEYS) if "eval" not in key))
    found += ["the tokens are not the same" + ("" if causes else ", though their keys are"), *causes]
  return found


def first_row(plan: Plan, record: Record, rows: Rows, is_own: bool) -> int:
  """Where the data goes on. Other rows start from their first."""
  config = plan.config
  differences = row_changes(config, record, rows)
  row = 0 if differences else record.rows_consumed
  if record.global_batch not in (None, plan.global_batch):
    assert record.global_batch
    same = record.global_batch / plan.target.devices / config.run.gradient_accumulation_steps
    differences.append(
      f"the global batch is {plan.global_batch} rows, where the checkpoint has {record.global_batch}; "
      f"per_device_batch_size={same:.10g} gives that"
    )
  if differences and is_own:
    if not config.checkpoints.allow_data_change:
      remedy = "Give the data it was trained with, or add allow_data_change=true if you mean it."
      raise Refusal("\n".join([f"{config.cite('run_name')} would resume with other data:", *differences, remedy]))
    warn(f"resuming with other data, from its row {row:,}: {'; '.join(differences)}.")
  return row
