"""The keys of the optimizer and its schedule."""

import re
from typing import Annotated, Literal

from MaxText.config.sections.model import DType
from MaxText.config.sections.section import Effect, Section, key
from MaxText.config.sections.values import (
  AsList,
  Decay,
  Fraction,
  NonNegative,
  SizeOrAuto,
  name_or_part,
  nothing_means,
)


class OptimizerKeys(Section):
  """Optimizer"""

  affects = (Effect.COMPILED_STEP,)

  opt_type: str = key(  # training/optimizers.py has the table, and checks the name
    "`adamw`, `sgd`, `adam_pax` (AdamW that stores its moments bias-corrected), or yours as `package.module:function`.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  optimizer_convention: Literal["maxtext", "torch"] = key(
    "Whose weights are clipped, decayed and moved: ours, into some of which factors are folded, or transformers'. "
    "`auto` is `torch` for a Hugging Face model and its checkpoints, and a resumed run keeps its own."
  )
  objective: Annotated[str, name_or_part("next_token")] = key(
    "The loss: `next_token`, or yours as `package.module:Objective`."
  )
  trainable_parameters_mask: Annotated[tuple[re.Pattern[str], ...], AsList] = key(
    "Regular expressions for the paths of the weights that train; empty is all. The others get no gradient or moments.",
    affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE},
  )
  learning_rate: NonNegative = key("The peak learning rate.")
  learning_rate_schedule_steps: SizeOrAuto = key(
    "Length of the schedule, after which the rate is 0; -1 is `steps`. With `steps=auto`, -1 keeps a resumed run's."
  )
  warmup_steps_fraction: Fraction = key("The part of the schedule in which the rate rises from 0.")
  cosine_learning_rate_final_fraction: Fraction = key("Where the cosine ends, as a fraction of the peak.")
  gradient_clipping_threshold: NonNegative = key("The largest global gradient norm; 0 is off.")
  adam_b1: Decay = key("Decay of the first moment.")
  adam_b2: Decay = key("Decay of the second moment.")
  adam_eps: NonNegative = key("Added to the root of the second moment.")
  adam_eps_root: NonNegative = key("Added to the second moment, under the root.")
  adam_weight_decay: NonNegative = key("Decoupled weight decay, on every trained weight.")
  adamw_mask: Annotated[tuple[re.Pattern[str], ...], AsList] = key(
    "Regular expressions for the paths of weights that get no decay."
  )
  grad_dtype: DType = key("Type of the gradients that the optimizer gets.")
  mu_dtype: Annotated[Literal["", "bfloat16", "float32"], nothing_means("")] = key(
    "Type of the first moment; empty is `weight_dtype`.", affects={Effect.COMPILED_STEP, Effect.PLAN_SIZE}
  )
