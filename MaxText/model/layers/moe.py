"""A mixture of experts. Experts stay on their devices, and tokens travel to them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels import exchange, grouped_matmul
from MaxText.model.kernels.projection import gather_weight
from MaxText.model.layers.context import LayerContext, Statistics
from MaxText.model.layers.linear import MLP, activate
from MaxText.model.layers.router import Router, Routing
from MaxText.sharding.activations import scope
from MaxText.sharding.layout import HIDDEN, RESIDUAL, partition_spec, position
from MaxText.sharding.rules import Axes, dividing_axes, within, without

INPUT_WEIGHT = ("exp", "embed_no_exp", "mlp")  # the logical axes of wi_0 and wi_1


@jax.custom_vjp
def _spread(tokens: jax.Array, order: jax.Array, slots: jax.Array) -> jax.Array:
  """Copies token t to the rows `slots[t]`. `order` is the inverse permutation of the flattened slots."""
  return tokens.at[order // slots.shape[1]].get(mode="promise_in_bounds")


@jax.custom_vjp
def _collect(rows: jax.Array, order: jax.Array, slots: jax.Array) -> jax.Array:
  """Sums each token's rows."""
  return rows.at[slots].get(mode="promise_in_bounds").sum(1)


# Each is the other's transpose, so no gradient needs a slow scatter.
_spread.defvjp(lambda x, *plan: (_spread(x, *plan), plan), lambda plan, d: (_collect(d, *plan), None, None))
_collect.defvjp(lambda x, *plan: (_collect(x, *plan), plan), lambda plan, d: (_spread(d, *plan), None, None))


def _inverse(order: jax.Array, ctx: LayerContext) -> jax.Array:
  """Of a permutation. A TPU sorts faster than it scatters, and a GPU the other way round."""
  if ctx.backends.gpu is None:
    return jnp.argsort(order)
  return jnp.zeros_like(order).at[order].set(jnp.arange(len(order)), mode="promise_in_bounds", unique_indices=True)


def major_dims(kernel: str, embed: Axes) -> tuple[int, int]:
  """The outermost dimension in memory of the input projections, and of the output's, if `embed` splits them.

  A GPU gathers and scatters only along that one. The Mosaic kernels take a weight as it arrives, with no copy.
  """
  return (1, 2) if embed and kernel in grouped_matmul.MOSAIC_KERNELS.values() else (0, 0)


def _gather_embed(weight: jax.Array, embed: Axes, dim: int, major: int) -> jax.Array:
  if dim != major:
    return gather_weight(weight, embed, dim)
  return jnp.moveaxis(gather_weight(jnp.moveaxis(weight, dim, 0), embed, 0), 0, dim)


def _expert_mlps(
  rows: jax.Array,
  gates: jax.Array,
  sizes: jax.Array,
  weights: Sequence[jax.Array],
  activations: Sequence[str],
  majors: tuple[int, int],
  ctx: LayerContext,
) -> jax.Array:
  wi_0, wi_1, wo = weights
  into, out_of = (
    grouped_matmul.bound(ctx.backends.grouped_matmul, ctx.precision, ctx.backends.gpu, tiles, major)
    for tiles, major in zip(ctx.backends.expert_tiles, majors)
  )
  # With the gates applied here, the backward pass needs neither the last matmul's result nor the way back again.
  hidden = activate([into(rows, wi_0, sizes), into(rows, wi_1, sizes)], activations) * gates
  return out_of(hidden.astype(rows.dtype), wo, sizes)


def _through_experts(
  x: jax.Array,  # [tokens, embed]
  chosen: jax.Array,  # [tokens, per_token]
  gates: jax.Array,
  weights: Sequence[jax.Array],  # this device's experts
  owners: Axes,
  mlps: Callable[..., jax.Array],  # of rows sorted by expert, their gates, the experts' sizes, and the weights
  ctx: LayerContext,
  most_per_expert: int | None,  # if picks may have been dropped
) -> jax.Array:
  peers, held, (tokens, per_token) = ctx.layout.size(owners), len(weights[0]), chosen.shape
  order = jnp.argsort(chosen.ravel())
  slots = _inverse(order, ctx).reshape(chosen.shape)
  sizes = jax.nn.one_hot(chosen.ravel(), peers * held, dtype=jnp.int32).sum(0)
  gates = _spread(gates.reshape(-1, 1), order, slots.reshape(-1, 1))
  if not owners:

    def cleared(array: jax.Array) -> jax.Array:
      """Dropped picks sort last, into rows that the matmuls and their gradients leave unwritten."""
      is_in_use = (jnp.arange(len(array)) < sizes.sum())[:, None]
      return array if most_per_expert is None else jnp.where(is_in_use, array, 0)

    rows = mlps(cleared(_spread(x, order, slots)), cleared(gates), sizes, weights)
    return _collect(cleared(rows), order, slots)

  on_gpus = ctx.backends.gpu is not None
  send = (exchange.GPU_BACKENDS if on_gpus else exchange.BACKENDS)[ctx.backends.exchange]
  counts = jax.lax.all_gather(sizes, owners)  # [peers, experts]
  most = min(chosen.size, held * min(tokens, most_per_expert or tokens))  # from one peer
  rounds = exchange.Rounds.of(chosen.size, peers, most, in_blocks=on_gpus and ctx.backends.exchange == "padded")

  def one_round(index: jax.Array, route: Any, x: jax.Array, gates: jax.Array, *weights: jax.Array) -> jax.Array:
    counts, order, slots = route
    out, back = rounds.transfers(counts, position(owners), index)
    rows = send(_spread(x, order, slots), out, owners, rounds.most_per_peer, rounds.capacity)
    gates = send(gates, out, owners, rounds.most_per_peer, rounds.capacity)
    rows = mlps(rows, gates, out.receive_sizes.sum(0), weights)
    return _collect(send(rows, back, owners, rounds.most_per_peer, tokens * per_token), order, slots)

  # A collective may wait for a whole slice, so all of its devices must take as many rounds.
  # The owners agree already, and a GPU's host would have to wait for that all-reduce.
  lockstep = without(ctx.layout.in_lockstep, owners) if on_gpus else ctx.layout.in_lockstep
  count = jax.lax.pmax(rounds.needed(counts), lockstep)
  return exchange.sum_of_rounds(one_round, count, (counts, order, slots), (x, gates, *weights))


