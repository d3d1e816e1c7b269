"""The data and the tokenizer that MaxText takes where a command names none.

They never replace what a command means here: text under `dataset_path`, the first run, or a byte tokenizer for a small
vocabulary. So they apply under MaxText's config paths, and elsewhere only where the command could not run without them.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from MaxText.config.maxtext import tokenizers
from MaxText.config.maxtext.config_paths import SFT_DATA
from MaxText.config.schema import Config
from MaxText.config.sections.data import DataKeys
from MaxText.config.sources import CONFIGS, Layer, Origin, OriginKind, Setting, read_yaml
from MaxText.system import storage
from MaxText.system.log import warn

_C4 = ("c4/en:3.0.1", "c4/en:3.1.0")  # the `dataset_name` of each version
IMPLIED_KEYS = ("dataset_type", "dataset_name", "tokenizer_path", "tokenizer_type")  # by a root of TFDS
_FILES = re.compile(r".*([*?\[;,].*|/[^/]+\.[A-Za-z]\w*)")  # a glob, a mixture, or a name with a suffix


def split_off(layers: Sequence[Layer]) -> tuple[list[Layer], Layer]:
  """The packaged layers without MaxText's keys of data and tokenizer, and those keys, which `implied` offers later."""
  offered = {
    key: setting
    for layer in layers
    for key, setting in layer.items()
    if key in DataKeys.model_fields and setting.origin.place.startswith("configs/maxtext/")
  }
  kept = [{key: setting for key, setting in layer.items() if key not in offered} for layer in layers]
  return kept, offered


def _default(key: str, value: str, reason: str) -> Layer:
  return {key: Setting(key, value, Origin(OriginKind.DEFAULT, reason))}


def _possible_root(config: Config) -> str:
  """`dataset_path`, if no key says what it holds, and it may be a folder of plain documents."""
  data = config.data
  root = data.dataset_path.rstrip("/")
  without_bucket = re.sub(r"^\w+://[^/]*", "", root)
  is_settled = config.origin("dataset_type").kind is not OriginKind.DEFAULT and data.dataset_type
  return "" if is_settled or data.use_sft or data.use_dpo or _FILES.fullmatch(f"/{without_bucket}") else root


def unseen_root(config: Config) -> str:
  """`dataset_path`, if only a look into a bucket can tell whether it holds text or is a root of TFDS."""
  root = _possible_root(config)
  return root if storage.is_remote(root) and not config.is_set("dataset_name") else ""


def _c4_under(root: str, first_choice: str, is_folder: Callable[[str], bool]) -> Layer:
  for name in dict.fromkeys([first_choice, *_C4]):
    if is_folder(f"{root}/{name.replace(':', '/')}"):
      reason = "found under dataset_path"
      return _default("dataset_type", "tfds", reason) | _default("dataset_name", name, reason)
  return {}


def _tfds(config: Config, offered: Layer, looks_into_buckets: bool) -> Layer:
  """`dataset_path` is a root of TFDS if it holds C4. Under MaxText's config, so is a folder that cannot be seen."""
  of_version = {key: offered[key] for key in ("dataset_name",) if key in offered}
  root = os.path.expanduser(_possible_root(config))
  if not root:
    return of_version if config.data.kind == "tfds" else {}

  name = of_version["dataset_name"].value if of_version else config.data.dataset_name
  if looks_into_buckets:
    with contextlib.suppress(Exception):  # the search for the files comes next, and says what is wrong with the bucket
      return _c4_under(root, name, storage.file_system(root).isdir)
  if (offered or config.is_set("dataset_name")) and not os.path.exists(root):
    return of_version | _default("dataset_type", "tfds", "MaxText's default")
  return _c4_under(root, name, os.path.isdir)


def _hub_data_set(config: Config, offered: Layer) -> Layer:
  """That of MaxText's sft.yml or dpo.yml."""
  data = config.data
  is_offered = "hf_path" in offered
  has_preset = config.model.model_name in tokenizers.hub_names()
  if not (is_offered or (data.use_sft and (offered or has_preset))):
    return {}
  if data.kind not in ("built-in", "hf") or data.eval_dataset_path or data.grain_eval_files:
    return {}

  theirs = offered if is_offered else read_yaml(CONFIGS / SFT_DATA)
  names_another = data.hf_path not in ("", theirs["hf_path"].value)
  if data.hf_train_files or (names_another and not is_offered):
    return {}
  return {key: setting for key, setting in theirs.items() if key not in ("dataset_name", "tokenizer_path")}


