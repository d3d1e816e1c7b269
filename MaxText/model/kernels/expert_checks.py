"""Tries the experts' kernels on the devices at hand, gradients included."""

import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from MaxText.model.kernels import exchange, trials
from MaxText.sharding.layout import Layout, position
from MaxText.sharding.rules import Axes

_RESULT_ELEMENTS = 2**23  # enough for each core of a GPU to take a second tile
_SENT_ROWS = 256


def grouped_matmul_errors(
  multiply: Callable[..., jax.Array], inner: int, outer: int, dtype: str = "bfloat16", largest_group: int = 0
) -> dict[str, jax.Array]:
  """The worst row's error in `multiply(x, w, sizes)` and its gradients, with lopsided and empty groups.

  The rows past the last group hold NaN, in x and in the result's gradient.
  """
  sizes = (3, 0, largest_group or min(_RESULT_ELEMENTS // min(inner, outer), 2**14), 1, 197, 0)
  used = sum(sizes)
  groups = [slice(*ends) for ends in itertools.pairwise(np.cumsum((0, *sizes)))]

  def plain(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.concatenate([jnp.dot(x[rows], matrix, precision="highest") for rows, matrix in zip(groups, w)])

  def with_unused_rows(rows: jax.Array) -> jax.Array:
    unused = 64 + (-used) % 64  # at least 64, and up to a multiple of it
    return jnp.pad(rows, ((0, unused), (0, 0)), constant_values=jnp.nan)

  @trials.jit_as_the_step
  def compare(seed: jax.Array, sizes: jax.Array) -> dict[str, jax.Array]:
    x = trials.normal(seed, (used, inner), dtype)
    w = trials.normal(seed + 1, (len(sizes), inner, outer), dtype)
    d_out = trials.normal(seed + 2, (used, outer), dtype)

    out, pull = jax.vjp(lambda x, w: multiply(x, w, sizes), with_unused_rows(x), w)
    dx, dw = pull(with_unused_rows(d_out))
    plain_out, plain_pull = jax.vjp(plain, x, w)
    plain_dx, plain_dw = plain_pull(d_out)
    return {
      "the result": trials.worst_row(out[:used], plain_out),
      "the input's gradient": trials.worst_row(dx[:used], plain_dx),
      "the weights' gradient": trials.worst_row(dw, plain_dw),
    }

  return compare(np.int32(0), np.array(sizes, np.int32))


def grouped_matmul_obstacle(
  multiply: Callable[..., jax.Array], inner: int, outer: int, dtype: str = "bfloat16", largest_group: int = 0
) -> str | None:
  """Why `multiply` cannot serve for matrices of [inner, outer], if it cannot."""
  return trials.obstacle(lambda: grouped_matmul_errors(multiply, inner, outer, dtype, largest_group), "plain matmuls")


def exchange_errors(
  send: Callable[..., jax.Array], layout: Layout, owners: Axes, width: int, dtype: str = "bfloat16"
) -> dict[str, jax.Array]:
  """The worst row's error after a trip to the experts' owners and back, and in its gradient, on all of the mesh.

  The load is lopsided enough for several rounds, and some experts get nothing. Every process of a job must call this.
  """
  assert layout.mesh is not None
  everywhere = layout.mesh.axis_names
  peers = layout.size(owners)
  capacity = exchange.buffer_rows(_SENT_ROWS, peers * _SENT_ROWS)
  shares = np.array([3 * peers, 0, 1] + [1, 0, 2] * (peers - 1))
  counts = np.random.default_rng(0).multinomial(_SENT_ROWS - 5, shares / shares.sum(), peers)  # [peers, experts]

  def trip(send: Callable[..., jax.Array], counts: jax.Array, rows: jax.Array, gates: jax.Array) -> jax.Array:
    def one_round(index: jax.Array, counts: jax.Array, rows: jax.Array, gates: jax.Array) -> jax.Array:
      out, back = exchange.plan_transfers(counts, position(owners), index * capacity, capacity)
      rows = send(rows, out, owners, _SENT_ROWS, capacity)
      gates = send(gates, out, owners, _SENT_ROWS, capacity)

      # A row that lands in the wrong place must show, even if it finds its way back.
      place = 1 + (jnp.arange(capacity)[:, None] + position(owners)) % 7
      return send((rows * gates * place).astype(dtype), back, owners, _SENT_ROWS, _SENT_ROWS)

    rounds = exchange.count_rounds(counts, capacity)
    return exchange.sum_of_rounds(one_round, True, rounds, counts, (rows, gates))

  def on_device(counts: jax.Array) -> dict[str, jax.Array]:
    # Small whole numbers multiply and add exactly, in any order.
    keys = jax.random.split(jax.random.key(position(everywhere)), 3)
    rows = jax.random.randint(keys[0], (_SENT_ROWS, width), 1, 5).astype(dtype)
    d_out = jax.random.randint(keys[1], (_SENT_ROWS, width), 1, 5).astype(dtype)
    gates = jax.random.randint(keys[2], (_SENT_ROWS, 1), 1, 5).astype(jnp.float32)

    def both_passes(send: Callable[..., jax.Array]) -> tuple[jax.Array, ...]:
      out, pull = jax.vjp(lambda *arrays: trip(send, counts, *arrays), rows, gates)
      return out, *pull(d_out)

    names = ("the result", "the rows' gradient", "the gates' gradient")
    errors = map(trials.worst_row, both_passes(send), both_passes(exchange.padded))
    return jax.lax.pmax(dict(zip(names, errors)), everywhere)

  compare = trials.jit_as_the_step(layout.per_device(on_device, PartitionSpec(), PartitionSpec()))
  return compare(counts.astype(np.int32))


def exchange_obstacle(
  send: Callable[..., jax.Array], layout: Layout, owners: Axes, width: int, dtype: str = "bfloat16"
) -> str | None:
  """Why `send` cannot carry rows of this width over the axes `owners`, if it cannot."""
  return trials.obstacle(lambda: exchange_errors(send, layout, owners, width, dtype), "the padded exchange")
