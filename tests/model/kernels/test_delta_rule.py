"""The gated delta rule in chunks, and its convolution, against their definitions token by token."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from MaxText.model.kernels.delta_rule import gated_delta_rule, short_convolution

LENGTH = 45
STARTS = np.zeros((2, LENGTH), bool)
STARTS[0, [3, 4, 16, 23]] = True  # a document of one token, a start at a chunk's, and several within one


def draw(length=LENGTH):
  """q, k, v, the log-decays and the strengths, in float64."""
  rng = np.random.default_rng(0)
  q, k = rng.normal(size=(2, 2, length, 2, 6))
  v = rng.normal(size=(2, length, 4, 5))
  log_decay, strength = rng.uniform(size=(2, 2, length, 4))
  return [q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, -0.3 * log_decay, strength]


def recurrence(q, k, v, log_decay, strength, starts, state=0.0):
  q, k = (np.repeat(x, v.shape[2] // x.shape[2], 2) for x in (q, k))
  state = state + np.zeros((len(v), v.shape[2], k.shape[3], v.shape[3]))
  results = []
  for at in range(v.shape[1]):
    state = state * (np.exp(log_decay[:, at]) * ~starts[:, at, None])[..., None, None]
    correction = strength[:, at, :, None] * (v[:, at] - np.einsum("bhk,bhkv->bhv", k[:, at], state))
    state = state + np.einsum("bhk,bhv->bhkv", k[:, at], correction)
    results.append(np.einsum("bhk,bhkv->bhv", q[:, at], state))
  return np.stack(results, 1), state


@functools.partial(jax.jit, static_argnames="chunk")
def chunked(*arguments, chunk=16):
  return gated_delta_rule(*arguments, chunk=chunk)


@pytest.mark.parametrize("chunk", [1, 6, 16, 64])
def test_chunks_give_the_recurrence(chunk):
  state = np.random.default_rng(1).normal(size=(2, 4, 6, 5))
  ours = chunked(*draw(), STARTS, state, chunk=chunk)
  for actual, expected in zip(ours, recurrence(*draw(), STARTS, state), strict=True):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def test_gradients_are_the_recurrences_slopes():
  inputs = draw()
  rng = np.random.default_rng(2)
  weights = rng.normal(size=inputs[2].shape)
  gradients = jax.jit(jax.grad(lambda inputs: (chunked(*inputs, STARTS)[0] * weights).sum()))(inputs)

  for index, gradient in enumerate(gradients):
    nudge = 1e-6 * rng.normal(size=gradient.shape)
    moved = ([x + sign * nudge if at == index else x for at, x in enumerate(inputs)] for sign in (1, -1))
    above, below = ((recurrence(*each, STARTS)[0] * weights).sum() for each in moved)
    assert (np.asarray(gradient) * nudge).sum() == pytest.approx((above - below) / 2, rel=1e-3)


def test_a_document_is_untouched_by_the_one_before_it():
  inputs = draw()
  changed = [np.concatenate([0.5 * x[:, :23], x[:, 23:]], 1) for x in inputs]
  np.testing.assert_array_equal(chunked(*inputs, STARTS)[0][0, 23:], chunked(*changed, STARTS)[0][0, 23:])


def test_equal_keys_and_extreme_decays_keep_their_digits():
  """One row is a token repeated, which makes the triangular system hardest. The other forgets all, now and then."""
  q, k, v, log_decay, strength = draw(128)
  k[0] = k[0, 0]
  strength[0] = 0.999
  log_decay[0] = 0
  log_decay[1, ::20] = -3e4
  inputs = [q, k, v, log_decay, strength, np.zeros((2, 128), bool)]
  np.testing.assert_allclose(chunked(*inputs, chunk=64)[0], recurrence(*inputs)[0], atol=1e-4)


def test_bfloat16_keeps_a_float32_state():
  q, k, v, log_decay, strength = draw()
  results, state = chunked(*(jnp.asarray(x, jnp.bfloat16) for x in (q, k, v)), log_decay, strength, STARTS)
  assert (results.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
  np.testing.assert_allclose(results.astype(jnp.float32), recurrence(*draw(), STARTS)[0], atol=0.1)


def test_the_backward_pass_keeps_bytes_in_proportion_to_the_length():
  def kept(length):
    rule = functools.partial(gated_delta_rule, starts=np.zeros((2, length), bool), chunk=16)
    backward = jax.eval_shape(lambda *inputs: jax.vjp(rule, *inputs)[1], *draw(length))
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(backward))

  assert kept(512) == pytest.approx(4 * kept(128), rel=0.05)


@pytest.mark.parametrize("taps", [1, 4])
def test_the_convolution_sees_only_its_own_document(taps):
  x = draw()[2]
  kernel = np.random.default_rng(3).normal(size=(taps, *x.shape[2:]))
  expected = np.zeros_like(x)
  for row, at in np.ndindex(STARTS.shape):
    first = max([0, at - taps + 1, *np.flatnonzero(STARTS[row, : at + 1])])
    expected[row, at] = (x[row, first : at + 1] * kernel[first - at - 1 :]).sum(0)

  convolve = jax.jit(short_convolution)
  np.testing.assert_allclose(convolve(x, kernel, STARTS), expected, atol=1e-5)
  continued = convolve(x[:, 21:], kernel, STARTS[:, 21:], x[:, 22 - taps : 21])
  np.testing.assert_allclose(continued, expected[:, 21:], atol=1e-5)
