"""What peft calls an adapter's file and its tensors."""

WEIGHTS_FILE = "adapter_model.safetensors"
FINGERPRINT = "shardwright.base_fingerprint"  # in that file's metadata, where peft does not mind it


def module_of(tensor_name: str) -> str:
  """For one of transformers' tensors."""
  return tensor_name.removesuffix(".weight")


def saved_name(module: str) -> str:
  """Of the weight of a module that trained whole."""
  return f"base_model.model.{module}.weight"


def factor_name(module: str, companion: str) -> str:
  """A is [rank, inputs], and B [outputs, rank]."""
  return saved_name(f"{module}.lora_A" if companion == "lora_a" else f"{module}.lora_B")
