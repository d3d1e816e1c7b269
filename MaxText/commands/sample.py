"""What the first run's model writes."""

import dataclasses
import textwrap

import jax
from flax import nnx

from MaxText.data.tokenizers.tokenizer import open_tokenizer
from MaxText.model.build import build_model
from MaxText.model.generate.decoders import decoder_for
from MaxText.model.generate.sampling import Sampler
from MaxText.model.generate.text import Continuation, streamed
from MaxText.model.generate.tokens import Limits, generate
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import Params
from MaxText.system.log import log, silence
from MaxText.training.step import StepFunctions


def log_sample(steps: StepFunctions, params: Params) -> None:
  """On one device, which compiles soonest."""
  config, ctx = steps.config, dataclasses.replace(steps.ctx, layout=Layout(), pipeline=None)
  graph = nnx.graphdef(jax.eval_shape(lambda: build_model(config.for_model, ctx)))
  model = nnx.merge(graph, jax.device_put(jax.device_get(params["params"])))
  with silence():
    tokenizer = open_tokenizer(config.for_data)
  opening = config.decode.prompt
  prompts = [tokenizer.prompt(opening)] * 3
  reader = decoder_for(model, config.model.is_custom, steps.spec.target.platform)
  limits, sampler = Limits(config.data.max_target_length, tokenizer.stops, 128), Sampler(0.7, 20, 1, tokenizer.size)
  rows = [Continuation(tokenizer.decode, prompt) for prompt in prompts]
  text = "".join(streamed(rows, [opening] * len(rows), generate(reader, ctx.layout, prompts, sampler, limits, seed=0)))
  shown = "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
  log(f"\nThree samples from the model:\n{textwrap.indent(shown, '  | ', lambda _: True)}")
