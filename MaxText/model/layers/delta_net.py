"""Gated DeltaNet: in place of attention, a state of fixed size that each token reads and corrects."""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from MaxText.model.kernels.attention import context
from MaxText.model.kernels.delta_rule import gated_delta_rule, short_convolution
from MaxText.model.layers.attention import projection
from MaxText.model.layers.context import LayerContext
from MaxText.model.layers.kv_cache import KVCache, LayerCache, RecurrentState
from MaxText.model.layers.mlp import ACTIVATIONS
from MaxText.model.layers.norm import RMSNorm
from MaxText.sharding.layout import QUERIES, RESIDUAL, Layout, partition_spec
from MaxText.sharding.rules import Axes, dividing_axes
from MaxText.sharding.weights import parameter

_LENGTH_EPSILON = 1e-6  # of the norm that gives queries and keys a length of 1
_FIRST_RATES = (1.0, 16.0)  # the ranges of Mamba 2, in which the heads' memories last from a token to a thousand
_FIRST_STEPS = (1e-3, 1e-1)
_STATE = ("decode_batch", "cache_heads", None, None)
_TAIL = ("decode_batch", None, "cache_heads", None)


@dataclass(frozen=True)
class DeltaHeads:
  """The heads of one Gated DeltaNet."""

  count: int  # of values, each with a state
  key_count: int  # of queries and keys
  key_dim: int
  value_dim: int
  taps: int  # of the convolution
  chunk: int
  activation: str = "silu"  # after the convolution
  normalizes: bool = True  # queries and keys

  def flops_per_token(self, length: int) -> float:
    """Of the forward pass's products without weights. Within a chunk, only the causal half counts."""
    chunk = min(self.chunk, length)
    overlaps = 2 * chunk * self.key_dim
    within_chunk = chunk**2 / 3 + chunk * (self.key_dim + 2 * self.value_dim)
    with_state = 3 * 2 * self.key_dim * self.value_dim  # to erase, to write and to read
    return self.key_count * overlaps + self.count * (within_chunk + with_state)

  def axes(self, layout: Layout) -> Axes:
    """Those that split the heads while the rule runs. It needs whole rows, so the length's axes are among them."""
    _, length_axes, head_axes, _ = layout.requested_axes(QUERIES)
    return dividing_axes(head_axes + length_axes, self.count, layout.sizes)


class _Inputs(NamedTuple):
  """Of the rule, before the convolution. Each array starts with [batch, length, heads]."""

  qkv: tuple[jax.Array, ...]
  log_decay: jax.Array
  strength: jax.Array


