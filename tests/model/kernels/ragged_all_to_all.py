"""A stand-in for a collective that the CPU lacks."""

import functools

import jax
import jax.numpy as jnp


def emulated_ragged_all_to_all(rows, buffer, send_starts, send_sizes, starts_at_peer, receive_sizes, *, axis_name):
  """The documented meaning of lax.ragged_all_to_all. Sizes that disagree give NaN."""
  swap = functools.partial(jax.lax.all_to_all, axis_name=axis_name, split_axis=0, concat_axis=0, tiled=True)
  starts, sizes, landings = swap(send_starts), swap(send_sizes), swap(starts_at_peer)
  everyones = jax.lax.all_gather(rows, axis_name)
  for run in range(len(sizes)):
    offset = jnp.arange(len(buffer)) - landings[run]
    source = everyones[run // (len(sizes) // len(everyones))][starts[run] + offset]
    buffer = jnp.where(((offset >= 0) & (offset < sizes[run]))[:, None], source, buffer)
  return jnp.where((sizes == receive_sizes).all(), buffer, jnp.nan)
