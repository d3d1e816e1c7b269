"""Takes one device's tokens to their experts and back. Experts stay on their devices, and tokens travel to them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText.model.kernels import exchange
from MaxText.model.layers.context import LayerContext
from MaxText.sharding.layout import position
from MaxText.sharding.rules import Axes, without

# From rows [rows, embed] sorted by expert, their gates and any dropout keys [rows, 1], each expert's count of rows,
# and the tree of weights.
ExpertMLPs = Callable[[jax.Array, jax.Array, jax.Array | None, jax.Array, Any], jax.Array]


class Sorting(NamedTuple):
  """Each token's picks as rows that are sorted by expert."""

  order: jax.Array  # [rows]: the pick in each row
  slots: jax.Array  # [tokens, per_token]: the row of each pick
  sizes: jax.Array  # [experts]: the rows of each


@jax.custom_vjp
def _spread(tokens: jax.Array, order: jax.Array, slots: jax.Array) -> jax.Array:
  """Copies token t to the rows `slots[t]`."""
  return tokens.at[order // slots.shape[1]].get(mode="promise_in_bounds")


@jax.custom_vjp
def _collect(rows: jax.Array, order: jax.Array, slots: jax.Array) -> jax.Array:
  """Sums each token's rows."""
  return rows.at[slots].get(mode="promise_in_bounds").sum(1)


# Each is the other's transpose, so no gradient needs a slow scatter.
_spread.defvjp(lambda x, *maps: (_spread(x, *maps), maps), lambda maps, d: (_collect(d, *maps), None, None))
_collect.defvjp(lambda x, *maps: (_collect(x, *maps), maps), lambda maps, d: (_spread(d, *maps), None, None))


def _inverse(order: jax.Array, ctx: LayerContext) -> jax.Array:
  """Inverts a permutation. A TPU sorts faster than it scatters, and a GPU the other way round."""
  if ctx.backends.gpu is None:
    return jnp.argsort(order)
  return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), mode="promise_in_bounds", unique_indices=True)


def _on_this_device(
  x: jax.Array,
  gates: jax.Array,
  keys: jax.Array | None,
  sorting: Sorting,
  weights: Any,
  mlps: ExpertMLPs,
  may_drop: bool,
) -> jax.Array:
  order, slots, sizes = sorting

  def cleared(array: jax.Array) -> jax.Array:
    """Dropped picks sort last, into rows that the matmuls and their gradients leave unwritten."""
    is_in_use = (jnp.arange(len(array)) < sizes.sum())[:, None]
    return jnp.where(is_in_use, array, 0) if may_drop else array

  rows = mlps(cleared(_spread(x, order, slots)), cleared(gates), keys, sizes, weights)
  return _collect(cleared(rows), order, slots)


def through_experts(
  x: jax.Array,  # [tokens, embed]
  chosen: jax.Array,  # [tokens, per_token]
  gates: jax.Array,  # [tokens, per_token]
  weights: Any,  # a tree of arrays, each [this device's experts, ...]
  *,
  keys: jax.Array | None,  # [tokens, per_token]: for dropout
  owners: Axes,  # that split the experts
  mlps: ExpertMLPs,
  ctx: LayerContext,
  most_per_expert: int | None,  # if picks may have been dropped
) -> jax.Array:
  """The weighted sum of each token's experts, [tokens, embed]. For use inside `Layout.per_device`."""
  peers = ctx.layout.size(owners)
  local_experts = len(jax.tree.leaves(weights)[0])
  tokens, per_token = chosen.shape

  order = jnp.argsort(chosen.ravel())
  slots = _inverse(order, ctx).reshape(chosen.shape)
  sizes = jax.nn.one_hot(chosen.ravel(), peers * local_experts, dtype=jnp.int32).sum(0)
  gates = _spread(gates.reshape(-1, 1), order, slots.reshape(-1, 1))
  keys = None if keys is None else keys.reshape(-1, 1)[order]
  if not owners:
    return _on_this_device(x, gates, keys, Sorting(order, slots, sizes), weights, mlps, most_per_expert is not None)

  on_gpus = ctx.backends.gpu is not None
  send = (exchange.GPU_BACKENDS if on_gpus else exchange.BACKENDS)[ctx.backends.exchange]
  counts = jax.lax.all_gather(sizes, owners)  # [peers, experts]
  most_from_a_peer = min(chosen.size, local_experts * min(tokens, most_per_expert or tokens))
  in_blocks = on_gpus and ctx.backends.exchange == "padded"
  rounds = exchange.Rounds.of(chosen.size, peers, most_from_a_peer, in_blocks=in_blocks)

  def one_round(index: jax.Array, route: Any, x: jax.Array, gates: jax.Array, weights: Any) -> jax.Array:
    counts, order, slots, keys = route
    out, back = rounds.transfers(counts, position(owners), index)
    rows = send(_spread(x, order, slots), out, owners, rounds.most_per_peer, rounds.capacity)
    gates = send(gates, out, owners, rounds.most_per_peer, rounds.capacity)
    keys = None if keys is None else send(keys, out, owners, rounds.most_per_peer, rounds.capacity)
    rows = mlps(rows, gates, keys, out.receive_sizes.sum(0), weights)
    rows = send(rows, back, owners, rounds.most_per_peer, tokens * per_token)
    return _collect(rows, order, slots)

  # A collective may wait for a whole slice, so all of its devices must take as many rounds.
  # The owners agree already, and a GPU's host would have to wait for that all-reduce.
  lockstep = without(ctx.layout.in_lockstep, owners) if on_gpus else ctx.layout.in_lockstep
  count = jax.lax.pmax(rounds.needed(counts), lockstep)
  return exchange.sum_of_rounds(one_round, on_gpus, count, (counts, order, slots, keys), (x, gates, weights))
