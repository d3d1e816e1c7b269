"""Attention kernels written as a user would, outside the package."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp

from MaxText.model.kernels.attention.protocol import AttentionKernel


def attend(q, k, v, queries, keys, options):
  distance = queries.positions[:, :, None] - keys.positions[:, None, :]
  mask = (distance >= 0) & (queries.segments[:, :, None] == keys.segments[:, None, :])
  if options.window:
    mask &= distance < options.window
  return jax.nn.dot_product_attention(q, k, v, mask=mask[:, None], scale=1.0)


def obstacle(problem):
  return "it takes no soft cap" if problem.soft_cap else None


def attend_fetching(q, k, v, queries, keys, options):
  k, v, keys = jax.lax.all_gather((k, v, keys), options.context, axis=1, tiled=True)
  return attend(q, k, v, queries, keys, options)


def attend_in_a_loop(q, *others):
  out = attend(q, *others)
  return jax.lax.while_loop(lambda x: x.sum() > 1, lambda x: x / 2, out)


KERNEL = AttentionKernel(attend, obstacle)
FETCHING = AttentionKernel(attend_fetching, obstacle, fetches_keys=True)
DOUBLED = AttentionKernel(lambda *arguments: 2 * attend(*arguments), obstacle)
FORWARD_ONLY = AttentionKernel(attend_in_a_loop, obstacle)

WITHOUT_OBSTACLE = SimpleNamespace(attend=attend)
FEW_ARGUMENTS = AttentionKernel(lambda q, k, v: q, obstacle)
BOOLEAN_OBSTACLE = AttentionKernel(attend, lambda problem: False)
RAISING_OBSTACLE = AttentionKernel(attend, lambda problem: problem.sequence_length)
TRANSPOSED = AttentionKernel(lambda *arguments: attend(*arguments).swapaxes(1, 2), obstacle)
NARROWED = AttentionKernel(lambda *arguments: attend(*arguments).astype(jnp.bfloat16), obstacle)
WITH_STATISTICS = AttentionKernel(lambda *arguments: (attend(*arguments), 0), obstacle)
UNGROUPED = AttentionKernel(lambda q, k, *others: q * k, obstacle)
