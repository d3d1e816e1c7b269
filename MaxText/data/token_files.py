"""Reads files that hold nothing but token ids: nanoGPT's flat ones, and Megatron's with an index."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from MaxText.data.files import File

FORMATS = ("flat", "megatron")


def stretches(file: File, raw: IO[bytes], flat_dtype: str) -> Iterator[tuple[np.ndarray, bool]]:
  """Int32 ids, a bounded number at a time, and whether a document ends with them."""
  while data := raw.read(2**20):
    yield np.frombuffer(data, flat_dtype).astype(np.int32), False
  yield np.zeros(0, np.int32), True
