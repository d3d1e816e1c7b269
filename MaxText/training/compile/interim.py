"""Gives RunSpec `stacks` and `optimizer_bytes_per_element`, and weights their stack, until the layers do."""

import dataclasses
import types

from MaxText.training import optimizers
from MaxText.training.setup import run_spec

if "heads_by_stack" in run_spec.RunSpec.__annotations__ and not hasattr(run_spec.RunSpec, "stacks"):
  _describe = run_spec.describe

  def _product(weight):
    names = [name for dim, name in enumerate(weight.logical_axes) if dim != weight.stacked_on and name != "exp"]
    if len(names) < 2:
      return ""
    outputs = {"q_heads": "query_proj", "kv_heads": "key_proj", "q_lora_up_proj": "mla_q", "kv_lora_up_proj": "mla_kv"}
    if names[1] == "mlp":
      return "mlpwi_1" if "wi_1" in weight.keys else "mlpwi_0"
    if "value" in weight.keys:
      return "value_proj"
    return outputs.get(names[1]) or {"heads": "out_proj", "mlp": "mlpwo"}.get(names[0], "")

  def _filled(weight, stacks):
    stack = str(weight.keys[1]).rstrip("_0123456789")
    index = str(weight.keys[1])[len(stack) + 1 :]
    if stack not in stacks:
      return weight
    return dataclasses.replace(
      weight, stack=stack, layer_index=int(index) if index else None, produces=_product(weight)
    )

  run_spec.describe = lambda model: [_filled(w, [s.name for s in model.decoder.stacks]) for w in _describe(model)]
  run_spec.RunSpec.optimizer_bytes_per_element = lambda self, _: optimizers.state_bytes_per_element(self.config)
  run_spec.RunSpec.stacks = property(
    lambda self: [
      types.SimpleNamespace(name=stack.name, depth=stack.depth, heads=heads)
      for stack, heads in zip(self.model.decoder.stacks, self.heads_by_stack)
    ]
  )
