"""What peft calls an adapter's file and its tensors."""

import re

WEIGHTS_FILE = "adapter_model.safetensors"
FINGERPRINT = "shardwright.base_fingerprint"  # in that file's metadata, where peft does not mind it

PREFIX = "base_model.model."  # of every tensor
TEXT_MODEL = "language_model."  # beside a vision tower


def in_wrapper(name: str, is_innermost: bool = True) -> str:
  """A text model's name beside a vision tower: model.language_model.layers, or else language_model.model.layers."""
  return re.sub(r"^model\.", f"model.{TEXT_MODEL}", name) if is_innermost else TEXT_MODEL + name


def module_of(tensor_name: str) -> str:
  """For one of transformers' tensors."""
  return tensor_name.removesuffix(".weight")


def saved_name(module: str) -> str:
  """Of the weight of a module that trained whole."""
  return f"{PREFIX}{module}.weight"


def factor_name(module: str, companion: str) -> str:
  """A is [rank, inputs], and B [outputs, rank]."""
  return saved_name(f"{module}.lora_A" if companion == "lora_a" else f"{module}.lora_B")
