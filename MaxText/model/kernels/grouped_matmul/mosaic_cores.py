"""Multiplies tiles on the tensor cores of Hopper and Blackwell. A kernel has three warpgroups, and the last loads."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from MaxText.model.kernels.grouped_matmul import mosaic_pipeline as pipeline
from MaxText.model.kernels.grouped_matmul.mosaic_pipeline import HEIGHT, STRIP, Matmul, Ring, Tile

_LOADER = 2


def _factors(matmul: Matmul, ring: Ring, slot: jax.Array, rows: Any = slice(None)) -> tuple[Any, Any]:
  """[rows, DEPTH] and [DEPTH, tile width]. Tensor cores read a transposed operand at no cost."""
  lhs = ring.lhs.at[slot, :, rows].transpose((1, 0)) if matmul.transposes_lhs else ring.lhs.at[slot, rows]
  rhs = ring.rhs.at[slot].transpose((1, 0)) if matmul.transposes_rhs else ring.rhs.at[slot]
  return lhs, rhs


def _hopper_scratch(matmul: Matmul) -> dict[str, Any]:
  freed = plgpu.Barrier(num_arrivals=2, num_barriers=matmul.slots)
  staging = [pipeline.allocate_staging(HEIGHT // 2) for _ in range(2)]
  return {"ring": pipeline.allocate_ring(matmul, freed), "staging": staging}


def _hopper(matmul: Matmul, operands: Sequence[Any], out: Any, ring: Ring, staging: Any) -> None:
  """Two warpgroups each sum half of a tile's rows in their registers, and store them."""
  warpgroup = lax.axis_index("warpgroup")
  rows = HEIGHT // 2

  def free(step: jax.Array) -> None:
    plgpu.barrier_arrive(ring.freed.at[lax.rem(step, matmul.slots)])

  def multiply_tile(half: int, tile: Tile, done: jax.Array) -> jax.Array:
    def accumulate(total: Any) -> jax.Array:
      @pl.loop(0, tile.band.steps)
      def _(step: jax.Array) -> None:
        slot = lax.rem(done + step, matmul.slots)
        plgpu.barrier_wait(ring.filled.at[slot])
        plgpu.wgmma(total, *_factors(matmul, ring, slot, pl.ds(half * rows, rows)))
        # This step stays in flight, so that the tensor cores never drain. The one before has ended.
        plgpu.wgmma_wait(1)
        pl.when(step > 0)(lambda: free(done + step - 1))

      return total[...]  # waits for the last step

    total = pl.run_scoped(accumulate, plgpu.ACC((rows, matmul.tile_width), jnp.float32))
    free(done + tile.band.steps - 1)
    pipeline.store_tile(matmul, tile, half * rows, lambda column: total[:, column : column + STRIP], staging[half], out)
    return done + tile.band.steps

  @pl.when(warpgroup == _LOADER)
  def _load() -> None:
    plgpu.set_max_registers(40, action="decrease")
    pipeline.load_operands(matmul, operands, ring)

  def multiply_and_store(half: int) -> None:
    plgpu.set_max_registers(232, action="increase")
    pipeline.for_each_tile(matmul, operands, functools.partial(multiply_tile, half), jnp.int32(0))
    plgpu.wait_smem_to_gmem(0)

  for half in range(2):
    pl.when(warpgroup == half)(functools.partial(multiply_and_store, half))


def _blackwell_scratch(matmul: Matmul) -> dict[str, Any]:
  def barriers(count: int) -> Any:
    return plgpu.Barrier(num_barriers=count, orders_tensor_core=True)

  return {
    "ring": pipeline.allocate_ring(matmul, barriers(matmul.slots)),
    "staging": pipeline.allocate_staging(HEIGHT),
    "totals": plgpu.TMEM((HEIGHT, 2 * matmul.tile_width), jnp.float32),
    "summed": barriers(2),
    "stored": barriers(2),
  }


def _blackwell(
  matmul: Matmul, operands: Sequence[Any], out: Any, ring: Ring, staging: Any, totals: Any, summed: Any, stored: Any
) -> None:
  """One warpgroup sums a tile in one half of tensor memory, while another stores the one before from the other."""
  warpgroup = lax.axis_index("warpgroup")

  def multiply_tile(tile: Tile, counts: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
    tiles, done = counts
    half = lax.rem(tiles, 2)
    total = totals.at[:, pl.ds(half * matmul.tile_width, matmul.tile_width)]
    pl.when(tiles >= 2)(lambda: plgpu.barrier_wait(stored.at[half]))

    @pl.loop(0, tile.band.steps)
    def _(step: jax.Array) -> None:
      slot = lax.rem(done + step, matmul.slots)
      plgpu.barrier_wait(ring.filled.at[slot])
      plgpu.tcgen05_mma(total, *_factors(matmul, ring, slot), ring.freed.at[slot], accumulate=step > 0)

    plgpu.tcgen05_commit_arrive(summed.at[half])
    return tiles + 1, done + tile.band.steps

  def store_tile(tile: Tile, tiles: jax.Array) -> jax.Array:
    half = lax.rem(tiles, 2)

    def read(column: int) -> jax.Array:
      strip = totals.at[:, pl.ds(half * matmul.tile_width + column, STRIP)]
      values = plgpu.async_load_tmem(strip, layout=plgpu.Layout.TCGEN05)
      plgpu.wait_load_tmem()
      return values

    plgpu.barrier_wait(summed.at[half])
    pipeline.store_tile(matmul, tile, 0, read, staging, out)
    plgpu.barrier_arrive(stored.at[half])
    return tiles + 1

  @pl.when(warpgroup == _LOADER)
  def _load() -> None:
    pipeline.load_operands(matmul, operands, ring)

  @pl.when(warpgroup == 1)
  def _multiply() -> None:
    tiles, _ = pipeline.for_each_tile(matmul, operands, multiply_tile, (jnp.int32(0), jnp.int32(0)))

    @pl.loop(0, lax.min(tiles, 2))
    def _leave_no_arrival_pending(half: jax.Array) -> None:
      plgpu.barrier_wait(stored.at[half])

  @pl.when(warpgroup == 0)
  def _store() -> None:
    pipeline.for_each_tile(matmul, operands, store_tile, jnp.int32(0))
    plgpu.wait_smem_to_gmem(0)


_KERNELS: dict[str, Any] = {"hopper": (_hopper, _hopper_scratch), "blackwell": (_blackwell, _blackwell_scratch)}


def launch(matmul: Matmul, kernel: str, cores: int, *operands: jax.Array) -> jax.Array:
  """Computes the matmul's result with the named kernel, which runs once on each core."""
  body, scratch = _KERNELS[kernel]
  return plgpu.kernel(
    lambda *refs, **scratch_refs: body(matmul, refs[:-1], refs[-1], **scratch_refs),
    out_type=jax.ShapeDtypeStruct(matmul.shape, jnp.bfloat16),
    scratch_types=scratch(matmul),
    grid=(cores,),
    grid_names=("core",),
    num_threads=3,
    thread_name="warpgroup",
    kernel_name=f"{kernel}_{matmul.name}",
    compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
  )(*operands)
