import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

from MaxText.model.kernels import exchange, grouped_matmul
from MaxText.model.kernels.grouped_matmul import batched
from tests.model.kernels.ragged_all_to_all import emulated_ragged_all_to_all
from tests.model.kernels.reference import assert_same_both_ways, normal

KERNELS = {name: grouped_matmul.BACKENDS[name] for name in ("tiled", "static", "ragged_dot")}
KERNELS["megablox"] = functools.partial(grouped_matmul.megablox, interpret=True)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("sizes", [(70, 0, 1, 129), (0, 0, 200, 0), (3, 40, 0, 9), (0, 0, 0, 0), (1001, 0, 448, 590)])
def test_grouped_matmul_matches_one_matmul_a_row(backend, sizes):
  rows = 200 if sum(sizes) <= 200 else 2048  # enough for tiles of several sizes
  x, w = normal(0, (rows, 24), (4, 24, 40))
  groups = np.repeat(np.arange(4), sizes)
  in_use = np.arange(rows)[:, None] < len(groups)

  def kernel(x, w):
    # Unused rows may hold anything, going forward and coming back.
    x = x if backend == "ragged_dot" else jnp.where(in_use, x, jnp.nan)
    return jnp.where(in_use, KERNELS[backend](x, w, jnp.array(sizes)), 0)

  def plain(x, w):
    return jnp.pad(jnp.einsum("ri,rio->ro", x[: len(groups)], w[groups]), ((0, rows - len(groups)), (0, 0)))

  assert_same_both_ways(kernel, plain, x, w)


@pytest.mark.parametrize("rows, groups", [(5, 16), (333, 64), (1500, 7)])
def test_the_static_matmul_takes_the_sizes_that_need_the_most_tiles(rows, groups):
  x, w = normal(0, (rows, 8), (groups, 8, 12))
  height = batched._cut_into_tiles(rows, w, np.zeros(groups, np.int32)).rows.shape[-1]
  sizes = np.diff(np.minimum(np.arange(groups + 1) * (height + 1), rows))  # each spills one row into a further tile
  sizes[-1] += rows - sizes.sum()

  def plain(x, w):
    return jnp.einsum("ri,rio->ro", x, w[np.repeat(np.arange(groups), sizes)])

  assert_same_both_ways(lambda x, w: grouped_matmul.static(x, w, jnp.array(sizes)), plain, x, w)


@pytest.mark.parametrize(
  "rows, groups, inner, outer", [(98304, 64, 2048, 1408), (65536, 128, 2048, 768), (32768, 256, 7168, 2048)]
)
def test_the_static_matmul_wastes_little_with_many_experts(rows, groups, inner, outer):
  x, w = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(rows, inner), (groups, inner, outer)])
  sizes = jax.ShapeDtypeStruct((groups,), jnp.int32)
  assert jax.eval_shape(lambda w, sizes: batched._cut_into_tiles(rows, w, sizes), w, sizes).rows.size < 1.27 * rows

  gradients = jax.jit(jax.grad(lambda x, w, sizes: grouped_matmul.static(x, w, sizes).sum(), (0, 1)))
  assert gradients.lower(x, w, sizes).compile().memory_analysis().temp_size_in_bytes < 4 * rows * outer + 2**30


@pytest.mark.parametrize("backend", exchange.BACKENDS)
def test_rows_reach_their_experts_in_order_and_come_back(backend, monkeypatch):
  monkeypatch.setattr(jax.lax, "ragged_all_to_all", emulated_ragged_all_to_all)
  devices, experts, rows, capacity = 4, 8, 6, 7

  @jax.jit
  @functools.partial(
    jax.shard_map, mesh=Mesh(jax.devices()[:devices], ("x",)), in_specs=PartitionSpec("x"), out_specs=PartitionSpec("x")
  )
  def there_and_back(data, counts):
    counts, send = jax.lax.all_gather(counts, "x"), exchange.BACKENDS[backend]
    arrived, sizes, returned = [], 0, 0
    for first in range(0, devices * rows, capacity):
      out, back = exchange.plan_transfers(counts, jax.lax.axis_index("x"), first, capacity)
      arrived.append(send(data, out, ("x",), rows, capacity))
      sizes, returned = sizes + out.receive_sizes.sum(0), returned + send(arrived[-1], back, ("x",), rows, rows)
    return jnp.concatenate(arrived), sizes, returned, exchange.count_rounds(counts, capacity)[None]

  generator = np.random.default_rng(0)
  data = np.arange(1, devices * rows + 1, dtype=np.float32)
  for chosen in [np.full((devices, rows), 5), *np.sort(generator.integers(experts, size=(20, devices, rows)))]:
    counts = np.concatenate([np.bincount(row, minlength=experts) for row in chosen])
    arrived, sizes, returned, rounds = there_and_back(data[:, None], counts)
    np.testing.assert_array_equal(rounds, -(-np.bincount(chosen.ravel() // 2).max() // capacity))
    for owner, buffer in enumerate(np.reshape(arrived, (devices, -1))):
      expected = np.concatenate([data[chosen.ravel() == expert] for expert in (2 * owner, 2 * owner + 1)])
      np.testing.assert_array_equal(buffer[: len(expected)], expected)
    np.testing.assert_array_equal(sizes, np.bincount(chosen.ravel(), minlength=experts))
    np.testing.assert_array_equal(returned[:, 0], data)


@pytest.mark.parametrize("rows, peers", [(65536, 8), (98304, 64), (16384, 4), (1000, 8)])
def test_blocks_carry_an_even_load_in_one_round_with_a_tenth_to_spare_at_most(rows, peers):
  rounds = exchange.Rounds.of(rows, peers, rows, in_blocks=True)
  assert rows <= peers * rounds.most_per_peer == rounds.capacity <= 1.1 * rows
  assert rounds.needed(np.full((peers, peers), rows // peers)) == 1
