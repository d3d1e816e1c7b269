"""What each kernel computes, and its gradients, in float32 NumPy: they owe nothing to the GPU or its compiler."""

import itertools

import numpy as np

Arrays = dict[str, np.ndarray]


def _softmax(scores: np.ndarray) -> np.ndarray:
  weights = np.exp(scores - scores.max(-1, keepdims=True))
  return weights / weights.sum(-1, keepdims=True)


def attention(
  q: np.ndarray,  # [rows, length, heads, qk_dim]
  k: np.ndarray,  # [rows, length, kv_heads, qk_dim]
  v: np.ndarray,  # [rows, length, kv_heads, v_dim]
  d_out: np.ndarray,  # [rows, length, heads, v_dim]
  segments: np.ndarray,  # [rows, length]
  window: int,
) -> Arrays:
  """Causal within each document. Padding, whose segment is 0, gets zeros."""
  out = np.zeros_like(d_out)
  dq = np.zeros_like(q)
  dk = np.zeros_like(k)
  dv = np.zeros_like(v)
  heads = q.shape[2]
  for row, ids in enumerate(segments):
    for document in np.unique(ids[ids > 0]):
      places = np.flatnonzero(ids == document)
      distance = places[:, None] - places[None, :]  # [queries, keys]
      is_visible = (distance >= 0) & (distance < (window or len(ids)))

      for head in range(heads):
        own = (row, places, head)
        shared = (row, places, head * k.shape[2] // heads)
        weights = _softmax(np.where(is_visible, q[own] @ k[shared].T, -np.inf))
        d_weights = d_out[own] @ v[shared].T
        d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True))
        out[own] = weights @ v[shared]
        dq[own] = d_scores @ k[shared]
        dk[shared] += d_scores.T @ q[own]
        dv[shared] += weights.T @ d_out[own]
  return {"out": out, "dq": dq, "dk": dk, "dv": dv}


def head_norm(
  x: np.ndarray,  # [rows, length, heads, dim]
  scale: np.ndarray,  # [dim]
  angles: np.ndarray,  # [rows, length, dim / 2]
  d_out: np.ndarray,  # [rows, length, heads, dim]
  epsilon: float,
) -> Arrays:
  """RMSNorm, and then RoPE as a product of complex numbers."""

  def rotated(values: np.ndarray, by: np.ndarray) -> np.ndarray:
    real, imaginary = np.split(values, 2, -1)
    product = (real + 1j * imaginary) * np.exp(1j * by[:, :, None])
    return np.concatenate([product.real, product.imag], -1)

  size = np.sqrt(np.square(x).mean(-1, keepdims=True) + epsilon)
  normed = x / size
  d_scaled = rotated(d_out, -angles)
  d_normed = d_scaled * scale
  return {
    "out": rotated(normed * scale, angles),
    "dx": (d_normed - normed * (d_normed * normed).mean(-1, keepdims=True)) / size,
    "d_scale": (d_scaled * normed).sum((0, 1, 2), np.float64),
  }


def grouped_matmul(
  x: np.ndarray,  # [rows, in]
  w: np.ndarray,  # [groups, in, out]
  d_out: np.ndarray,  # [rows, out]
  sizes: np.ndarray,  # [groups]
) -> Arrays:
  """`out` and `dx` end with the last group."""
  groups = [slice(start, end) for start, end in itertools.pairwise([0, *np.cumsum(sizes)])]
  return {
    "out": np.concatenate([x[rows] @ matrix for rows, matrix in zip(groups, w)]),
    "dx": np.concatenate([d_out[rows] @ matrix.T for rows, matrix in zip(groups, w)]),
    "dw": np.stack([x[rows].T @ d_out[rows] for rows in groups]),
  }


def cross_entropy(
  x: np.ndarray,  # [tokens, embed]
  w: np.ndarray,  # [embed, vocab]
  targets: np.ndarray,  # [tokens]
  weights: np.ndarray,  # [tokens]
) -> Arrays:
  probabilities = _softmax(x @ w)
  at_target = (np.arange(len(x)), targets)
  loss = -(np.log(probabilities[at_target]) * weights).sum()

  d_logits = probabilities * weights[:, None]
  d_logits[at_target] -= weights
  return {"loss": np.array([loss]), "dx": d_logits @ w.T, "dw": x.T @ d_logits}
