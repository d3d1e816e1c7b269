"""Whole training steps, written as their usual authors write them, with hand plans to judge the auto-sharder by.

`STEPS[name](small)` builds one at a realistic size or, if `small`, at a size that runs on a CPU in float32.
"""

from collections.abc import Callable

from end_to_end.training_steps import llama_steps
from end_to_end.training_steps.workload import Workload

STEPS: dict[str, Callable[[bool], Workload]] = {
  "llama": llama_steps.llama,
  "moe": llama_steps.moe,
  "accumulation": llama_steps.accumulation,
  "long_context": llama_steps.long_context,
  "distillation": llama_steps.distillation,
  "dpo": llama_steps.dpo,
}

__all__ = ["STEPS", "Workload"]
