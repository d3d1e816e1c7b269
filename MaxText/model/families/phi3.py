"""Phi-3 and Phi-4: Llama's layers. Their projections are fused only in Hugging Face's files."""

from MaxText.model.families.llama2 import stacks

__all__ = ["stacks"]
