"""Which keys each kind of data reads, and the checks on them."""

from collections.abc import Iterator

from MaxText.config.maxtext.tokenizers import is_absent_asset
from MaxText.config.schema import Config
from MaxText.config.sections.data import HF_FORMATS, DataKeys
from MaxText.config.teacher import cite_teacher
from MaxText.system.parts import is_part_name

# The keys that say where each kind of data is.
KEYS_OF_KIND = {
  "text": ("dataset_path", "eval_dataset_path"),
  "tfds": ("dataset_path", "dataset_name", "eval_dataset_name", "train_split", "eval_split"),
  "hf": (
    "hf_path",
    "hf_name",
    "hf_data_dir",
    "hf_train_files",
    "hf_eval_split",
    "hf_eval_files",
    "train_split",
    "eval_split",
  ),
  "grain": ("grain_train_files", "grain_eval_files", "grain_train_mixture_config_path", "grain_file_type"),
}
SOURCE_KEYS = [key for key in DataKeys.model_fields if any(key in keys for keys in KEYS_OF_KIND.values())]


def _format_problems(config: Config) -> Iterator[str]:
  data = config.data
  cite = config.cite
  if data.kind == "c4_mlperf":
    yield f"{cite('dataset_type')} is not supported. dataset_type=tfds reads the same files."
  for key in ("train_data_columns", "eval_data_columns"):
    if len(config[key]) > 1 and not (data.use_sft or data.use_dpo):
      yield f"{cite(key)} names several fields, which only use_sft=true or use_dpo=true reads. Name one."
    if len(config[key]) == 1 and data.use_dpo and not data.use_sft and list(config[key]) != ["text"]:
      yield f"{cite(key)} names one field, but {cite('use_dpo')} reads [prompt,chosen,rejected] or [chosen,rejected]."
  if data.chat_template and data.chat_template_path:
    yield f"{cite('chat_template_path')} and chat_template are both set. Keep one."


def _source_problems(config: Config, command: str) -> Iterator[str]:
  data = config.data
  kind = data.kind
  cite = config.cite
  if kind in ("text", "tfds") and not data.dataset_path:
    what = "GLOB, which names the files" if kind == "text" else "FOLDER, under which the data set is prepared"
    yield f"{cite('dataset_type')} needs dataset_path={what}."
  if kind == "hf" and data.hf_path in ("", *HF_FORMATS) and not data.hf_train_files:
    yield "dataset_type=hf needs hf_path=ORG/NAME for a data set, or hf_train_files=GLOB for files."
  if kind == "grain" and bool(data.grain_train_files) == bool(data.grain_train_mixture_config_path):
    yield "dataset_type=grain needs either grain_train_files=GLOB or grain_train_mixture_config_path=FILE. Set one."
  if config.measures_eval_loss and not data.has_evaluation_data:
    key = {"hf": "hf_eval_files", "grain": "grain_eval_files"}.get(kind, "eval_dataset_path")
    or_splits = ", or dataset_type=tfds if dataset_path is a root of TFDS" if kind == "text" else ""
    yield f"{cite('eval_interval')} needs text to evaluate on. Add {key}=GLOB{or_splits}."

  if command == "prepare_data" and kind == "built-in":
    yield "No data is named. Add dataset_path=GLOB, or the keys of another dataset_type."
  if command == "prepare_data" and data.prepare_worker >= data.prepare_num_workers:
    yield f"{cite('prepare_worker')} counts from 0, so it must be below {cite('prepare_num_workers')}."


def _tokenizer_problems(config: Config) -> Iterator[str]:
  data = config.data
  cite = config.cite
  if is_absent_asset(data.tokenizer_path):
    yield (
      f"{cite('tokenizer_path')} does not exist, and is none of MaxText's files that the hub is known to have. "
      "Copy the file, or name its model on the hub: tokenizer_path=ORG/NAME."
    )
  elif data.tokenizer_type not in ("", "bytes") and not data.tokenizer_path:
    yield f"{cite('tokenizer_type')} needs tokenizer_path: the tokenizer's file, its folder or a Hugging Face name."
  elif data.tokenizer_type == "bytes" and data.tokenizer_path:
    yield f"{cite('tokenizer_type')} reads no file, but {cite('tokenizer_path')} names one. Remove one of the two."


def objective_problems(config: Config) -> Iterator[str]:
  """Keys that each choose the loss, or how records are read, and exclude each other."""
  chosen = [config.cite("use_dpo")] if config.data.use_dpo else []
  if chosen and config.data.use_sft:
    yield f"{chosen[0]} reads pairs, and {config.cite('use_sft')} conversations. Keep one, and run the other next."
  if config.has_teacher:
    chosen.append(cite_teacher(config))
  if is_part_name(config.optimizer.objective):
    chosen.append(config.cite("objective"))
  if len(chosen) > 1:
    yield f"{' and '.join(chosen)} each choose the loss. Keep one."


def problems(config: Config, command: str) -> Iterator[str]:
  """The checks for a command that reads the text that the keys name."""
  yield from objective_problems(config)
  yield from _format_problems(config)
  if not (command == "evaluate" and config.data.names_held_out):  # then it needs no training data
    yield from _source_problems(config, command)
  yield from _tokenizer_problems(config)


def problems_with_own_data(config: Config) -> Iterator[str]:
  """The checks when `fit` is given the training data. Keys may then name only data to evaluate on."""
  data = config.data
  training_keys = ["dataset_type", "dataset_path", "hf_train_files", "grain_train_files"]
  training_keys += ["grain_train_mixture_config_path"]
  if not (data.hf_eval_files or data.hf_eval_split):
    training_keys += ["hf_path"]
  for key in training_keys:
    if config[key]:
      yield f"{config.cite(key)} names training data, and so does the argument `data` of fit. Keep one."

  yield from _tokenizer_problems(config)
  if not config.measures_eval_loss:
    return
  if not data.names_held_out:
    yield (
      f"{config.cite('eval_interval')} needs text to evaluate on, and the argument `data` of fit is only for training. "
      "Add eval_dataset_path=GLOB, or evaluate in a hook."
    )
  yield from _format_problems(config)
