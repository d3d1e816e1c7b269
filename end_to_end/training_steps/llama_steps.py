"""Six ways to train a Llama."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax.training.train_state import TrainState

from end_to_end.training_steps import hand_plans
from end_to_end.training_steps.layers import TINY, Array, Sizes
from end_to_end.training_steps.llama import Llama
from end_to_end.training_steps.plans import pin, pin_weights
from end_to_end.training_steps.workload import (
  Batch,
  Metrics,
  Workload,
  adamw,
  clipped_adamw,
  cross_entropy,
  integers,
  linen_step,
  token_batch,
  train_state,
)

LLAMA_70B = Sizes(depth=80, width=8192, hidden=28672, heads=64, kv_heads=8, vocab=128256)
LLAMA_8B = Sizes(depth=32, width=4096, hidden=14336, heads=32, kv_heads=8, vocab=128256)
LLAMA_3B = Sizes(depth=28, width=3072, hidden=8192, heads=24, kv_heads=8, vocab=128256)
LLAMA_1B = Sizes(depth=16, width=2048, hidden=8192, heads=32, kv_heads=8, vocab=128256)
MIXTURE = Sizes(depth=24, width=2048, hidden=5632, heads=16, kv_heads=8, vocab=32000)


def _next_token_loss(model: Llama, params: Any, batch: Batch) -> Array:
  logits, sown = model.apply({"params": params}, batch["tokens"], mutable="losses")
  return cross_entropy(jnp.asarray(logits), batch["targets"]).mean() + 0.01 * sum(jax.tree.leaves(sown))


def pretraining(model: Llama, shape: tuple[int, int], small: bool, **fields: Any) -> Workload:
  tx = clipped_adamw(small)

  def make_arguments() -> tuple:
    batch = token_batch(shape, model.sizes.vocab)
    return train_state(model, tx, batch["tokens"]), batch

  return Workload(linen_step(lambda params, batch: _next_token_loss(model, params, batch)), make_arguments, **fields)


def _frozen(model: Llama, tokens: Array) -> Any:
  params = model.init(jax.random.key(7), tokens)["params"]
  return jax.tree.map(lambda weight: weight.astype(model.sizes.dtype), params)


def llama(small: bool) -> Workload:
  return pretraining(Llama(TINY if small else LLAMA_8B), (8, 16) if small else (16, 4096), small)


def moe(small: bool) -> Workload:
  model = Llama(TINY if small else MIXTURE, experts=8)
  shape = (8, 16) if small else (32, 2048)
  return pretraining(model, shape, small, plans=hand_plans.EXPERTS, meshes=hand_plans.EXPERT_MESHES)


def long_context(small: bool) -> Workload:
  model = Llama(TINY, key_block=16) if small else Llama(LLAMA_3B, key_block=2048)
  shape = (2, 32) if small else (2, 32768)
  return pretraining(model, shape, small, plans=hand_plans.LONG_CONTEXT, meshes=hand_plans.SEQUENCE_MESHES)


def accumulation(small: bool) -> Workload:
  model = Llama(TINY if small else LLAMA_3B)
  count = 2 if small else 4

  def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
    def add(total: Any, microbatch: Batch) -> tuple[Any, Array]:
      loss, grads = jax.value_and_grad(_next_token_loss, argnums=1)(model, state.params, microbatch)
      return pin_weights(jax.tree.map(jnp.add, total, grads)), loss

    microbatches = jax.tree.map(lambda x: pin(x.reshape(count, -1, x.shape[1]), "batch", None), batch)
    total, losses = jax.lax.scan(add, jax.tree.map(jnp.zeros_like, state.params), microbatches)
    grads = jax.tree.map(lambda x: x / count, total)
    return state.apply_gradients(grads=grads), {"loss": losses.mean(), "grad_norm": optax.tree.norm(grads)}

  return dataclasses.replace(pretraining(model, (16, 16) if small else (64, 2048), small), step=step)


def distillation(small: bool) -> Workload:
  """A student learns the distribution of a larger teacher, whose weights are an input."""
  teacher = Llama(dataclasses.replace(TINY, width=64) if small else LLAMA_8B)
  student = Llama(TINY if small else LLAMA_1B)
  tx = adamw(small)

  def loss_fn(params: Any, batch: Batch, teacher_params: Any) -> Array:
    taught = jnp.asarray(teacher.apply({"params": teacher_params}, batch["tokens"]), jnp.float32)
    logits = jnp.asarray(student.apply({"params": params}, batch["tokens"]), jnp.float32)
    soft = optax.softmax_cross_entropy(logits / 2, jax.nn.softmax(taught / 2))
    return jnp.mean(4 * soft + cross_entropy(logits, batch["targets"]))

  def make_arguments() -> tuple:
    batch = token_batch((8, 16) if small else (32, 2048), student.sizes.vocab)
    return train_state(student, tx, batch["tokens"]), batch, _frozen(teacher, batch["tokens"])

  return Workload(linen_step(loss_fn), make_arguments)


def dpo(small: bool) -> Workload:
  """Direct preference optimization. The reference's weights are an input."""
  model = Llama(TINY if small else LLAMA_3B)
  pairs, length = (8, 16) if small else (16, 1024)
  tx = clipped_adamw(small)

  def preference(params: Any, batch: Batch) -> Array:
    tokens = pin(jnp.concatenate([batch["chosen"], batch["rejected"]]), "batch", None)  # [2B, T]
    logits = jnp.asarray(model.apply({"params": params}, tokens))
    surprise = cross_entropy(logits[:, :-1], tokens[:, 1:])
    in_answer = jnp.arange(1, length) >= jnp.tile(batch["prompt_length"], 2)[:, None]
    chosen, rejected = jnp.split(-pin((surprise * in_answer).sum(-1), "batch"), 2)
    return chosen - rejected  # [B]

  def loss_fn(params: Any, batch: Batch, reference: Any) -> Array:
    return -jax.nn.log_sigmoid(0.1 * (preference(params, batch) - preference(reference, batch))).mean()

  def make_arguments() -> tuple:
    batch = {
      "chosen": integers(1, (pairs, length), model.sizes.vocab),
      "rejected": integers(2, (pairs, length), model.sizes.vocab),
      "prompt_length": integers(3, (pairs,), length // 2),
    }
    return train_state(model, tx, batch["chosen"]), batch, _frozen(model, batch["chosen"])

  return Workload(linen_step(loss_fn), make_arguments)
