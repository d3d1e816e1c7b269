"""TensorBoard's events, as the bytes of their file.

tensorboardX's own writer works in a thread whose queue blocks for ever once a write has failed, as on a full disk.
"""

import struct
import textwrap
import time
from typing import Any


def _record(**fields: Any) -> bytes:
  """One event in TFRecord's frame: its length and then itself, each with a checksum."""
  from tensorboardX.proto.event_pb2 import Event
  from tensorboardX.record_writer import masked_crc32c

  event = Event(wall_time=time.time(), **fields).SerializeToString()
  length = struct.pack("<Q", len(event))
  return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, event))


def opening(first_step: int) -> bytes:
  """Its second event makes TensorBoard drop what an earlier start wrote about the steps that are now repeated."""
  return _record(file_version="brain.Event:2") + _record(step=first_step, session_log={"status": "START"})


def scalars(step: int, metrics: dict[str, float]) -> bytes:
  return _record(step=step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in metrics.items()]})


def texts(step: int, by_tag: dict[str, str]) -> bytes:
  """TensorBoard reads text as Markdown, so each is indented as a block of code, which it shows as it stands."""
  values = [
    {
      "tag": tag,
      "metadata": {"plugin_data": {"plugin_name": "text"}},
      "tensor": {"dtype": "DT_STRING", "string_val": [textwrap.indent(text, "    ").encode()]},
    }
    for tag, text in by_tag.items()
  ]
  return _record(step=step, summary={"value": values})
