"""Carries tokens to the devices that hold their experts, and the results back. For use inside `Layout.per_device`.

A device sends rows sorted by expert. It receives rows sorted by its own experts, then by sender, into a buffer big
enough for the worst case, so that no token is ever dropped.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from MaxText.sharding.rules import Axes


class Transfer(NamedTuple):
  """One device's part in an exchange: for each peer and each expert of the expert's owner, a run of rows."""

  send_starts: jax.Array  # [peers, experts a device]
  send_sizes: jax.Array
  starts_at_peer: jax.Array  # where the runs that this device sends land
  receive_starts: jax.Array
  receive_sizes: jax.Array


def _starts(sizes: jax.Array) -> jax.Array:
  return jnp.cumsum(sizes, -1) - sizes


def plan_transfers(counts: jax.Array, me: jax.Array | int) -> tuple[Transfer, Transfer]:
  """The way out and the way back, from the rows that each device has for each expert: counts [devices, experts]."""
  peers = len(counts)
  sizes = counts.reshape(peers, peers, -1)  # [sender, owner, expert]
  at_sender = _starts(counts).reshape(sizes.shape)
  by_owner = jnp.einsum("soe->oes", sizes)
  at_owner = jnp.einsum("oes->soe", _starts(by_owner.reshape(peers, -1)).reshape(by_owner.shape))
  out = Transfer(at_sender[me], sizes[me], at_owner[me], at_owner[:, me], sizes[:, me])
  back = Transfer(at_owner[:, me], sizes[:, me], at_sender[:, me], at_sender[me], sizes[me])
  return out, back


def ragged(rows: jax.Array, transfer: Transfer, axes: Axes, most_per_peer: int, capacity: int) -> jax.Array:
  """Sends only the rows in use."""
  runs = (transfer.send_starts, transfer.send_sizes, transfer.starts_at_peer, transfer.receive_sizes)
  buffer = jnp.zeros((capacity, rows.shape[1]), rows.dtype)
  return jax.lax.ragged_all_to_all(rows, buffer, *(run.ravel() for run in runs), axis_name=axes)


def _rows_in_runs(starts: jax.Array, sizes: jax.Array, slots: int, unused: int) -> jax.Array:
  """[peers, slots]: the rows of each peer's runs, laid end to end, and then `unused`."""
  slot, ends = jnp.arange(slots)[None], jnp.cumsum(sizes, -1)
  run = jnp.minimum((slot[..., None] >= ends[:, None, :]).sum(-1), sizes.shape[1] - 1)
  return jnp.where(slot < ends[:, -1:], slot + jnp.take_along_axis(starts - _starts(sizes), run, axis=1), unused)


def padded(rows: jax.Array, transfer: Transfer, axes: Axes, most_per_peer: int, capacity: int) -> jax.Array:
  """Sends each peer a block of the worst case's size, for backends without a ragged all-to-all."""
  sources = _rows_in_runs(transfer.send_starts, transfer.send_sizes, most_per_peer, len(rows))
  targets = _rows_in_runs(transfer.receive_starts, transfer.receive_sizes, most_per_peer, capacity)
  blocks = jax.lax.all_to_all(rows.at[sources].get(mode="fill", fill_value=0), axes, 0, 0, tiled=True)
  return jnp.zeros((capacity, rows.shape[1]), rows.dtype).at[targets].add(blocks, mode="drop")


BACKENDS = {"ragged": ragged, "padded": padded}
