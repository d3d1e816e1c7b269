"""The attention kernels on long rows of few and of many documents."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from end_to_end.gpu_parts import references
from end_to_end.gpu_parts.comparing import Case, compare, normal, start, worst_errors
from MaxText.model.kernels.attention import AttentionOptions, Tokens, attend, banded
from MaxText.model.kernels.attention.choice import candidates, obstacle
from MaxText.model.kernels.attention.cudnn import check as trial
from MaxText.model.kernels.attention.forms import Form
from MaxText.model.kernels.attention.protocol import AttentionProblem, HeadSizes
from MaxText.sharding.layout import Layout
from MaxText.system.hardware.gpus import Gpu

TOLERANCE = 0.04  # of `worst_error`
_HEADS = {
  "grouped": HeadSizes(4, 2, 128, 128),  # as in Llama and Qwen3
  "latent": HeadSizes(4, 4, 192, 128),  # DeepSeek's MLA
  "windowed": HeadSizes(4, 1, 128, 128, window=150),
}
_ROWS = 2
_LENGTH = 4096
_TINY_LENGTH = 320  # a document of the second row is still longer than the window
# Each form of cuDNN's gets rows that a run would give it. The other kernels get the most.
_DOCUMENTS_OF_FORM = {"causal": 1, "packed": 5, "chunked": 40, "masked": 40}
_MOST_DOCUMENTS = max(_DOCUMENTS_OF_FORM.values())


def _segments(length: int, documents: int) -> np.ndarray:
  """[rows, length]: a full row of so many documents; and one of a long document, perhaps a short one, and padding."""
  places = np.arange(length)
  starts = np.sort(np.random.default_rng(0).choice(places[1:], documents - 1, replace=False))
  full = np.searchsorted(starts, places, side="right") + 1
  padded = np.select([places < length * 4 // 5, places < length - 13], [1, min(documents, 2)], 0)
  return np.stack([full, padded]).astype(np.int32)


@functools.cache
def _example(heads: HeadSizes, length: int, documents: int) -> tuple[list[np.ndarray], np.ndarray, references.Arrays]:
  """q, k, v and the result's gradient; the segment ids; and what should come of them."""
  segments = _segments(length, documents)
  q = normal(0, _ROWS, length, heads.count, heads.qk_dim, scale=heads.qk_dim**-0.5)
  k = normal(1, _ROWS, length, heads.kv_count, heads.qk_dim)
  v = normal(2, _ROWS, length, heads.kv_count, heads.v_dim)
  d_out = normal(3, _ROWS, length, heads.count, heads.v_dim) * (segments != 0)[:, :, None, None]
  return [q, k, v, d_out], segments, references.attention(q, k, v, d_out, segments, heads.window)


def _by_token(array: Any) -> np.ndarray:
  """[rows, length, heads * dim]. In one head alone a gradient's terms may all but cancel, and leave only rounding."""
  return np.asarray(array).reshape(*array.shape[:2], -1)


def _errors(backend: str, form: Form, heads: HeadSizes, length: int, documents: int) -> dict[str, float]:
  options = AttentionOptions(heads.window, cudnn=form, skips_blocks=False)  # as in a run on a GPU

  @jax.jit
  def both_passes(q: jax.Array, k: jax.Array, v: jax.Array, d_out: jax.Array, segments: jax.Array) -> list[jax.Array]:
    tokens = Tokens.in_order(segments)
    out, pull = jax.vjp(lambda q, k, v: attend(q, k, v, tokens, tokens, options, backend, Layout()), q, k, v)
    # Padding's own result may be any number. A NaN there would reach the weights' gradients, and still shows.
    return [out * (segments != 0)[:, :, None, None], *pull(d_out)]

  arrays, segments, expected = _example(heads, length, documents)
  got = both_passes(*(array.astype(jnp.bfloat16) for array in arrays), segments)
  return worst_errors(map(_by_token, got), {name: _by_token(array) for name, array in expected.items()})


def _case(kernel: str, backend: str, form: Form, kind: str, length: int, documents: int) -> Case:
  inputs = f"{kind} heads and up to {documents} document(s) in a row of {length}"
  return Case(kernel, inputs, functools.partial(_errors, backend, form, _HEADS[kind], length, documents))


def _forms(heads: HeadSizes, length: int, documents: int, gpu: Gpu, **split: Any) -> list[Form]:
  """Those that a run on this GPU could take, the fastest first."""
  problem = AttentionProblem(
    platform="gpu", length=length, dtype="bfloat16", heads=(heads,), rows=_ROWS, documents=documents, gpu=gpu, **split
  )
  return [] if obstacle(problem) else candidates(problem)


def _split_errors(form: Form, heads: HeadSizes) -> dict[str, float]:
  """A run's own trial, in which one GPU plays two. Its reference is blockwise attention, which has its own cases."""
  return trial.errors(form, heads, is_split=True, balanced=True)._asdict()


def _title(form: Form) -> str:
  words = ["cuDNN attention", form.name]
  if form.has_plain_chunks:
    words.append("plain chunks")
  if form.pads_values:
    words.append("padded")
  return ", ".join(words)


def _cudnn_cases(length: int, gpu: Gpu) -> Iterator[tuple[str, Case]]:
  for kind, (name, documents) in itertools.product(_HEADS, _DOCUMENTS_OF_FORM.items()):
    for form in _forms(_HEADS[kind], length, documents, gpu):
      if form.name == name:
        group = "plain_chunks" if form.has_plain_chunks else name
        yield group, _case(_title(form), "cudnn", form, kind, length, documents)

  heads = _HEADS["grouped"]
  for documents, is_ring in itertools.product((1, _MOST_DOCUMENTS), (False, True)):
    for form in _forms(heads, length, documents, gpu, shards=2, is_balanced=True, is_ring=is_ring)[:1]:
      inputs = f"the {form.name} form with keys that {'pass round a ring' if is_ring else 'are gathered'}"
      yield "split", Case("cuDNN attention, split row", inputs, functools.partial(_split_errors, form, heads))


def cases(length: int, gpu: Gpu | None) -> dict[str, list[Case]]:
  """By group. `xla` has the kernels that are written in JAX itself."""
  by_group: dict[str, list[Case]] = {}
  for group, case in _cudnn_cases(length, gpu) if gpu else ():
    by_group.setdefault(group, []).append(case)

  by_group["xla"] = [
    _case("blockwise attention", "blockwise", Form(), kind, length, _MOST_DOCUMENTS) for kind in _HEADS
  ]
  for backend in ("banded", "dot_product"):  # which hold the scores, and so serve short rows
    by_group["xla"].append(_case(f"{backend} attention", backend, Form(), "windowed", min(length, banded.LONGEST), 5))
  return by_group


def groups(gpu: Gpu | None) -> list[str]:
  return list(cases(_LENGTH, gpu))


def check(folder: Path, tiny: bool, group: str) -> Iterator[dict[str, Any]]:
  gpu = start(tiny).gpu
  yield from compare(cases(_TINY_LENGTH if tiny else _LENGTH, gpu)[group], TOLERANCE)
