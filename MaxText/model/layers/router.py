"""Chooses each token's experts."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from MaxText.model.kernels.attention.context import balanced_order
from MaxText.model.layers.adapted import Matrix
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.dropout import Masks, folded
from MaxText.sharding.layout import RESIDUAL, gather, partition_spec, position
from MaxText.sharding.rules import Axes


@dataclass(frozen=True)
class Routing:
  experts: int
  per_token: int
  balance_weight: float
  score: str = ""  # "softmax" or "sigmoid" over all experts; empty is a softmax over the chosen ones
  normalizes: bool | None = None  # makes a token's gates sum to 1. By default, unless `score` is "softmax"
  bias: bool = False  # sways the choice but not the gates
  logit_bias: bool = False  # in place of that: an ordinary one of the logits, which is trained
  scale: float = 1.0
  groups: int = 0
  best_groups: int = 0
  capacity_factor: float = 0.0  # 0 drops no token
  z_multiplier: float = 0.0  # of the squared log-sum-exp of a token's logits (ST-MoE's z-loss)
  scales_input: bool = False  # the gates are the scores as they are, and multiply an expert's input, not its result
  is_random: bool = False  # in a training step, the tokens' keys choose the experts

  def capacity(self, length: int) -> int:
    """The tokens of one row that one expert takes."""
    if not self.capacity_factor:
      return length
    even_share = -(-length * self.per_token // self.experts)
    return max(1, int(even_share * self.capacity_factor))


class Route(NamedTuple):
  experts: jax.Array  # [batch, length, per_token]; a dropped pick has the number after the last expert's
  gates: jax.Array  # [batch, length, per_token]: the weight of each expert's result
  imbalance: jax.Array  # [batch]: each row's balance loss times its number of real tokens
  picks: jax.Array  # [batch, experts]: by real tokens, before any is dropped
  dropped: jax.Array  # [batch]
  z_loss: jax.Array | None  # [batch]: summed over real tokens. None if its multiplier is 0


def _keep_best_groups(preference: jax.Array, routing: Routing) -> jax.Array:
  """preference: [batch, length, experts]. Experts outside a token's best groups get -inf."""
  grouped = preference.reshape(*preference.shape[:-1], routing.groups, -1)
  # DeepSeek-V3 rates a group by its best two experts, and V2 by its best one.
  counted = min(2 if routing.score == "sigmoid" else 1, grouped.shape[-1])
  leaders, _ = jax.lax.top_k(grouped, counted)
  _, best = jax.lax.top_k(leaders.sum(-1), routing.best_groups)
  is_best = jax.nn.one_hot(best, routing.groups, dtype=bool).any(-2)
  return jnp.where(is_best[..., None], grouped, -jnp.inf).reshape(preference.shape)


def _choose(logits: jax.Array, scores: jax.Array, bias: jax.Array, routing: Routing) -> jax.Array:
  """logits, scores: [batch, length, experts]. Returns [batch, length, per_token]."""
  by_scores = routing.score and not routing.scales_input  # large logits have sigmoids that round to the same
  preference = jax.lax.stop_gradient((scores if by_scores else logits) + bias[None, None])
  if routing.groups:
    preference = _keep_best_groups(preference, routing)
  return jax.lax.top_k(preference, routing.per_token)[1]


def _draw(keys: jax.Array, routing: Routing) -> jax.Array:
  """From uint32 keys [batch, length], different experts for each token, [batch, length, per_token]."""
  lots = folded(keys[..., None], jnp.arange(routing.experts)[None, None])
  return jax.lax.top_k((lots >> 8).astype(jnp.float32), routing.per_token)[1]  # which holds 24 bits exactly


def _places_in_queue(picked: jax.Array, length: Axes, order: np.ndarray | None) -> jax.Array:
  """How many tokens up to each have picked each expert. `order` has the row's places as they are stored."""
  whole = gather(picked, length, 1)
  places = whole.cumsum(1) if order is None else whole[:, np.argsort(order)].cumsum(1)[:, order]
  return jax.lax.dynamic_slice_in_dim(places, position(length) * picked.shape[1], picked.shape[1], 1)


def _z_loss(logits: jax.Array, segment_ids: jax.Array, multiplier: float, length: Axes) -> jax.Array | None:
  if not multiplier:
    return None
  squares = jnp.where(segment_ids != 0, jnp.square(jax.nn.logsumexp(logits, -1)), 0)  # [batch, length]
  return multiplier * jax.lax.psum(squares.sum(1), length)


