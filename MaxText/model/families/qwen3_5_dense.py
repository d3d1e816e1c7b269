"""Dense Qwen3.5 has the layers of Qwen3-Next, with one MLP in place of the experts."""

from MaxText.model.families.qwen3_next import stacks

__all__ = ["stacks"]
