"""Carries tokens to the devices that hold their experts, and the results back. For use inside `Layout.per_device`.

A row is one token's vector, for one of its experts. A device sends rows sorted by expert. It receives rows sorted by
its own experts, then by sender, into a buffer a little larger than an even share. What does not fit goes in further
rounds, so that no token is ever dropped.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from MaxText.model.kernels.late_zeros import zeros_after
from MaxText.sharding.rules import Axes

SLACK = 1.125  # a buffer's rows over an even share
BLOCK_SLACK = 1.09  # the same for one peer's block, whose unused rows travel too


class Transfer(NamedTuple):
  """One device's part in an exchange: for each peer and each expert of the expert's owner, a run of rows."""

  send_starts: jax.Array  # [peers, experts a device]
  send_sizes: jax.Array
  starts_at_peer: jax.Array  # where the runs that this device sends land
  receive_starts: jax.Array
  receive_sizes: jax.Array
  sources_at_peer: jax.Array  # where the runs that it receives come from

  def back(self) -> "Transfer":
    """Returns each run to where it came from."""
    return Transfer(
      send_starts=self.receive_starts,
      send_sizes=self.receive_sizes,
      starts_at_peer=self.sources_at_peer,
      receive_starts=self.send_starts,
      receive_sizes=self.send_sizes,
      sources_at_peer=self.starts_at_peer,
    )


def _ceil_div(count: Any, unit: int) -> Any:
  return -(-count // unit)


def _starts(sizes: jax.Array) -> jax.Array:
  """Where runs of these sizes start, if they are laid end to end along the last dimension."""
  return jnp.cumsum(sizes, -1) - sizes


def buffer_rows(even_share: int, worst_case: int) -> int:
  """How many rows a device receives in one round."""
  unit = 512 if even_share >= 4096 else 1  # whole tiles of the grouped matmul
  return min(worst_case, _ceil_div(int(even_share * SLACK), unit) * unit)


def count_rounds(counts: jax.Array, capacity: int) -> jax.Array:
  """As many as the fullest device needs. counts [devices, experts] are the rows that each has for each expert."""
  received = counts.sum(0).reshape(len(counts), -1).sum(1)  # [devices]
  return _ceil_div(received.max(), capacity)


def _both_ways(at_sender: jax.Array, at_owner: jax.Array, sizes: jax.Array, me: Any) -> tuple[Transfer, Transfer]:
  """Device `me`'s way out and back, from each run's start, landing place and size: all [sender, owner, expert]."""
  out = Transfer(
    send_starts=at_sender[me],
    send_sizes=sizes[me],
    starts_at_peer=at_owner[me],
    receive_starts=at_owner[:, me],
    receive_sizes=sizes[:, me],
    sources_at_peer=at_sender[:, me],
  )
  return out, out.back()


def _starts_at_owner(sizes: jax.Array) -> jax.Array:
  """[sender, owner, expert]: where each run lands, among rows that are sorted by expert and then by sender."""
  by_owner = jnp.einsum("soe->oes", sizes)
  starts = _starts(by_owner.reshape(len(sizes), -1)).reshape(by_owner.shape)
  return jnp.einsum("oes->soe", starts)


def plan_transfers(counts: jax.Array, me: jax.Array | int, first: Any, capacity: int) -> tuple[Transfer, Transfer]:
  """The way out and the way back, from the rows that each device has for each expert: counts [devices, experts].

  Of all the rows that a device is to receive, this round takes `capacity`, beginning with the one numbered `first`.
  """
  peers = len(counts)
  sizes = counts.reshape(peers, peers, -1)  # [sender, owner, expert]
  at_owner = _starts_at_owner(sizes) - first

  sent_before = jnp.clip(-at_owner, 0, sizes)  # of each run, before this round and after it
  sent_after = jnp.clip(capacity - at_owner, 0, sizes)
  at_sender = _starts(counts).reshape(sizes.shape) + sent_before
  return _both_ways(at_sender, jnp.clip(at_owner, 0, capacity), sent_after - sent_before, me)


def _plan_blocks(counts: jax.Array, me: jax.Array | int, first: Any, block: int) -> tuple[Transfer, Transfer]:
  """As `plan_transfers`, but this round takes `block` of the rows that each device has for each other."""
  sizes = counts.reshape(len(counts), len(counts), -1)  # [sender, owner, expert]
  in_block = _starts(sizes) - first

  sent_before = jnp.clip(-in_block, 0, sizes)
  sending = jnp.clip(block - in_block, 0, sizes) - sent_before
  at_sender = _starts(counts).reshape(sizes.shape) + sent_before
  return _both_ways(at_sender, _starts_at_owner(sending), sending, me)


class Rounds(NamedTuple):
  """How an exchange is cut into rounds."""

  capacity: int  # rows that a device receives in one
  most_per_peer: int
  in_blocks: bool

  @staticmethod
  def of(rows: int, peers: int, most_per_peer: int, in_blocks: bool) -> "Rounds":
    """For devices that each send `rows`.

    One peer may fill most of a buffer, which makes for the fewest rounds. But the padded exchange then sends about a
    buffer to every peer. In blocks, each peer has an equal part of the buffer, and little more than the rows travels.
    """
    if not in_blocks:
      capacity = buffer_rows(rows, peers * most_per_peer)
      return Rounds(capacity, min(most_per_peer, capacity), in_blocks)

    share = _ceil_div(rows, peers)
    unit = 8 if share >= 256 else 1  # the GPUs' grouped matmul would copy other numbers of rows
    block = min(most_per_peer, max(share, int(share * BLOCK_SLACK) // unit * unit))
    return Rounds(peers * block, block, in_blocks)

  def needed(self, counts: jax.Array) -> jax.Array:
    """How many rounds carry counts [devices, experts]."""
    if self.in_blocks:
      by_pair = counts.reshape(len(counts), len(counts), -1).sum(-1)  # [sender, owner]
      return _ceil_div(by_pair.max(), self.most_per_peer)
    return count_rounds(counts, self.capacity)

  def transfers(self, counts: jax.Array, me: jax.Array | int, index: Any) -> tuple[Transfer, Transfer]:
    """Device `me`'s way out and way back, in the round numbered `index`."""
    if self.in_blocks:
      return _plan_blocks(counts, me, index * self.most_per_peer, self.most_per_peer)
    return plan_transfers(counts, me, index * self.capacity, self.capacity)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def sum_of_rounds(
  one_round: Callable[..., jax.Array], on_gpus: bool, rounds: jax.Array, route: Any, inputs: Any
) -> jax.Array:
  """Adds up `one_round(index, route, *inputs)`, which is shaped as the first input. Only the inputs get gradients.

  A loop whose length depends on the data can keep nothing for its backward pass, which therefore recomputes.
  """

  def add(index: jax.Array, total: jax.Array) -> jax.Array:
    return total + one_round(index, route, *inputs)

  return jax.lax.fori_loop(0, rounds, add, jnp.zeros_like(inputs[0]))


