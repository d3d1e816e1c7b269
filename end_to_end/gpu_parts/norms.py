"""The kernel that norms and rotates each head of the queries or keys."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from end_to_end.gpu_parts import references
from end_to_end.gpu_parts.comparing import Case, compare, normal, start, worst_errors
from MaxText.model.kernels import head_norm
from MaxText.system.hardware.gpus import Gpu
from MaxText.training.setup.attention_kernel import has_head_norm

TOLERANCE = 0.01  # of `worst_error`
_EPSILON = 1e-6
_SHAPES = ((4, 4096, 16), (3, 1000, 1))  # rows, length and heads: Qwen3's queries, and a block that is not full


def errors(rows: int, length: int, heads: int) -> dict[str, float]:
  x = normal(0, rows, length, heads, head_norm.DIM)
  d_out = normal(1, *x.shape)
  scale = normal(2, head_norm.DIM)
  angles = normal(3, rows, length, head_norm.DIM // 2, scale=3)

  @jax.jit
  def both_passes(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array, d_out: jax.Array) -> list[jax.Array]:
    out, pull = jax.vjp(lambda x, scale: head_norm.norm_and_rotate(x, scale, cos, sin, _EPSILON), x, scale)
    return [out, *pull(d_out)]

  got = both_passes(x.astype(jnp.bfloat16), scale, np.cos(angles), np.sin(angles), d_out.astype(jnp.bfloat16))
  return worst_errors(got, references.head_norm(x, scale, angles, d_out, _EPSILON))


def cases(gpu: Gpu | None) -> list[Case]:
  def case(rows: int, length: int, heads: int) -> Case:
    inputs = f"{rows} rows of {length} tokens and {heads} head(s)"
    return Case("fused norm of heads", inputs, functools.partial(errors, rows, length, heads))

  return [case(*shape) for shape in _SHAPES] if has_head_norm(gpu) else []


def check(folder: Path, tiny: bool) -> Iterator[dict[str, Any]]:
  yield from compare(cases(start(tiny).gpu), TOLERANCE)