def implied_data(config: Config, offered: Layer, looks_into_buckets: bool) -> Layer:
  """The keys of the data, for a command that reads some. `offered` is empty without a config of MaxText's."""
  if config.has_own_data or (config.run.quickstart and config.data.kind == "built-in"):
    return {}
  found = _tfds(config, offered, looks_into_buckets) or _hub_data_set(config, offered)
  return {key: setting for key, setting in found.items() if not (config.is_set(key) and config[key])}


def _takes_maxtexts_tokenizer(config: Config, offered: Layer) -> bool:
  """Whether MaxText would read the same text, or the same prompt."""
  if config.command in ("decode", "harness"):
    return bool(offered)
  if config.origin("dataset_type").kind is OriginKind.DEFAULT and config.data.dataset_type:
    return True
  is_of_august = "tokenizer_path" in offered and not offered["tokenizer_path"].value
  return is_of_august or (bool(offered) and config.data.kind in ("tfds", "hf", "grain"))


def implied_tokenizer(config: Config, offered: Layer) -> Layer:
  """The tokenizer's keys, for a command that needs one. One that a checkpoint records wins over them."""
  data = config.data
  kind = config.settings["tokenizer_type"]
  if data.tokenizer_path or data.tokenizer_type == "bytes" or config.has_own_data:
    return {}
  is_asked_for = bool(data.tokenizer_type)
  if not is_asked_for and (config.model.vocab_size < tokenizers.SMALLEST_VOCABULARY or not data.tokenize_train_data):
    return {}

  is_maxtexts = _takes_maxtexts_tokenizer(config, offered)
  # Llama 2's ids fit any larger vocabulary, so nothing would show that they are wrong for a published model.
  may_be_llama2 = is_maxtexts and data.tokenizer_type in ("", "sentencepiece") and not config.checkpoints.hf_model_path
  shipped = offered.get("tokenizer_path")
  if may_be_llama2 and shipped and shipped.value:
    return {shipped.key: shipped} | tokenizers.from_the_hub(shipped, kind)

  name = tokenizers.hub_names().get(config.model.model_name)
  if name and (is_maxtexts or is_asked_for or config.checkpoints.load_parameters_path):
    return _default("tokenizer_path", name, "from model_name") | tokenizers.without_file_format(kind)
  if may_be_llama2:
    return _default("tokenizer_path", tokenizers.LLAMA2, "MaxText's default") | {kind.key: replace(kind, value="")}
  return {}


def warn_of_implied_data(config: Config, offered: Layer) -> None:
  """Without one of its config paths, a line of MaxText's cannot be told from one of ours that lacks a key."""
  name = config.data.hf_path
  if name and config.origin("hf_path").kind is OriginKind.DEFAULT and not offered:
    warn(
      f"no data is named, so the conversations are MaxText's, {name}, unless a checkpoint records others. "
      "For your own, add dataset_path=FILE."
    )


def warn_of_implied_tokenizer(config: Config, reads_text: bool) -> None:
  """Where a preset of published size gets another tokenizer than its own, only because none is named."""
  data = config.data
  model_name = config.model.model_name
  own = tokenizers.hub_names().get(model_name)
  if not own or config.model.vocab_size < tokenizers.SMALLEST_VOCABULARY or not data.tokenize_train_data:
    return

  is_implied = config.origin("tokenizer_path").kind is OriginKind.DEFAULT
  has_weights = config.stored_weights_key or config.checkpoints.hf_model_path  # which refuse to guess bytes
  reads_documents = reads_text and data.kind in ("text", "tfds", "hf", "grain")
  if is_implied and data.tokenizer_path == tokenizers.LLAMA2 and not model_name.startswith("llama2"):
    result = "it is Llama 2's, as in MaxText"
  elif reads_documents and not (data.tokenizer_path or data.tokenizer_type or has_weights):
    result = "text is read as bytes"
  else:
    return
  warn(
    f"no tokenizer is named, so {result}, unless a checkpoint records another. "
    f"For the model's own, add tokenizer_path={own}."
  )


def problems(config: Config, offered: Layer) -> Iterator[str]:
  """Keys that have no effect here, but change the result where a config of MaxText's is meant to run."""
  if offered and config.command == "decode" and config.compute.quantization:
    yield f"{config.cite('quantization')} rounds only in training here, and in MaxText in decode too. Remove it."