def route(
  logits: jax.Array,
  bias: jax.Array,
  segment_ids: jax.Array,
  routing: Routing,
  length: Axes = (),
  order: np.ndarray | None = None,
  on_gpus: bool = False,
  keys: jax.Array | None = None,
) -> Route:
  """logits [batch, length, experts], split over `length`; bias [experts] sways the choice but not the gates.

  With `keys` [batch, length], the choice is random.
  """
  scores = jax.nn.sigmoid(logits) if routing.score == "sigmoid" else jax.nn.softmax(logits)
  experts = _choose(logits, scores, bias, routing) if keys is None else _draw(keys, routing)

  picked = jax.nn.one_hot(experts, routing.experts)  # [batch, length, per_token, experts]
  # XLA's GPU compiler turns this sum into a gather by itself, and in a pipelined loop crashes on the one that it made.
  gates = jnp.take_along_axis(scores, experts, -1) if on_gpus else (picked * scores[:, :, None]).sum(-1)
  normalizes = routing.score != "softmax" if routing.normalizes is None else routing.normalizes
  if normalizes and not routing.scales_input:
    gates /= gates.sum(-1, keepdims=True) + 1e-20

  real = (segment_ids != 0)[..., None]
  picked = picked.sum(2) * real
  probability = scores / (scores.sum(-1, keepdims=True) + 1e-20) * real
  picks, probability, tokens = jax.lax.psum((picked.sum(1), probability.sum(1), real.sum((1, 2))), length)
  imbalance = routing.experts * (picks * probability).sum(-1) / jnp.maximum(tokens, 1)

  dropped = jnp.zeros(len(logits))
  if routing.capacity_factor:
    places = jnp.take_along_axis(_places_in_queue(picked, length, order), experts, -1)
    capacity = routing.capacity(logits.shape[1] * jax.lax.psum(1, length))
    is_kept = real & (places <= capacity)
    experts = jnp.where(is_kept, experts, routing.experts)
    gates = gates * is_kept
    dropped = jnp.maximum(picks - capacity, 0).sum(-1)

  return Route(
    experts=experts,
    gates=gates * routing.scale,
    imbalance=imbalance * routing.balance_weight,
    picks=picks,
    dropped=dropped,
    z_loss=_z_loss(logits, segment_ids, routing.z_multiplier, length),
  )


class Router(nnx.Module):
  def __init__(self, emb_dim: int, routing: Routing, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    self.routing = routing
    self.ctx = ctx
    self.layer_masks: Masks | None = None  # a training step fills this in, with the tokens' keys
    experts = {"router_exp": routing.experts}
    self.kernel = ctx.random({"embed": emb_dim} | experts, emb_dim, rngs, role="router", input_dims=(0,))
    if routing.bias:  # it gets no gradient, and differs between experts by less than bfloat16 can tell
      self.bias = ctx.constant(experts, 0, "float32", role="router_bias")
    elif routing.logit_bias:
      self.bias = ctx.constant(experts, 0, role="bias")

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> Route:
    """x: [batch, length, embed]. segment_ids: [batch, length]."""
    layout = self.ctx.layout
    logits = Matrix.of(self, "kernel", self.ctx).project(x)  # float32 [batch, length, experts]
    if self.routing.logit_bias:
      logits += self.bias[...].astype(jnp.float32)[None, None]
    bias = self.bias[...] if self.routing.bias else jnp.zeros(self.routing.experts)

    # Left to the partitioner, top_k gathers every device's tokens.
    batch, length, _ = layout.dividing_axes(RESIDUAL, x.shape)
    order = balanced_order(layout, x.shape[1])
    keys = self.layer_masks.keys_of(x) if self.routing.is_random and self.layer_masks else None

    def on_device(logits: jax.Array, bias: jax.Array, segment_ids: jax.Array, keys: jax.Array | None) -> Route:
      return route(logits, bias, segment_ids, self.routing, length, order, self.ctx.backends.gpu is not None, keys)

    tokens = partition_spec(batch, length)
    rows = partition_spec(batch)
    out_specs = Route._make([tokens, tokens, rows, rows, rows, rows])
    sharded = layout.per_device(on_device, (tokens, partition_spec(), tokens, tokens), out_specs)
    return sharded(logits, bias, segment_ids, keys)