def _rounds_forward(
  one_round: Callable[..., jax.Array], on_gpus: bool, rounds: jax.Array, route: Any, inputs: Any
) -> Any:
  return sum_of_rounds(one_round, on_gpus, rounds, route, inputs), (rounds, route, inputs)


def _rounds_backward(one_round: Callable[..., jax.Array], on_gpus: bool, saved: Any, d_total: jax.Array) -> Any:
  rounds, route, inputs = saved

  def add(index: jax.Array, totals: Any) -> Any:
    _, pull = jax.vjp(functools.partial(one_round, index, route), *inputs)
    return jax.tree.map(jnp.add, totals, pull(d_total))

  def zeros(like: jax.Array) -> jax.Array:
    return zeros_after(d_total, rounds, like.shape, like.dtype) if on_gpus else jnp.zeros_like(like)

  return None, None, jax.lax.fori_loop(0, rounds, add, jax.tree.map(zeros, inputs))


sum_of_rounds.defvjp(_rounds_forward, _rounds_backward)


def ragged(rows: jax.Array, transfer: Transfer, axes: Axes, most_per_peer: int, capacity: int) -> jax.Array:
  """Sends only those of rows [count, width] that are in use. Returns what arrives, [capacity, width]."""
  runs = (transfer.send_starts, transfer.send_sizes, transfer.starts_at_peer, transfer.receive_sizes)
  buffer = jnp.zeros((capacity, rows.shape[1]), rows.dtype)
  return jax.lax.ragged_all_to_all(rows, buffer, *(run.ravel() for run in runs), axis_name=axes)


