"""Opens the tokenizer that the keys name: bytes, Hugging Face, SentencePiece or tiktoken."""

import json
from dataclasses import replace

import numpy as np

from MaxText.config.views import DataConfig
from MaxText.data.tokenizers.base import BYTES, Tokenizer
from MaxText.data.tokenizers.folder import Folder, open_folder
from MaxText.data.tokenizers.loaders import LOADERS, class_facts, type_of
from MaxText.system import storage
from MaxText.system.errors import UsageError, first_line
from MaxText.system.log import log, warn
from MaxText.system.phrases import abbreviate

__all__ = ["BYTES", "Tokenizer", "open_tokenizer"]


def _warn_of_moved_tokens(tokenizer: Tokenizer, folder: Folder) -> None:
  stated = {token["content"]: number for number, token in folder.numbered_tokens.items()}
  moved = [
    f"{text!r} is {tokenizer.added[text]}, not {number}"
    for text, number in stated.items()
    if tokenizer.added.get(text, number) != number
  ]
  if moved:
    warn(
      f"{tokenizer.name} states ids that its vocabulary contradicts. Here and in transformers, {abbreviate(moved, 3)}."
    )


def _load(config: DataConfig) -> Tokenizer:
  folder = open_folder(config)
  _, model = folder.vocabulary
  kind = type_of(model)
  if config.data.tokenizer_type not in ("", kind):
    raise UsageError(
      f"{config.cite('tokenizer_path')} is a {kind} file, but {config.cite('tokenizer_type')}. Remove that."
    )

  tokenizer = replace(LOADERS[kind](model, folder), name=config.data.tokenizer_path, kind=kind)
  _warn_of_moved_tokens(tokenizer, folder)
  if config.generates:
    stops = folder.json("generation_config.json").get("eos_token_id")
    tokenizer = replace(tokenizer, stops=() if stops is None else tuple(np.ravel(stops).tolist()))
  if config.generates or config.data.use_sft or config.data.use_dpo:
    tokenizer = replace(tokenizer, templates=folder.templates(), chat_digest=json.dumps(class_facts(folder)))
  return tokenizer


def open_tokenizer(config: DataConfig) -> Tokenizer:
  """The config's tokenizer, with only those of BOS and EOS that documents are to get."""
  try:
    tokenizer = _load(config) if config.data.tokenizer_path else BYTES
  except UsageError:
    raise
  except Exception as error:  # the libraries raise no narrower type
    secret = config.data.hf_access_token.get_secret_value().strip()
    cause = first_line(error).replace(secret, "***") if secret else first_line(error)
    if trouble := storage.remote_trouble(error):
      raise UsageError(
        f"Cannot load {config.cite('tokenizer_path')}: {trouble}. Try again, or name a local copy."
      ) from None
    raise UsageError(
      f"Cannot load {config.cite('tokenizer_path')}: {cause.rstrip('.')}.\n"
      "Name a tokenizer's file, or a folder or Hugging Face repository with one. A gated one needs HF_TOKEN to be set."
    ) from None

  for name, token in (("bos", tokenizer.bos), ("eos", tokenizer.eos)):
    if config[f"add_{name}"] and token is None and not config.encodes_prompts and not config.data.use_sft:
      log(f"The tokenizer {tokenizer.name} names no {name.upper()} token, so add_{name} adds none.")
  adds_bos = config.data.add_bos and (tokenizer.usually_adds_bos or not config.leaves_bos_to_tokenizer)
  return replace(
    tokenizer,
    bos=tokenizer.bos if adds_bos else None,
    eos=tokenizer.eos if config.data.add_eos else None,
    stops=tuple(dict.fromkeys(token for token in (tokenizer.eos, *tokenizer.stops) if token is not None)),
  )
