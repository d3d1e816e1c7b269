"""Whole training steps, written as their usual authors write them, with hand plans to judge the auto-sharder by.

`STEPS[name](small)` builds one at a realistic size or, if `small`, at a size that runs on a CPU in float32.
"""

from collections.abc import Callable

from end_to_end.training_steps import convolutional, llama_steps, nnx_models, plain_jax, text, vision
from end_to_end.training_steps.workload import Workload

STEPS: dict[str, Callable[[bool], Workload]] = {
  "llama": llama_steps.llama,
  "moe": llama_steps.moe,
  "accumulation": llama_steps.accumulation,
  "long_context": llama_steps.long_context,
  "distillation": llama_steps.distillation,
  "dpo": llama_steps.dpo,
  "gpt2": nnx_models.gpt2,
  "lora": nnx_models.lora,
  "convnext": nnx_models.convnext,
  "bert": text.bert,
  "t5": text.t5,
  "lstm": text.lstm,
  "vit": vision.vit,
  "mixer": vision.mixer,
  "two_towers": vision.two_towers,
  "dit": vision.dit,
  "resnet": convolutional.resnet,
  "unet": convolutional.unet,
  "vae": convolutional.vae,
  "mamba": plain_jax.mamba,
  "recommender": plain_jax.recommender,
}

__all__ = ["STEPS", "Workload"]
