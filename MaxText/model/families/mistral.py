"""Mistral: Llama's layers. Its window is `attention_type=local_sliding`."""

from MaxText.model.families.llama2 import stacks

__all__ = ["stacks"]