def _rows_in_runs(starts: jax.Array, sizes: jax.Array, slots: int, unused: int) -> jax.Array:
  """[peers, slots]: the rows of each peer's runs, laid end to end, and then `unused`."""
  slot = jnp.arange(slots)[None]
  ends = jnp.cumsum(sizes, -1)
  run = jnp.minimum((slot[..., None] >= ends[:, None, :]).sum(-1), sizes.shape[1] - 1)

  is_used = slot < ends[:, -1:]
  row = slot + jnp.take_along_axis(starts - _starts(sizes), run, axis=1)
  return jnp.where(is_used, row, unused)


def _swap_blocks(
  rows: jax.Array, transfer: Transfer, axes: Axes, most_per_peer: int, capacity: int
) -> tuple[jax.Array, jax.Array]:
  """What the peers sent [peers, most_per_peer, width], and each row's place in the buffer [peers, most_per_peer]."""
  sources = _rows_in_runs(transfer.send_starts, transfer.send_sizes, most_per_peer, len(rows))
  targets = _rows_in_runs(transfer.receive_starts, transfer.receive_sizes, most_per_peer, capacity)
  blocks = rows.at[sources].get(mode="fill", fill_value=0)
  return jax.lax.all_to_all(blocks, axes, 0, 0, tiled=True), targets


def padded(rows: jax.Array, transfer: Transfer, axes: Axes, most_per_peer: int, capacity: int) -> jax.Array:
  """Sends each peer a block as large as any may need, with an ordinary all-to-all."""
  blocks, targets = _swap_blocks(rows, transfer, axes, most_per_peer, capacity)
  return jnp.zeros((capacity, rows.shape[1]), rows.dtype).at[targets].add(blocks, mode="drop")


def _padded_by_gather(rows: jax.Array, transfer: Transfer, axes: Axes, most_per_peer: int, capacity: int) -> jax.Array:
  """As `padded`, but it scatters only the rows' numbers. A GPU would add each element of the rows atomically."""
  blocks, targets = _swap_blocks(rows, transfer, axes, most_per_peer, capacity)
  arrivals = jnp.full(capacity, targets.size).at[targets.ravel()].set(jnp.arange(targets.size), mode="drop")
  return blocks.reshape(targets.size, -1).at[arrivals].get(mode="fill", fill_value=0)


def _sending_gradients_back(
  send: Callable[..., jax.Array], rows: jax.Array, transfer: Transfer, axes: Axes, most_per_peer: int, capacity: int
) -> jax.Array:
  """`send`, with a gradient that is the same exchange the other way.

  JAX's own would scatter rows, and exchange offsets that every device already knows.
  """
  length = len(rows)

  @jax.custom_vjp
  def there(rows: jax.Array, transfer: Transfer) -> jax.Array:
    return send(rows, transfer, axes, most_per_peer, capacity)

  def back(transfer: Transfer, d_received: jax.Array) -> tuple[jax.Array, None]:
    return send(d_received, transfer.back(), axes, most_per_peer, length), None

  there.defvjp(lambda rows, transfer: (there(rows, transfer), transfer), back)
  return there(rows, transfer)


BACKENDS: dict[str, Callable[..., jax.Array]] = {"ragged": ragged, "padded": padded}
GPU_BACKENDS: dict[str, Callable[..., jax.Array]] = {
  "ragged": functools.partial(_sending_gradients_back, ragged),
  "padded": functools.partial(_sending_gradients_back, _padded_by_gather),
}
