"""Where a run starts: from its own newest checkpoint, from a named one, or from scratch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax

from MaxText.checkpoint import restore
from MaxText.checkpoint.store import Record, newest_items, read_record
from MaxText.config import Config, validation
from MaxText.config.loader import with_settings
from MaxText.config.schema import Attention, Experts, Model
from MaxText.data.rows import Rows
from MaxText.hardware.host import expand
from MaxText.messages import Refusal, log, warn
from MaxText.training.step import State, Steps

_SOURCE_KEYS = ("dataset_type", "dataset_path", "eval_dataset_path", "train_data_columns", "eval_data_columns")
_TOKENIZER_KEYS = ("tokenizer_type", "tokenizer_path", "add_bos", "add_eos")
_ORDER_KEYS = ("max_target_length", "packing", "max_segments_per_seq", "enable_data_shuffling", "data_shuffle_seed")
_NOT_ARCHITECTURE = ("model_name", "override_model_config", "load_balance_loss_weight")
_MODEL_KEYS = [key for part in (Model, Attention, Experts) for key in part.model_fields if key not in _NOT_ARCHITECTURE]


@dataclass(frozen=True)
class Start:
  items: Path | None = None
  record: Record | None = None
  whole: bool = False  # with the optimizer's state and the step
  resumed: bool = False  # from this run's own folder


def run_folder(config: Config) -> Path:
  return expand(config.run.base_output_directory).resolve() / config.run.run_name


def recorded_config(config: Config) -> dict[str, Any]:
  """The config as a checkpoint keeps it, with paths that still hold from another working folder."""
  values = config.to_dict()
  for key in ("dataset_path", "eval_dataset_path", "tokenizer_path"):
    path = expand(values[key])
    if values[key] and (key != "tokenizer_path" or path.exists()):
      values[key] = str(path.absolute())
  return values


def _changes(config: Config, record: Record, keys: Any) -> list[str]:
  now = recorded_config(config)
  return [
    f"{config.cite(key)}, where the checkpoint has {record.config[key]!r}"
    for key in keys
    if record.config.get(key, now[key]) != now[key]
  ]


def named_start(config: Config) -> Start:
  for key in ("load_parameters_path", "load_full_state_path"):
    if config[key]:
      items = restore.find_items(config[key], config.cite(key))
      return Start(items, read_record(items), whole=key == "load_full_state_path")
  return Start()


def find_start(config: Config) -> Start:
  items = newest_items(run_folder(config) / "checkpoints") if config.checkpoints.enable_checkpointing else None
  if items is None:
    return named_start(config)
  record = read_record(items)
  if record and (changes := _changes(config, record, _MODEL_KEYS)):
    remedy = "Give the keys it was trained with to resume it, or another run_name to start anew."
    raise Refusal(
      "\n".join([f"{config.cite('run_name')} has a checkpoint of another model, {items}:", *changes, remedy])
    )
  return Start(items, record, whole=True, resumed=True)


def inherit_data(config: Config, start: Start) -> Config:
  """Trained weights never meet the default text or tokenizer by accident: these are named, or as recorded."""
  data = config.data
  if start.items is None or data.dataset_type == "synthetic":
    return config
  recorded = start.record.config if start.record else {}
  names_tokenizer, was_synthetic = (
    data.tokenizer_type or data.tokenizer_path,
    recorded.get("dataset_type") == "synthetic",
  )
  missing = [] if data.dataset_path or recorded else ["data (dataset_path=GLOB, or dataset_type=synthetic)"]
  if not names_tokenizer and (not recorded or (was_synthetic and data.dataset_path)):
    missing.append("tokenizer (tokenizer_path=NAME, or tokenizer_type=bytes)")
  if missing:
    raise Refusal(
      f"The checkpoint {start.items} does not record what it was trained with. Name the {' and the '.join(missing)}."
    )
  keys = (() if data.dataset_path else _SOURCE_KEYS) + (() if names_tokenizer else _TOKENIZER_KEYS)
  if keys:
    what = " and ".join(
      name for name, key in (("data", "dataset_path"), ("tokenizer", "tokenizer_path")) if key in keys
    )
    log(f"Using the {what} that the checkpoint records.")
  inherited = {key: recorded[key] for key in keys if config[key] == "" or not config.is_set(key)}
  config = with_settings(config, inherited, f"recorded in {start.items}")
  validation.check(config, "train", reads_text=config.data.dataset_type != "synthetic")
  return config


def first_row(config: Config, start: Start, rows: Rows) -> int:
  if not (start.whole and start.record):
    return 0
  changes = _changes(config, start.record, _ORDER_KEYS)
  changes += ["the tokens are not the same"] if start.record.data_checksum != rows.checksum else []
  if changes and not start.resumed:
    return 0
  if changes:
    warn(f"the rows differ from those before the checkpoint, so text may repeat or be skipped: {'; '.join(changes)}.")
  return start.record.rows_consumed


def _wanted(steps: Steps, start: Start) -> State:
  return steps.abstract_state if start.whole else {"params": steps.abstract_state["params"]}


def check_start(steps: Steps, start: Start) -> None:
  if start.items:
    restore.check_fits(start.items, _wanted(steps, start))
  if start.record and (changes := _changes(steps.config, start.record, _MODEL_KEYS)):
    warn(f"these weights were trained as another model: {'; '.join(changes)}.")


def load_params(steps: Steps, start: Start) -> Any:
  if start.items is None:
    return steps.initial_params()
  return restore.restore(start.items, {"params": steps.abstract_state["params"]})["params"]


def load_state(steps: Steps, start: Start) -> State:
  if start.items is None or not start.whole:
    if start.items:
      log(f"Starting from the weights in {start.items}.")
    return steps.initial_state(load_params(steps, start))
  state = restore.restore(start.items, steps.abstract_state)
  log(f"Resuming at step {jax.device_get(state['step'])} from {start.items}.")
  return state
