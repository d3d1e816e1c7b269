"""Puts a Hugging Face model's weights on the devices."""

import functools

import jax

from MaxText.checkpoint.hf.importing import Importer
from MaxText.sharding.weights import Params, as_tree
from MaxText.system.log import log_progress
from MaxText.training.step import StepFunctions


@functools.lru_cache(1)
def open_importer(steps: StepFunctions) -> Importer:
  return Importer(steps.config, steps.spec.model)


def import_params(steps: StepFunctions) -> Params:
  """Each device reads its own shards."""
  importer, layout, arrays = open_importer(steps), steps.ctx.layout, {}
  planned = {weight.keys: weight for weight in steps.spec.weights}
  with log_progress("Still reading the weights"):
    for link in importer.links:
      weight, read = planned[link.weight.keys], functools.partial(importer.read, link)
      arrays[weight.keys] = jax.make_array_from_callback(
        weight.shape, layout.sharding(*weight.dividing_axes(layout)), read
      )
  open_importer.cache_clear()
  return {"params": as_tree(steps.spec.weights, lambda weight: arrays[weight.keys])}
