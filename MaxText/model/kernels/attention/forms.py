"""The ways in which rows of documents are handed to cuDNN, and the memory that each takes.

Here and in `cudnn`, a row is one sequence of the batch, since cuDNN calls each document of a packed row a sequence.
"""

from dataclasses import dataclass
from typing import Literal

ALIGNMENT = 128  # the side of cuDNN's tiles


@dataclass(frozen=True)
class Form:
  """How cuDNN keeps documents apart. From the fastest to the most general:

  causal   One document a row, and then padding. The plain causal kernel.
  packed   Up to `documents` in a row. cuDNN's packed layout, whose workspace is that of a whole row for each.
  chunked  Any number of documents. Chunks of the row have a mask each, and further calls cover the documents that
           cross from one chunk into the next. The workspace is that of one row.
  masked   Any segment ids, in any order. One mask of length x length.

  All but `masked` need ids that count up along the row, with padding last, as in our batches.
  """

  name: Literal["causal", "packed", "chunked", "masked"] = "masked"
  documents: int = 0  # of the packed form
  chunk: int = 1024  # the longest, of the chunked form
  has_plain_chunks: bool = False  # computed by XLA, for a cuDNN that takes no mask with these heads
  pads_values: bool = False  # to the head size of the queries: sizes that differ need Hopper and cuDNN 9.10
  is_ring: bool = False  # the keys of a split row pass round the devices, and are not gathered
  is_stand_in: bool = False  # for a GPU that is absent: the calls compile, and cannot run

  @property
  def sequences(self) -> int:
    """How many cuDNN reserves for each row. Padding is one of them, or its results would be left unwritten."""
    return self.documents + 1 if self.name == "packed" else 1

  def __str__(self) -> str:
    rows = {
      "causal": "one document a row",
      "packed": f"up to {self.documents} documents a row",
      "chunked": "any number of documents a row",
      "masked": "any segment ids",
    }
    details = [f"for {rows[self.name]}"]
    if self.has_plain_chunks:
      details.append("with plain chunks")
    if self.pads_values:
      details.append("with padded values")
    return f"{self.name} form ({', '.join(details)})"


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
  return -(-size // multiple) * multiple


def workspace_bytes(sequences: int, queries: int, keys: int, heads: int, kv_heads: int, qk_dim: int, v_dim: int) -> int:
  """Of one backward call, by the buffers that cuDNN's front end declares. The forward call needs next to none.

  They are the queries' gradient and a sum for each query, in float32; and with grouped queries, the gradients of
  the keys and values for every query head, in bfloat16.
  """
  for_queries = 4 * round_up(queries) * (qk_dim + 1)
  for_keys = 2 * round_up(keys) * (qk_dim + v_dim) if kv_heads != heads else 0
  return sequences * heads * (for_queries + for_keys)
