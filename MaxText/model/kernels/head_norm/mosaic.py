"""Each head's RMSNorm and RoPE as one Mosaic GPU kernel, and their gradients as another.

XLA passes over the queries and keys three times in the forward pass and eight in the backward pass. These take two and
three. A block has 64 tokens and goes through their heads in turn, with the next ones on their way to shared memory.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from MaxText.model.kernels.head_norm import DIM, TOKENS

HALF = DIM // 2
_SLOTS = 2
_load: Any = plgpu.load  # whose signature is another in the oldest JAX, where this file is only type-checked

Halves = tuple[jax.Array, jax.Array]  # of one head, each float32 [TOKENS, HALF]. RoPE pairs the first with the second.


def _shared(shape: tuple[int, ...], dtype: Any) -> Any:
  width = 128 // jnp.dtype(dtype).itemsize
  return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, width)), plgpu.SwizzleTransform(128)))


def _read(ref: Any) -> jax.Array:
  """In the tensor cores' layout, where a token's sum stays within a warp, and both of a pair lie with one thread."""
  return _load(ref, layout=plgpu.Layout.WGMMA).astype(jnp.float32)


def _halves(ref: Any) -> Halves:
  return _read(ref.at[:, :HALF]), _read(ref.at[:, HALF:])


def _by_token(values: jax.Array) -> jax.Array:
  return lax.broadcast_in_dim(values, (TOKENS, HALF), (0,))


def _scaled(x: Halves, scale: Any) -> Halves:
  def by_column(half: int) -> jax.Array:
    values = _load(scale.at[pl.ds(half * HALF, HALF)], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(values, (TOKENS, HALF), (1,))

  return x[0] * by_column(0), x[1] * by_column(1)


def _mean_product(x: Halves, y: Halves) -> jax.Array:
  """[TOKENS]"""
  return (x[0] * y[0] + x[1] * y[1]).sum(1) * (1 / DIM)


def _for_each_head(
  visit: Callable[..., tuple[Halves, Any]], carry: Any, sources: Sequence[Any], tables: Sequence[Any], out: Any
) -> Any:
  """Writes this block's part of `out` [tokens, heads * dim], a head at a time, and gives the last carry.

  `visit(carry, *heads, *tables)` gets refs in shared memory, and gives that head of the result and the next carry.
  """
  tokens = pl.ds(lax.axis_index("block") * TOKENS, TOKENS)
  heads = out.shape[1] // (DIM)

  def of_head(ref: Any, head: Any) -> Any:
    return ref.at[tokens, pl.ds(head * DIM, DIM)]

  def run(rings: Any, staging: Any, near_tables: Any, filled: Any, has_tables: Any) -> Any:
    def fetch(head: Any, slot: Any) -> None:
      for source, ring in zip(sources, rings):
        plgpu.copy_gmem_to_smem(of_head(source, head), ring.at[slot], filled.at[slot])

    def step(head: jax.Array, carry: Any) -> Any:
      slot = lax.rem(head, _SLOTS)
      plgpu.barrier_wait(filled.at[slot])
      result, carry = visit(carry, *[ring.at[slot] for ring in rings], *near_tables)

      plgpu.wait_smem_to_gmem(0, wait_read_only=True)
      staging[:, :HALF] = result[0].astype(out.dtype)
      staging[:, HALF:] = result[1].astype(out.dtype)
      plgpu.commit_smem()
      plgpu.copy_smem_to_gmem(staging, of_head(out, head))
      pl.when(head + _SLOTS < heads)(lambda: fetch(head + _SLOTS, slot))
      return carry

    for table, near in zip(tables, near_tables):
      plgpu.copy_gmem_to_smem(table.at[tokens], near, has_tables)
    for head in range(min(_SLOTS, heads)):
      fetch(head, head)
    plgpu.barrier_wait(has_tables)
    last = lax.fori_loop(0, heads, step, carry)
    plgpu.wait_smem_to_gmem(0)
    return last

  return pl.run_scoped(
    run,
    rings=[_shared((_SLOTS, TOKENS, DIM), source.dtype) for source in sources],
    staging=_shared((TOKENS, DIM), out.dtype),
    near_tables=[_shared((TOKENS, HALF), table.dtype) for table in tables],
    filled=plgpu.Barrier(num_arrivals=len(sources), num_barriers=_SLOTS),
    has_tables=plgpu.Barrier(num_arrivals=len(tables)),
  )


def _launch(body: Callable[..., None], name: str, results: Any, *operands: jax.Array) -> Any:
  return plgpu.kernel(
    body,
    out_type=results,
    grid=(len(operands[0]) // TOKENS,),
    grid_names=("block",),
    kernel_name=name,
    compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
  )(*operands)


@functools.partial(jax.jit, static_argnames="epsilon")  # so that each shape is traced and lowered once
def forward(x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array, epsilon: float) -> jax.Array:
  """x: [tokens, heads * 128]. scale: float32 [128]. cos, sin: float32 [tokens, 64]. Returns the shape of x."""

  def body(x: Any, scale: Any, cos: Any, sin: Any, out: Any) -> None:
    def visit(_: None, head: Any, cos_ref: Any, sin_ref: Any) -> tuple[Halves, None]:
      x = _halves(head)
      inverse = _by_token(lax.rsqrt(_mean_product(x, x) + epsilon))
      first, second = _scaled((x[0] * inverse, x[1] * inverse), scale)
      cos = _read(cos_ref)
      sin = _read(sin_ref)
      return (first * cos - second * sin, second * cos + first * sin), None

    _for_each_head(visit, None, [x], [cos, sin], out)

  return _launch(body, "head_norm", jax.ShapeDtypeStruct(x.shape, x.dtype), x, scale, cos, sin)


@functools.partial(jax.jit, static_argnames="epsilon")
def backward(
  x: jax.Array, scale: jax.Array, cos: jax.Array, sin: jax.Array, d_out: jax.Array, epsilon: float
) -> tuple[jax.Array, jax.Array]:
  """The gradients of x and of the scale."""

  def body(x: Any, scale: Any, cos: Any, sin: Any, d_out: Any, dx: Any, d_scale: Any) -> None:
    def visit(sums: Halves, head: Any, d_head: Any, cos_ref: Any, sin_ref: Any) -> tuple[Halves, Halves]:
      first, second = _halves(d_head)
      cos = _read(cos_ref)
      sin = _read(sin_ref)
      unrotated = (first * cos + second * sin, second * cos - first * sin)

      x = _halves(head)
      inverse = _by_token(lax.rsqrt(_mean_product(x, x) + epsilon))
      normed = (x[0] * inverse, x[1] * inverse)
      sums = (sums[0] + unrotated[0] * normed[0], sums[1] + unrotated[1] * normed[1])

      d_normed = _scaled(unrotated, scale)
      along = _by_token(_mean_product(d_normed, normed))
      return ((d_normed[0] - normed[0] * along) * inverse, (d_normed[1] - normed[1] * along) * inverse), sums

    zeros = plgpu.layout_cast(jnp.zeros((TOKENS, HALF), jnp.float32), plgpu.Layout.WGMMA)
    sums = _for_each_head(visit, (zeros, zeros), [x, d_out], [cos, sin], dx)
    for half, values in enumerate(sums):
      d_scale[lax.axis_index("block"), pl.ds(half * HALF, HALF)] = values.sum(0)

  by_block = jax.ShapeDtypeStruct((len(x) // TOKENS, DIM), jnp.float32)
  results = (jax.ShapeDtypeStruct(x.shape, x.dtype), by_block)
  dx, d_scale = _launch(body, "head_norm_gradients", results, x, scale, cos, sin, d_out)
  return dx, d_scale.sum(0)
