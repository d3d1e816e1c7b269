"""TensorBoard's file of events.

tensorboardX's own writer works in a thread whose queue blocks for ever once a write has failed, as on a full disk.
"""

import time
from pathlib import Path
from typing import Any


class EventFile:
  def __init__(self, path: Path, first_step: int) -> None:
    from tensorboardX.proto import event_pb2
    from tensorboardX.record_writer import RecordWriter

    path.parent.mkdir(parents=True, exist_ok=True)
    self._event, self._records = event_pb2.Event, RecordWriter(str(path))
    self.flush, self.close = self._records.flush, self._records.close
    self._write(file_version="brain.Event:2")
    # This makes TensorBoard drop what an earlier start wrote about the steps that are now repeated.
    self._write(step=first_step, session_log={"status": event_pb2.SessionLog.START})

  def _write(self, **fields: Any) -> None:
    self._records.write(self._event(wall_time=time.time(), **fields).SerializeToString())

  def add(self, step: int, figures: dict[str, float]) -> None:
    self._write(step=step, summary={"value": [{"tag": tag, "simple_value": value} for tag, value in figures.items()]})
