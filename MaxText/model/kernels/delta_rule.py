"""The gated delta rule in chunks, and the short convolution before it. Both forget all at a document's start.

Each head has a state S [key_dim, value_dim]. For each token:

    S = exp(log_decay) S
    S = S + k (strength (v - k S))ᵀ
    result = q S

Within a chunk, what the tokens write solves a triangular system that does not depend on S (Yang et al., "Gated Delta
Networks"). So all chunks are prepared at once by matmuls, and only S passes through a scan.

The einsums have n chunks, b rows, h key heads, g value heads for each, i and j tokens, k and v the heads' widths.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

_FORGETS_ALL = -1e4  # a log-decay whose exponential is exactly 0


def short_convolution(x: jax.Array, kernel: jax.Array, starts: jax.Array, tail: jax.Array | None = None) -> jax.Array:
  """Float32, in the shape of x [batch, length, heads, dim]. Each channel is on its own.

  kernel: [taps, heads, dim], whose last tap is the token's own. starts: [batch, length], true where a document does.
  tail: [batch, taps - 1, heads, dim], the tokens before x, if there are any.
  """
  length = x.shape[1]
  reach = len(kernel) - 1
  extended = jnp.pad(x, [(0, 0), (reach, 0), (0, 0), (0, 0)]) if tail is None else jnp.concatenate([tail, x], 1)
  documents = jnp.cumsum(jnp.pad(starts, [(0, 0), (reach, 0)]), 1, jnp.int32)

  result = jnp.zeros(x.shape, jnp.float32)
  for tap, weights in enumerate(kernel.astype(jnp.float32)):
    is_seen = documents[:, tap : tap + length] == documents[:, reach:]
    earlier = jnp.where(is_seen[:, :, None, None], extended[:, tap : tap + length], 0)
    result += earlier.astype(jnp.float32) * weights[None, None]
  return result


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _unit_lower_inverse(lower: jax.Array, precision: str) -> jax.Array:
  """Of the identity plus `lower` [..., size, size], which is zero on and above the diagonal.

  Each round joins the inverses of neighbouring blocks on the diagonal. The shorter series in powers of `lower` has
  terms that cancel, and loses every digit where keys are alike.
  """
  matmul = functools.partial(jnp.matmul, precision=precision)
  size = lower.shape[-1]
  places = np.arange(size)

  def joining(width: int) -> jax.Array:
    are_neighbours = (places[:, None] // width) ^ (places // width) == 1
    return jnp.where(jnp.broadcast_to(are_neighbours, lower.shape), lower, 0)

  inverse = jnp.broadcast_to(jnp.eye(size), lower.shape) - joining(1)
  for doublings in range(1, (size - 1).bit_length()):
    inverse -= matmul(matmul(inverse, joining(2**doublings)), inverse)
  return inverse


@_unit_lower_inverse.defjvp
def _inverse_jvp(precision: str, primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
  """Keeps the result alone for the backward pass, and none of the rounds."""
  matmul = functools.partial(jnp.matmul, precision=precision)
  inverse = _unit_lower_inverse(*primals, precision)
  return inverse, -matmul(matmul(inverse, *tangents), inverse)


def _decays_between(log_decay: jax.Array) -> jax.Array:
  """[..., chunk] to [..., i, j]: how much of what token j wrote is left at token i; 0 if i is earlier.

  Each span has a sum of its own. A difference of running sums would lose a slow decay that follows a fast one.
  """
  spans = jnp.broadcast_to(log_decay[..., None], (*log_decay.shape, log_decay.shape[-1]))
  return jnp.tril(jnp.exp(jnp.cumsum(jnp.tril(spans, -1), -2)))


def _in_chunks(x: jax.Array, chunk: int, heads: tuple[int, ...]) -> jax.Array:
  """[batch, length, heads, ...] to [chunks, batch, *heads, chunk, ...]. Zeros fill the last, and leave S as it is."""
  filled = jnp.pad(x, [(0, 0), (0, -x.shape[1] % chunk)] + [(0, 0)] * (x.ndim - 2))
  chunks = filled.reshape(len(x), -1, chunk, *heads, *x.shape[3:])
  return jnp.moveaxis(chunks, (1, 2), (0, 2 + len(heads)))


def gated_delta_rule(
  q: jax.Array,
  k: jax.Array,
  v: jax.Array,
  log_decay: jax.Array,
  strength: jax.Array,
  starts: jax.Array,
  state: jax.Array | None = None,
  *,
  chunk: int,
  precision: str | None = None,
) -> tuple[jax.Array, jax.Array]:
  """Returns the results, like v, and the last state. Matmuls take the type of v; decays and the state are float32.

  q, k: [batch, length, key_heads, key_dim]. v: [batch, length, heads, value_dim], a run of heads for each key head.
  log_decay, strength: [batch, length, heads]. starts: [batch, length], true where a document does.
  state: [batch, heads, key_dim, value_dim], or None for zeros.
  """
  batch, length, heads, value_dim = v.shape
  key_heads, key_dim = k.shape[2:]
  grouped = (key_heads, heads // key_heads)
  chunk = min(chunk, length)
  dtype = v.dtype

  def einsum(equation: str, x: jax.Array, y: jax.Array) -> jax.Array:
    operands = (x.astype(dtype), y.astype(dtype))
    return jnp.einsum(equation, *operands, precision=precision, preferred_element_type=jnp.float32)

  log_decay = jnp.where(starts[..., None], _FORGETS_ALL, log_decay)
  q, k = (_in_chunks(x, chunk, grouped[:1]) for x in (q, k))
  v, log_decay, strength = (_in_chunks(x, chunk, grouped) for x in (v, log_decay, strength))
  between = _decays_between(log_decay)  # nbhgij
  since_chunk = jnp.exp(jnp.cumsum(log_decay, -1))  # nbhgi: how much is left of the state that the chunk begins with

  # A chunk's tokens write `values - erasing @ S`.
  overlaps = einsum("nbhik,nbhjk->nbhij", k, k)[:, :, :, None] * between * strength[..., None]
  solving = "highest" if precision in ("highest", "float32") else "high"  # a TPU's default would round every round
  mixing = _unit_lower_inverse(jnp.tril(overlaps, -1), solving) * strength[..., None, :]
  values = einsum("nbhgij,nbhgjv->nbhgiv", mixing, v)
  erasing = einsum("nbhgij,nbhjk->nbhgik", mixing * since_chunk[..., None, :], k).astype(dtype)

  def step(state: jax.Array, of_chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    k, values, erasing, until_end, over_chunk = of_chunk
    written = values - einsum("bhgik,bhgkv->bhgiv", erasing, state)
    added = einsum("bhjk,bhgjv->bhgkv", k, written * until_end[..., None])
    return state * over_chunk[..., None, None] + added, (state.astype(dtype), written.astype(dtype))

  shape = (batch, *grouped, key_dim, value_dim)
  first = jnp.zeros(shape, jnp.float32) if state is None else state.reshape(shape)
  last, of_chunks = jax.lax.scan(step, first, (k, values, erasing, between[..., -1, :], since_chunk[..., -1]))
  states, written = of_chunks

  scores = einsum("nbhik,nbhjk->nbhij", q, k)[:, :, :, None] * between
  results = einsum("nbhik,nbhgkv->nbhgiv", q, states) * since_chunk[..., None]
  results += einsum("nbhgij,nbhgjv->nbhgiv", scores, written)
  in_order = jnp.moveaxis(results.astype(dtype), (0, 4), (1, 2)).reshape(batch, -1, heads, value_dim)
  return in_order[:, :length], last.reshape(batch, heads, key_dim, value_dim)
