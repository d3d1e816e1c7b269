"""What an attention kernel is, and what it is told of a run. docs/extending.md shows how to write one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import jax

from MaxText.system.hardware.gpus import Gpu

ANY_IDS = 0  # in place of a number of documents, where a caller may pass whatever segment ids it likes


@dataclass(frozen=True)
class HeadSizes:
  """The heads of one layer, on one device."""

  count: int
  kv_count: int
  qk_dim: int
  v_dim: int
  window: int = 0  # 0 is unlimited
  has_sinks: bool = False


@dataclass(frozen=True, kw_only=True)
class AttentionProblem:
  """What a run asks of attention on each device."""

  platform: str  # "cpu", "gpu" or "tpu": of the devices that will run the step, which need not be this machine's
  length: int  # of a whole sequence
  dtype: str
  heads: tuple[HeadSizes, ...]  # each kind that the model has
  soft_cap: float = 0.0  # the largest of any layer
  rows: int = 1  # the sequences of a microbatch, on one device
  documents: int = ANY_IDS  # the most in a sequence
  shards: int = 1  # the devices that share a sequence, by context parallelism
  is_balanced: bool = False  # each of those holds an early and a late stretch of it
  is_ring: bool = False  # context_parallel_strategy=ring, and the sequence is split
  gpu: Gpu | None = None

  @property
  def head_dim(self) -> int:
    """The largest."""
    return max((max(heads.qk_dim, heads.v_dim) for heads in self.heads), default=0)

  @property
  def stretch(self) -> int:
    """The length of a device's runs of consecutive tokens."""
    return self.length // self.shards // (2 if self.is_balanced else 1)


Attend = Callable[..., jax.Array]  # as `AttentionKernel` describes it


@dataclass(frozen=True)
class AttentionKernel:
  """A way to compute causal attention within documents, on one device's shards.

  `attend(q, k, v, queries, keys, options)` returns [batch, queries, heads, v_dim], of q's dtype.
    q: [batch, queries, heads, qk_dim], already scaled.
    k: [batch, keys, kv_heads, qk_dim]. Query head h reads KV head h // (heads // kv_heads).
    v: [batch, keys, kv_heads, v_dim].
    queries, keys: their `Tokens`. `masks.visible` says which keys a query sees.

  `obstacle(problem)` says why the kernel cannot serve a run, as in "it takes no soft cap", or returns None.

  Under context parallelism q is a part of the sequence, and k and v are all of it. A kernel that `fetches_keys` gets
  only its device's part of those too, and reaches the rest by collectives over the mesh axes `options.context`.

  Only a kernel that `takes_sinks` serves layers with attention sinks. Its `attend` ends in `sinks=None`, and for
  those layers gets float32 [heads]: a further score, which is not capped, takes part in the softmax, and has no value.
  """

  attend: Attend
  obstacle: Callable[[AttentionProblem], str | None]
  fetches_keys: bool = False
  takes_sinks: bool = False

  def with_sinks(self, sinks: jax.Array | None) -> Attend:
    """`attend`, for a layer with these sinks or with none."""
    return self.attend if sinks is None else functools.partial(self.attend, sinks=sinks)


def no_obstacle(problem: AttentionProblem) -> None:
  """For a kernel that serves every run."""