class Experts(nnx.Module):
  """Returns the routed experts' weighted sum, and its statistics."""

  def __init__(
    self, emb_dim: int, width: int, activations: tuple[str, ...], routing: Routing, ctx: LayerContext, rngs: nnx.Rngs
  ) -> None:
    self.activations, self.ctx = activations, ctx
    self.gate = Router(emb_dim, routing, ctx, rngs)
    count, embed, mlp = {"exp": routing.experts}, {"embed_no_exp": emb_dim}, {"mlp": width}
    uses = routing.per_token / routing.experts
    self.wi_0 = ctx.random(count | embed | mlp, emb_dim, rngs, uses=uses)
    self.wi_1 = ctx.random(count | embed | mlp, emb_dim, rngs, uses=uses)
    self.wo = ctx.random(count | mlp | embed, width, rngs, uses=uses)

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, Statistics]:
    ctx = self.ctx
    layout = ctx.layout
    x = layout.by_tokens(x)
    route = self.gate(x, segment_ids)
    owners, embed, mlp = layout.dividing_axes(self.wi_0.logical_axes, self.wi_0.shape)
    batch, length, _ = layout.dividing_axes(HIDDEN, x.shape)
    # Devices that own different experts, or that only store a part of them, share out the tokens of their rows.
    length = dividing_axes(length + without(owners + embed, batch + length), x.shape[1], layout.sizes)
    # Axes that split tokens only store the weights; the others split each expert's width, as in tensor parallelism.
    stored, parallel = within(mlp, batch + length), without(mlp, batch + length)
    capacity = self.gate.routing.capacity(x.shape[1]) if self.gate.routing.capacity_factor else None
    majors = major_dims(ctx.backends.grouped_matmul, embed)
    mlps = functools.partial(_expert_mlps, activations=self.activations, majors=majors, ctx=ctx)

    def on_device(x: jax.Array, chosen: jax.Array, gates: jax.Array, *weights: jax.Array) -> jax.Array:
      dims = ((1, 2, majors[0]), (1, 2, majors[0]), (2, 1, majors[1]))
      whole = [gather_weight(_gather_embed(w, embed, e, major), stored, m) for w, (e, m, major) in zip(weights, dims)]
      x_flat, chosen, gates = (array.reshape(-1, array.shape[-1]) for array in (x, chosen, gates))
      y = _through_experts(x_flat, chosen, gates, whole, owners, mlps, ctx, capacity and capacity * len(x))
      return y.reshape(1, *x.shape)

    rows, wi, wo = partition_spec(batch, length), partition_spec(owners, embed, mlp), partition_spec(owners, mlp, embed)
    sharded = layout.per_device(on_device, (rows, rows, rows, wi, wi, wo), partition_spec(parallel, batch, length))
    # All padding picks the same experts, whose owners would need a further round for it.
    chosen = (
      jnp.where((segment_ids != 0)[..., None], route.experts, self.gate.routing.experts) if owners else route.experts
    )
    partial_sums = sharded(x, chosen, route.gates, *map(ctx.cast, (self.wi_0, self.wi_1, self.wo)))
    y = layout.constrain(layout.by_tokens(partial_sums.sum(0, dtype=x.dtype)), RESIDUAL)
    return checkpoint_name(y, "mlpwo"), {
      "loss": route.imbalance.sum(),
      "picks": route.picks.sum(0),
      "dropped": route.dropped.sum(),
    }


class ExpertsWithShared(nnx.Module):
  """Routed experts beside an MLP that every token visits."""

  def __init__(self, routed: Experts, shared: MLP | None) -> None:
    self.MoeBlock_0 = routed
    self.shared_experts = shared

  def __call__(self, x: jax.Array, segment_ids: jax.Array) -> tuple[jax.Array, Statistics]:
    y, statistics = self.MoeBlock_0(x, segment_ids)
    with scope("shared_experts"):
      return y if self.shared_experts is None else y + self.shared_experts(x), statistics
