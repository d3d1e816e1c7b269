"""Chooses each token's experts."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from MaxText.model.kernels.attention.context import balanced_order
from MaxText.model.layers.context import LayerContext
from MaxText.sharding.layout import RESIDUAL, gather, partition_spec, position
from MaxText.sharding.rules import Axes


@dataclass(frozen=True)
class Routing:
  experts: int
  per_token: int
  balance_weight: float
  score: str = ""  # "softmax" or "sigmoid" over all experts; empty is a softmax over the chosen ones
  bias: bool = False
  scale: float = 1.0
  groups: int = 0
  best_groups: int = 0
  capacity_factor: float = 0.0  # 0 drops no token

  def capacity(self, length: int) -> int:
    """The tokens of one row that one expert takes."""
    return (
      max(1, int(-(-length * self.per_token // self.experts) * self.capacity_factor))
      if self.capacity_factor
      else length
    )


class Route(NamedTuple):
  experts: jax.Array  # [batch, length, per_token]; a dropped pick has the number after the last expert's
  gates: jax.Array  # [batch, length, per_token]: the weight of each expert's result
  imbalance: jax.Array  # [batch]: each row's balance loss times its number of real tokens
  picks: jax.Array  # [batch, experts]: by real tokens, before any is dropped
  dropped: jax.Array  # [batch]


def _keep_best_groups(preference: jax.Array, routing: Routing) -> jax.Array:
  grouped = preference.reshape(*preference.shape[:-1], routing.groups, -1)
  # DeepSeek-V3 rates a group by its best two experts, and V2 by its best one.
  counted = min(2 if routing.score == "sigmoid" else 1, grouped.shape[-1])
  _, best = jax.lax.top_k(jax.lax.top_k(grouped, counted)[0].sum(-1), routing.best_groups)
  is_best = jax.nn.one_hot(best, routing.groups, dtype=bool).any(-2)
  return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(preference.shape)


def _places_in_queue(picked: jax.Array, length: Axes, order: np.ndarray | None) -> jax.Array:
  """How many tokens up to each have picked each expert. `order` has the row's places as they are stored."""
  whole = gather(picked, length, 1)
  places = whole.cumsum(1) if order is None else whole[:, np.argsort(order)].cumsum(1)[:, order]
  return jax.lax.dynamic_slice_in_dim(places, position(length) * picked.shape[1], picked.shape[1], 1)


def route(
  logits: jax.Array,
  bias: jax.Array,
  segment_ids: jax.Array,
  routing: Routing,
  length: Axes = (),
  order: np.ndarray | None = None,
  on_gpus: bool = False,
) -> Route:
  """logits [batch, length, experts], split over `length`; bias [experts] sways the choice but not the gates."""
  scores = jax.nn.sigmoid(logits) if routing.score == "sigmoid" else jax.nn.softmax(logits)
  preference = jax.lax.stop_gradient((scores if routing.score else logits) + bias[None, None])
  if routing.groups:
    preference = _keep_best_groups(preference, routing)
  _, experts = jax.lax.top_k(preference, routing.per_token)
  picked = jax.nn.one_hot(experts, routing.experts)  # [batch, length, per_token, experts]
  # XLA's GPU compiler turns this sum into a gather by itself, and in a pipelined loop crashes on the one that it made.
  gates = jnp.take_along_axis(scores, experts, -1) if on_gpus else (picked * scores[:, :, None]).sum(-1)
  if routing.score != "softmax":
    gates /= gates.sum(-1, keepdims=True) + 1e-20

  real = (segment_ids != 0)[..., None]
  picked = picked.sum(2) * real
  probability = scores / (scores.sum(-1, keepdims=True) + 1e-20) * real
  picks, probability, tokens = jax.lax.psum((picked.sum(1), probability.sum(1), real.sum((1, 2))), length)
  imbalance = routing.experts * (picks * probability).sum(-1) / jnp.maximum(tokens, 1)
  dropped = jnp.zeros(len(logits))
  if routing.capacity_factor:
    places = jnp.take_along_axis(_places_in_queue(picked, length, order), experts, -1)
    is_kept = real & (places <= (capacity := routing.capacity(logits.shape[1] * jax.lax.psum(1, length))))
    experts, gates = jnp.where(is_kept, experts, routing.experts), gates * is_kept
    dropped = jnp.maximum(picks - capacity, 0).sum(-1)
  return Route(experts, gates * routing.scale, imbalance * routing.balance_weight, picks, dropped)


@jax.custom_vjp
def _narrow_logits(x: jax.Array, kernel: jax.Array) -> jax.Array:
  """Logits in float32, whose gradient is rounded to the type of x before it is multiplied, as a TPU does by itself.

  A GPU would otherwise copy all of x and its gradient to float32.
  """
  return jnp.dot(x, kernel, preferred_element_type=jnp.float32)


_narrow_logits.defvjp(
  lambda *operands: (_narrow_logits(*operands), operands),
  lambda operands, d_logits: jax.vjp(jnp.dot, *operands)[1](d_logits.astype(operands[0].dtype)),
)


class Router(nnx.Module):
  def __init__(self, emb_dim: int, routing: Routing, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    self.routing, self.ctx = routing, ctx
    self.kernel = ctx.random({"embed": emb_dim, "router_exp": routing.experts}, emb_dim, rngs)
    if routing.bias:
      self.bias = ctx.constant({"router_exp": routing.experts}, 0, trained=False)

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> Route:
    ctx, routing = self.ctx, self.routing
    kernel = (
      ctx.layout.constrain_to(ctx.cast(self.kernel)) if ctx.layout.needs_operand_constraints else ctx.cast(self.kernel)
    )
    on_gpus = ctx.backends.gpu is not None
    if on_gpus and ctx.precision is None and x.dtype == kernel.dtype:
      logits = _narrow_logits(x, kernel)
    else:
      logits = jnp.dot(x, kernel, precision=ctx.precision, preferred_element_type=jnp.float32)
    logits = ctx.layout.by_tokens(logits)  # [batch, length, experts]
    bias = self.bias[...] if routing.bias else jnp.zeros(routing.experts)
    # Left to the partitioner, top_k gathers every device's tokens.
    batch, length, _ = ctx.layout.dividing_axes(RESIDUAL, x.shape)
    tokens, rows = partition_spec(batch, length), partition_spec(batch)
    order = balanced_order(ctx.layout, x.shape[1])
    on_device = functools.partial(route, routing=routing, length=length, order=order, on_gpus=on_gpus)
    sharded = ctx.layout.per_device(
      on_device, (tokens, partition_spec(), tokens), Route._make([tokens] * 2 + [rows] * 3)
    )
    return sharded(logits, bias, segment_ids)
