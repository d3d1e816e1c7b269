"""Random training steps give the unsharded values, on random meshes."""

import random

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

from MaxText import auto_shard
from tests.auto_shard.meshes import assert_same, devices_as, normal

MESHES = [
  {"fsdp": 8},
  {"data": 2, "model": 4},
  {"fsdp": 4, "tensor": 2},
  {"data": 2, "fsdp": 2, "model": 2},
  {"model": 2, "sequence": 2, "fsdp": 2},
  {"fsdp": 2, "expert": 2, "model": 2},
  {"data": 3, "model": 2},
  {"data": 2, "context": 4},
]


def convolve(x, kernel, groups=1):
  return lax.conv_general_dilated(
    x, kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=groups
  )


def mlp(x, up, down):
  return jax.nn.gelu(x @ up) @ down


def attention(x, fused, out):
  q, k, v = (part.reshape(*x.shape[:2], 4, -1) for part in jnp.split(x @ fused, 3, -1))
  return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ out


def experts(x, router, up, down):
  gates = jax.nn.softmax(x @ router)
  hidden = jnp.tanh(jnp.einsum("ebtd,edf->ebtf", jnp.einsum("bte,btd->ebtd", gates, x), up))
  return jnp.einsum("ebtf,efd->ebtd", hidden, down).sum(0)


def sorted_experts(x, up, down):
  rows = x.reshape(-1, x.shape[2])
  chosen = jnp.arange(len(rows)) ** 2 % 7 % 4
  order = jnp.argsort(chosen)
  sizes = jnp.bincount(chosen, length=4)
  hidden = jnp.tanh(lax.ragged_dot(rows[order], up, sizes))
  return lax.ragged_dot(hidden, down, sizes)[jnp.argsort(order)].reshape(x.shape)


def recurrent(x, inner):
  def cell(state, token):
    state = jnp.tanh(state @ inner + token)
    return state, state

  return lax.scan(cell, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[1].swapaxes(0, 1)


@jax.custom_vjp
def own_matmul(x, w):
  return x @ w


own_matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda kept, g: (g @ kept[1].T, jnp.einsum("btd,btf->df", kept[0], g)))


def settle(x, w):
  frozen = lax.stop_gradient((x, w))
  return x * lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, jnp.tanh(c[1] @ frozen[1])), (0, frozen[0]))[1]


# Each maps x [batch, length, d] to the same shape, and has weights of these shapes.
LAYERS = {
  "mlp": (mlp, lambda d: [(d, 48), (48, d)]),
  "remat": (jax.checkpoint(mlp), lambda d: [(d, 32), (32, d)]),
  "scan": (
    lambda x, *w: lax.scan(jax.checkpoint(lambda h, w: (h + mlp(h, *w), None)), x, w)[0],
    lambda d: [(2, d, 32), (2, 32, d)],
  ),
  "attention": (attention, lambda d: [(d, 3 * d), (d, d)]),
  "experts": (experts, lambda d: [(d, 4), (4, d, 16), (4, 16, d)]),
  "sorted_experts": (sorted_experts, lambda d: [(4, d, 16), (4, 16, d)]),
  "recurrent": (recurrent, lambda d: [(d, d)]),
  "custom_vjp": (own_matmul, lambda d: [(d, d)]),
  "while": (settle, lambda d: [(d, d)]),
  "cond": (lambda x, w: lax.cond(x.sum() > 0, lambda: x @ w, lambda: jnp.sin(x @ w.T)), lambda d: [(d, d)]),
  "concatenate": (lambda x, a, b: jnp.concatenate([x @ a, x], -1) @ b, lambda d: [(d, 8), (d + 8, d)]),
  "convolution": (convolve, lambda d: [(3, d, d)]),
  "depthwise": (lambda x, k: convolve(x, k, x.shape[2]), lambda d: [(3, 1, d)]),
  "grouped": (lambda x, k: convolve(x, k, 4), lambda d: [(3, d // 4, d)]),
  "grouped_pointwise": (lambda x, k: convolve(x, k, 4), lambda d: [(1, d // 4, d)]),
  "batch_norm": (lambda x, scale: (x - x.mean((0, 1))) * lax.rsqrt(x.var((0, 1)) + 1) * scale, lambda d: [(d,)]),
  "flat": (lambda x, w: (x.reshape(-1, x.shape[2]) @ w).reshape(x.shape), lambda d: [(d, d)]),
  "cumsum": (lambda x, w: jnp.cumsum(x @ w, 1) / 4, lambda d: [(d, d)]),
  "roll": (lambda x, w: jnp.roll(x, 1, 0)[:, ::-1] @ w, lambda d: [(d, d)]),
  "sort": (lambda x, w: jnp.sort(x @ w, -1), lambda d: [(d, d)]),
  "pairs": (lambda x, w: (jnp.tanh(x[:, 0] @ x[:, 1].T) @ x[:, 2] @ w)[:, None] + x, lambda d: [(d, d)]),
  "shuffle": (lambda x, w: x[:, jnp.arange(x.shape[1]) * 3 % x.shape[1]].at[1].add(1) @ w, lambda d: [(d, d)]),
  "segments": (lambda x, w: jax.ops.segment_sum(x, jnp.arange(len(x)) // 2 - 1, len(x)) @ w, lambda d: [(d, d)]),
  "dropout": (lambda x, w: x @ w * jax.random.bernoulli(jax.random.key(1), 0.8, x.shape), lambda d: [(d, d)]),
}


@pytest.mark.parametrize("seed", range(24))
def test_two_steps_give_the_unsharded_values(seed):
  generator = random.Random(seed)
  sizes = MESHES[seed % len(MESHES)]
  width = generator.choice([8, 16, 24])
  names = generator.sample(sorted(LAYERS), 3)
  rows = generator.choice([2, 8, 24])
  microbatches = generator.choice([1, 1, 2])
  optimizer = generator.choice([optax.sgd(0.1, 0.9), optax.adamw(0.01, eps=1e-2)])

  layers = [[normal(*shape, seed=index) / 2 for shape in LAYERS[name][1](width)] for index, name in enumerate(names)]
  params = {"table": normal(40, width) * 4, "layers": layers}
  tokens = jax.random.randint(jax.random.key(seed), (rows * microbatches, generator.choice([8, 9, 33])), 0, 40)

  def loss(params, tokens):
    x = params["table"][tokens[:, :-1]]
    for name, weights in zip(names, params["layers"]):
      x = jnp.tanh(x + LAYERS[name][0](x, *weights))
    return optax.softmax_cross_entropy_with_integer_labels(x @ params["table"].T, tokens[:, 1:]).mean()

  def step(params, moments, tokens):
    def add(total, part):
      return optax.tree.add(total, jax.grad(loss)(params, part)), None

    zeros = optax.tree.zeros_like(params)
    grads, _ = lax.scan(add, zeros, tokens.reshape(2, rows, -1)) if microbatches > 1 else add(zeros, tokens)
    updates, moments = optimizer.update(grads, moments, params)
    return optax.apply_updates(params, updates), moments

  results = []
  for run in (auto_shard.jit(step, mesh=devices_as(**sizes)), jax.jit(step)):
    results.append(run(*run(params, optimizer.init(params), tokens), tokens))
  assert_same(*results, tolerance=1e-3)
