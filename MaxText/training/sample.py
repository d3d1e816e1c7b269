"""What the first run's model writes."""

import dataclasses
import textwrap

import jax
from flax import nnx

from MaxText.data.tokenizers import open_tokenizer
from MaxText.generation.reading import reader_for
from MaxText.generation.sampling import Sampler
from MaxText.generation.text import Continuation, streamed
from MaxText.generation.tokens import Limits, generate
from MaxText.messages import log, silence
from MaxText.models import build_model
from MaxText.program.step import Steps
from MaxText.sharding.layout import Layout
from MaxText.sharding.weights import Params


def log_sample(steps: Steps, params: Params) -> None:
  """On one device, which compiles soonest."""
  config, env = steps.config, dataclasses.replace(steps.env, layout=Layout(), pipeline=None)
  graph = nnx.graphdef(jax.eval_shape(lambda: build_model(config, env)))
  model = nnx.merge(graph, jax.device_put(jax.device_get(params["params"])))
  with silence():
    tokenizer = open_tokenizer(config)
  opening = config.decode.prompt
  prompts = [tokenizer.prompt(opening)] * 3
  reader = reader_for(model, config.model.is_custom, steps.plan.target.platform)
  limits, sampler = Limits(config.data.max_target_length, tokenizer.stops, 128), Sampler(0.7, 20, 1, tokenizer.size)
  rows = [Continuation(tokenizer.decode, prompt) for prompt in prompts]
  text = "".join(streamed(rows, [opening] * len(rows), generate(reader, env.layout, prompts, sampler, limits, seed=0)))
  shown = "".join(character if character.isprintable() or character == "\n" else "?" for character in text)
  log(f"\nThree samples from the model:\n{textwrap.indent(shown, '  | ', lambda _: True)}")
