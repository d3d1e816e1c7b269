"""Qwen3.5 with experts has the layers of Qwen3-Next."""

from MaxText.model.families.qwen3_next import stacks

__all__ = ["stacks"]
