"""Models whose weights are plain dictionaries: Mamba-2 and a recommender."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from end_to_end.training_steps import hand_plans, layers
from end_to_end.training_steps.layers import TINY, Array, Sizes, pin_hidden, pin_input, pin_residual
from end_to_end.training_steps.plans import pin
from end_to_end.training_steps.workload import (
  Batch,
  Workload,
  clipped_adamw,
  compute_dtype,
  cross_entropy,
  integers,
  normal,
  optax_step,
  token_batch,
)

MAMBA_2_7B = Sizes(depth=64, width=2560, hidden=5120, heads=80, vocab=50304)


def _matrix(seed: int, *shape: int) -> Array:
  return normal(seed, shape) * shape[-2] ** -0.5


def _rms_norm(x: Array, scale: Array) -> Array:
  mean_square = jnp.mean(x.astype(jnp.float32) ** 2, axis=-1, keepdims=True)
  return (x * jax.lax.rsqrt(mean_square + 1e-5) * scale).astype(x.dtype)


def _state_space(x: Array, log_decay: Array, write: Array, read: Array, chunk: int) -> Array:
  """The recurrence of Mamba-2: matmuls within each of C chunks of L tokens, and a scan from chunk to chunk.

  `x` is [B, T, H, K] and `log_decay` is [B, T, H]. `write` and `read` are [B, T, N], for a state of size N.
  """
  shape = x.shape
  x, log_decay, write, read = (a.reshape(len(a), -1, chunk, *a.shape[2:]) for a in (x, log_decay, write, read))
  elapsed = jnp.cumsum(log_decay, axis=2)  # [B, C, L, H]

  def decayed(exponent: Array) -> Array:
    return jnp.exp(exponent).astype(x.dtype)

  gaps = jnp.where(jnp.tri(chunk, dtype=bool)[..., None], elapsed[:, :, :, None] - elapsed[:, :, None], -jnp.inf)
  scores = jnp.einsum("bcln,bcsn->bcls", read, write)[..., None] * decayed(gaps)  # [B, C, L, L, H]
  within = jnp.einsum("bclsh,bcshk->bclhk", scores, x)

  def advance(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
    decay, added = inputs
    return pin(decay[..., None, None] * state + added, "batch", "heads", ...), state

  added = jnp.einsum("bcln,bclhk->cbhkn", write, x * decayed(elapsed[:, :, -1:] - elapsed)[..., None])
  added = pin(added, None, "batch", "heads", ...)
  _, states = jax.lax.scan(advance, jnp.zeros_like(added[0]), (decayed(elapsed[:, :, -1]).swapaxes(0, 1), added))
  carried = jnp.einsum("bcln,cbhkn->bclhk", read, states) * decayed(elapsed)[..., None]
  return (within + carried).reshape(shape)


def _mamba_layer(sizes: Sizes, chunk: int, x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
  cast = {name: weight.astype(sizes.dtype) for name, weight in weights.items()}
  batch, length, _ = x.shape
  x = pin_residual(x)
  normed = pin_input(_rms_norm(x, weights["norm"]))

  gate = pin_hidden(normed @ cast["w_gate"])
  padded = jnp.pad(pin_hidden(normed @ cast["w_in"]), ((0, 0), (3, 0), (0, 0)))
  inner = jax.nn.silu(sum(padded[:, tap : tap + length] * cast["taps"][tap] for tap in range(4)))
  inner = layers.pin_heads(inner.reshape(batch, length, sizes.heads, -1))  # [B, T, H, K]
  write, read = jnp.split(jax.nn.silu(layers.pin_whole(normed @ cast["w_state"])), 2, axis=-1)
  interval = jax.nn.softplus(pin_hidden(normed @ cast["w_interval"]) + weights["interval_bias"])  # [B, T, H]

  scaled = inner * interval[..., None].astype(x.dtype)
  mixed = _state_space(scaled, -jnp.exp(weights["log_rate"]) * interval, write, read, chunk) + inner
  gated = _rms_norm(pin_hidden(mixed.reshape(gate.shape)) * jax.nn.silu(gate), weights["inner_norm"])
  return pin_residual(x + layers.pin_output(gated @ cast["w_out"])), None


def _mamba_weights(sizes: Sizes, state_size: int) -> dict[str, Any]:
  depth = sizes.depth
  stacked = {
    "norm": jnp.ones((depth, sizes.width)),
    "w_gate": _matrix(10, depth, sizes.width, sizes.hidden),
    "w_in": _matrix(11, depth, sizes.width, sizes.hidden),
    "w_state": _matrix(12, depth, sizes.width, 2 * state_size),
    "w_interval": _matrix(13, depth, sizes.width, sizes.heads),
    "taps": _matrix(14, depth, 4, sizes.hidden),
    "interval_bias": normal(15, (depth, sizes.heads)) - 3,
    "log_rate": normal(16, (depth, sizes.heads)),
    "inner_norm": jnp.ones((depth, sizes.hidden)),
    "w_out": _matrix(17, depth, sizes.hidden, sizes.width),
  }
  return {"embedding": _matrix(18, sizes.vocab, sizes.width), "layers": stacked, "norm": jnp.ones(sizes.width)}


def mamba(small: bool) -> Workload:
  sizes = dataclasses.replace(TINY, heads=4) if small else MAMBA_2_7B
  state_size, chunk = (8, 4) if small else (128, 128)
  tx = clipped_adamw(small)

  def loss_fn(params: Any, batch: Batch) -> Array:
    table = params["embedding"].astype(sizes.dtype)
    layer = jax.checkpoint(functools.partial(_mamba_layer, sizes, chunk), prevent_cse=False)
    x, _ = jax.lax.scan(layer, layers.look_up(lambda tokens: table[tokens], batch["tokens"]), params["layers"])
    logits = layers.pin_logits(pin_input(_rms_norm(x, params["norm"])) @ table.T)
    return cross_entropy(logits, batch["targets"]).mean()

  def make_arguments() -> tuple:
    params = _mamba_weights(sizes, state_size)
    return (params, tx.init(params)), token_batch((8, 16) if small else (32, 2048), sizes.vocab)

  patterns = (
    (r"w_(gate|in|interval)$", ("embed", "hidden")),
    (r"w_out", ("hidden", "embed")),
    (r"w_state", ("rows", "columns")),
    (r"taps|inner_norm|interval_bias|log_rate", ("hidden",)),
  )
  return Workload(optax_step(loss_fn, tx), make_arguments, patterns=patterns)


def _mlp_weights(seed: int, widths: Sequence[int]) -> list[dict[str, Array]]:
  shapes = enumerate(itertools.pairwise(widths), seed)
  return [{"kernel": _matrix(index, *shape), "bias": jnp.zeros(shape[1])} for index, shape in shapes]


def _mlp(weights: list[dict[str, Array]], x: Array) -> Array:
  for index, layer in enumerate(weights):
    x = (jax.nn.relu(x) if index else x) @ layer["kernel"].astype(x.dtype) + layer["bias"].astype(x.dtype)
    x = pin(x, "batch", None if index % 2 or index == len(weights) - 1 else "hidden")
  return x


def recommender(small: bool) -> Workload:
  """DLRM: a bag of ids for each of F tables, the dot products of all pairs of features, and two small MLPs."""
  rows = (256, 64) if small else (10_000_000, 8_000_000, 4_000_000, 2_000_000, 400_000, 40_000, 8_000, 1_000)
  size, bag, width = (16, 2, 16) if small else (65536, 4, 128)
  dtype = compute_dtype(small)
  tx = optax.adagrad(0.01)

  def loss_fn(params: Any, batch: Batch) -> Array:
    features = [_mlp(params["bottom"], batch["dense"].astype(dtype))]
    for index, table in enumerate(params["embedding"]):
      # Under a hand plan each replica looks up the whole batch, which moves far less than summing dense gradients.
      pooled = table[pin(batch["ids"][:, index])].sum(1).astype(dtype)  # [B, D]
      for rows_name in (None, "lookup_batch", "batch"):
        pooled = pin(pooled, rows_name, "lookup_width")
      features.append(pin(pooled, "batch", None))

    stacked = jnp.stack(features, axis=1)  # [B, F + 1, D]
    first, second = jnp.triu_indices(len(features), 1)
    products = pin(jnp.einsum("bfd,bgd->bfg", stacked, stacked), "batch", ...)[:, first, second]
    logits = _mlp(params["top"], jnp.concatenate([features[0], products], axis=-1))[:, 0]
    return optax.sigmoid_binary_cross_entropy(logits.astype(jnp.float32), batch["clicked"]).mean()

  def make_arguments() -> tuple:
    pairs = len(rows) * (len(rows) + 1) // 2
    params = {
      "embedding": [0.1 * normal(10 + index, (count, width)) for index, count in enumerate(rows)],
      "bottom": _mlp_weights(20, (13, 4 * width, 2 * width, width)),
      "top": _mlp_weights(30, (width + pairs, 8 * width, 8 * width, 4 * width, 2 * width, 1)),
    }
    batch = {
      "dense": normal(1, (size, 13)),
      "ids": jnp.stack([integers(40 + index, (size, bag), count) for index, count in enumerate(rows)], axis=1),
      "clicked": integers(2, (size,), 2).astype(jnp.float32),
    }
    return (params, tx.init(params)), batch

  patterns = (
    (r"(top/[02]|bottom/0)/kernel", ("embed", "hidden")),
    (r"(top/[13]|bottom/1)/kernel", ("hidden", "embed")),
  )
  return Workload(optax_step(loss_fn, tx), make_arguments, hand_plans.RECOMMENDER, patterns)
