"""Turns text into token ids."""

import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from MaxText.config import Config
from MaxText.hardware.host import expand
from MaxText.messages import Refusal, first_line

# The library takes over a hundred bytes for each character that it works on at once.
PART_CHARACTERS = 2**18
_BOUNDARY = re.compile(r"(?<=\w)(?= \w)|(?<=[^\x00-\x7f]\n)(?=\S)")
# For a tokenizer.json that comes without the file that names its special tokens.
_USUAL_NAMES = {
  "bos_token": ("<s>", "<bos>", "<|begin_of_text|>", "[BOS]", "[CLS]"),
  "eos_token": ("</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>", "[EOS]", "[SEP]"),
}


@dataclass(frozen=True)
class Tokenizer:
  name: str
  encode: Callable[[Sequence[str]], list[np.ndarray]]
  bos: int | None
  eos: int | None


# UTF-8 never uses the bytes 254 and 255, so the special tokens fit within a vocabulary of 256.
BYTES = Tokenizer("bytes", lambda texts: [np.frombuffer(text.encode(), np.uint8) for text in texts], bos=254, eos=255)


def _in_parts(text: str) -> Iterator[str]:
  """Cuts a long text before a space that starts a word, or after a line of a script without spaces."""
  start = 0
  while boundary := _BOUNDARY.search(text, start + PART_CHARACTERS):
    yield text[start : boundary.start()]
    start = boundary.start()
  yield text[start:]


def _find_files(config: Config) -> tuple[Path, Path | None]:
  """The tokenizer.json, and the tokenizer_config.json if there is one."""
  name = config.data.tokenizer_path
  path = expand(name)
  if path.exists() or path.suffix == ".json" or name.startswith(("/", ".", "~")):
    path = path / "tokenizer.json" if path.is_dir() else path
    if not path.is_file():
      raise FileNotFoundError(f"there is no file {path}")
    settings = path.with_name("tokenizer_config.json")
    return path, settings if settings.is_file() else None

  import huggingface_hub

  token = config.data.hf_access_token.get_secret_value() or None
  path = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json", token=token))
  try:
    return path, Path(huggingface_hub.hf_hub_download(name, "tokenizer_config.json", token=token))
  except huggingface_hub.errors.EntryNotFoundError:
    return path, None


def _huggingface(config: Config) -> Tokenizer:
  import tokenizers

  try:
    path, settings_path = _find_files(config)
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    settings = json.loads(settings_path.read_bytes()) if settings_path else {}
  except Exception as error:  # the tokenizers library raises no narrower type
    secret = config.data.hf_access_token.get_secret_value().strip()
    cause = first_line(error).replace(secret, "***") if secret else first_line(error)
    raise Refusal(
      f"Cannot load {config.cite('tokenizer_path')}: {cause.rstrip('.')}.\n"
      "Name a tokenizer.json, or a folder or Hugging Face repository with one. A gated one needs HF_TOKEN to be set."
    ) from None
  # Some files switch these on, and would cut every document short.
  tokenizer.no_truncation()
  tokenizer.no_padding()

  def special(role: str) -> int | None:
    stated = settings.get(role)
    names = [stated["content"] if isinstance(stated, dict) else stated] if role in settings else _USUAL_NAMES[role]
    return next((token for name in names if name and (token := tokenizer.token_to_id(name)) is not None), None)

  def encode(texts: Sequence[str]) -> list[np.ndarray]:
    parts = [(index, part) for index, text in enumerate(texts) for part in _in_parts(text)]
    ids: list[list[np.ndarray]] = [[np.zeros(0, np.int32)] for _ in texts]
    totals = itertools.accumulate(len(part) for _, part in parts)
    for _, group in itertools.groupby(zip(totals, parts), lambda item: item[0] // (16 * PART_CHARACTERS)):
      owners, batch = zip(*(part for _, part in group))
      for owner, encoding in zip(owners, tokenizer.encode_batch_fast(batch, add_special_tokens=False)):
        ids[owner].append(np.array(encoding.ids, np.int32))
    return list(map(np.concatenate, ids))

  return Tokenizer(config.data.tokenizer_path, encode, special("bos_token"), special("eos_token"))


def open_tokenizer(config: Config) -> Tokenizer:
  return _huggingface(config) if config.data.tokenizer_path else BYTES