class GatedDeltaNet(nnx.Module):
  """Is called as attention is."""

  def __init__(self, emb_dim: int, heads: DeltaHeads, ctx: LayerContext, rngs: nnx.Rngs) -> None:
    self.heads = heads
    self.ctx = ctx
    self.layer_path = ""  # its stack fills this in
    embed = {"embed": emb_dim}
    each_head = {"heads": heads.count}
    key_dims = {"kv_heads": heads.key_count, "kv": heads.key_dim}
    value_dims = each_head | {"kv": heads.value_dim}

    self.query = projection(embed, key_dims, ctx, rngs, "query_proj")
    self.key = projection(embed, key_dims, ctx, rngs, "key_proj")
    self.value = projection(embed, value_dims, ctx, rngs, "value_proj")
    self.output_gate = projection(embed, value_dims, ctx, rngs, "query_proj")
    self.strength = projection(embed, each_head, ctx, rngs, "value_proj")
    self.step = projection(embed, each_head, ctx, rngs, "value_proj")
    self.out = projection(value_dims, embed, ctx, rngs, "out_proj")
    self.norm = RMSNorm(heads.value_dim, replace(ctx, norm_offset=0.0))

    taps = {"kv_head_dim": heads.taps}  # a name that no rule splits
    self.query_conv = ctx.random(taps | key_dims, heads.taps, rngs, input_dims=(0,))
    self.key_conv = ctx.random(taps | key_dims, heads.taps, rngs, input_dims=(0,))
    self.value_conv = ctx.random(taps | value_dims, heads.taps, rngs, input_dims=(0,))

    # A token's log-decay is -rate * softplus(step + step_bias).
    rates = jax.random.uniform(rngs.params(), (heads.count,), jnp.float32, *_FIRST_RATES)
    steps = jnp.exp(jax.random.uniform(rngs.params(), (heads.count,), jnp.float32, *map(math.log, _FIRST_STEPS)))
    self.log_rate = parameter(jnp.log(rates).astype(ctx.weight_dtype), ("heads",))
    self.step_bias = parameter(jnp.log(jnp.expm1(steps)).astype(ctx.weight_dtype), ("heads",))

  def __call__(
    self, x: jax.Array, positions: jax.Array, segment_ids: jax.Array, cache: LayerCache | None = None
  ) -> jax.Array:
    """x: [batch, length, embed]. positions, segment_ids: [batch, length]. Returns the shape of x."""
    if cache:
      read = self._read_cached(x, positions, cache[self.layer_path])
    else:
      read = self._read(self._project(x), segment_ids)

    read = checkpoint_name(self._by_heads(read), "context")  # [batch, length, heads, value_dim]
    gate = checkpoint_name(self._by_heads(self.output_gate(x)), "query_proj")
    gated = self.norm(read) * jax.nn.silu(gate)
    return checkpoint_name(self.ctx.layout.constrain(self.out(gated), RESIDUAL), "out_proj")

  def empty_cache(self, rows: int, slots: int) -> RecurrentState:
    """The same for any number of slots."""
    heads = self.heads
    state = jnp.zeros((rows, heads.count, heads.key_dim, heads.value_dim), jnp.float32)
    tails = [jnp.zeros((rows, heads.taps - 1, *kernel.shape[1:]), self.ctx.dtype) for kernel in self._kernels]
    return self._cached(state, tails)

  @property
  def _kernels(self) -> tuple[jax.Array, ...]:
    return tuple(map(self.ctx.cast, (self.query_conv, self.key_conv, self.value_conv)))

  def _by_heads(self, x: jax.Array) -> jax.Array:
    """Splits x [batch, length, heads, ...] as the projections do, with each head on one device."""
    return self.ctx.layout.constrain_to(x, *self.ctx.layout.whole_heads(x.shape))

  def _project(self, x: jax.Array) -> _Inputs:
    layers = (self.query, self.key, self.value, self.step, self.strength)
    *qkv, step, strength = (checkpoint_name(self._by_heads(layer(x)), layer.matrix.info.produces) for layer in layers)
    rate = jnp.exp(self.log_rate[...].astype(jnp.float32))[None, None]
    log_decay = -rate * jax.nn.softplus(step.astype(jnp.float32) + self.step_bias[...][None, None])
    return _Inputs(tuple(qkv), log_decay, jax.nn.sigmoid(strength.astype(jnp.float32)))

  def _read(self, inputs: _Inputs, segment_ids: jax.Array) -> jax.Array:
    """Runs the rule on each device's rows and heads. Returns [batch, length, heads, value_dim]."""
    layout = self.ctx.layout
    batch_axes, length_axes = layout.dividing(layout.requested_axes(QUERIES)[:2], segment_ids.shape)
    head_axes = self.heads.axes(layout)
    is_balanced = context.balanced_order(layout, segment_ids.shape[1]) is not None
    on_a_device = functools.partial(
      _on_whole_rows, self.heads, self.ctx.precision, layout.size(length_axes) if is_balanced else 1
    )

    # With fewer key heads than shards, each shard gets a copy of the one that its values go with.
    shards = layout.size(head_axes)
    copies = shards // math.gcd(shards, self.heads.key_count)
    kernels = _with_copies(self._kernels, copies)
    inputs = inputs._replace(qkv=_with_copies(inputs.qkv, copies))

    by_head = partition_spec(batch_axes, (), head_axes)
    in_specs = (by_head, partition_spec((), head_axes), partition_spec(batch_axes))
    # The rule's intermediates are several times its inputs. So only one block of a pattern holds them at a time.
    return layout.per_device(jax.checkpoint(on_a_device), in_specs, by_head)(inputs, kernels, segment_ids)

  def _read_cached(self, x: jax.Array, positions: jax.Array, cache: KVCache) -> jax.Array:
    """Padding comes first and has negative positions. It leaves zeros in the tails, and the first token resets S."""
    assert isinstance(cache.arrays, RecurrentState)
    inputs = self._project(jnp.where(positions[..., None] >= 0, x, 0))
    read, state = _mix(self.heads, self.ctx.precision, inputs, self._kernels, positions <= 0, cache.arrays)
    tails = [jnp.concatenate(both, 1)[:, x.shape[1] :] for both in zip(cache.arrays.tails, inputs.qkv)]
    cache.arrays = self._cached(state, tails)
    return read

  def _cached(self, state: jax.Array, tails: list[jax.Array]) -> RecurrentState:
    layout = self.ctx.layout
    return RecurrentState(layout.constrain(state, _STATE), tuple(layout.constrain(tail, _TAIL) for tail in tails))


def _with_copies(qkv: tuple[jax.Array, ...], copies: int) -> tuple[jax.Array, ...]:
  """Repeats each head of the queries and keys [..., heads, dim]."""
  return qkv if copies == 1 else (*(jnp.repeat(x, copies, -2) for x in qkv[:2]), qkv[2])


def _on_whole_rows(
  heads: DeltaHeads,
  precision: str | None,
  balanced_shards: int,
  inputs: _Inputs,
  kernels: tuple[jax.Array, ...],
  segment_ids: jax.Array,
) -> jax.Array:
  """Above 1, `balanced_shards` says that the tokens come and go in the order that balances context parallelism."""
  if balanced_shards > 1:
    inputs, segment_ids = jax.tree.map(lambda x: context.in_own_order(x, balanced_shards), (inputs, segment_ids))
  starts = jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0
  read, _ = _mix(heads, precision, inputs, kernels, starts)
  return context.in_balanced_order(read, balanced_shards) if balanced_shards > 1 else read


def _mix(
  heads: DeltaHeads,
  precision: str | None,
  inputs: _Inputs,
  kernels: tuple[jax.Array, ...],
  starts: jax.Array,
  earlier: RecurrentState | None = None,
) -> tuple[jax.Array, jax.Array]:
  """The convolution and the rule. Returns what each token reads, and the last state."""
  dtype = inputs.qkv[0].dtype
  state, tails = earlier or (None, [None] * len(kernels))
  convolved = [short_convolution(x, kernel, starts, tail) for x, kernel, tail in zip(inputs.qkv, kernels, tails)]
  q, k, v = map(ACTIVATIONS[heads.activation], convolved)
  if heads.normalizes:
    q, k = (x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + _LENGTH_EPSILON) for x in (q, k))

  q, k, v = (x.astype(dtype) for x in (q * heads.key_dim**-0.5, k, v))
  return gated_delta_rule(
    q, k, v, inputs.log_decay, inputs.strength, starts, state, chunk=heads.chunk, precision=precision
  )
