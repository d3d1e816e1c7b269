"""Writes each step's figures to the log, the metrics file and TensorBoard."""

import contextlib
import datetime
import json
import socket
import statistics
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp

from MaxText import storage
from MaxText.hardware.host import expand
from MaxText.messages import Failure, first_line, log
from MaxText.program.plan import Plan
from MaxText.training.event_file import EventFile
from MaxText.training.metrics_file import open_metrics_file

_SECONDS_BETWEEN_UPLOADS = 60


def peak_flops(plan: Plan) -> float:
  """One device's peak, for MFU: the published one, or else what a large matmul reaches here."""
  target = plan.target
  if target.chip:
    log(
      f"MFU assumes a peak of {target.chip.peak_flops / 1e12:g} TFLOP/s for each device ({target.chip.name}, bfloat16)."
    )
    return target.chip.peak_flops
  on_cpu = target.platform == "cpu"
  side, dtype = (1024, "float32") if on_cpu else (8192, "bfloat16")
  x, seconds = jnp.ones((side, side), dtype), []
  for _ in range(5):
    start = time.perf_counter()
    jnp.dot(x, x).block_until_ready()
    seconds.append(time.perf_counter() - start)
  # Simulated devices share the cores that this one matmul had to itself.
  peak = 2 * side**3 / min(seconds) / (target.devices // jax.process_count() if on_cpu else 1)
  log(f"MFU assumes a peak of {peak / 1e12:.3g} TFLOP/s for each device, measured just now with a {dtype} matmul.")
  return peak


class MetricsWriter:
  """A bucket cannot be appended to, so its files are written here and uploaded at each flush."""

  def __init__(self, plan: Plan, tensorboard_folder: str, first_step: int, end_step: int) -> None:
    self._config, self._end_step = plan.config, end_step
    self._flops, self._tokens, self._peak = plan.flops, plan.tokens_per_device, peak_flops(plan)
    self._recent_seconds: deque[float] = deque(maxlen=21)
    self._closing, self._uploads, self._last_upload = contextlib.ExitStack(), dict[Path, str](), time.monotonic()
    self._uploader = self._closing.enter_context(ThreadPoolExecutor(1, "upload"))
    keys, writes = plan.config.logging, jax.process_index() == 0
    self._file = self._board = None
    if writes and keys.metrics_file:
      path = self._local(keys.metrics_file)
      self._file = self._closing.enter_context(open_metrics_file(plan.config, path, first_step))
    if writes and keys.enable_tensorboard:
      path = self._local(f"{tensorboard_folder}/events.out.tfevents.{time.time():.6f}.{socket.gethostname()}")
      with self._reporting_errors():
        self._board = self._closing.enter_context(contextlib.closing(EventFile(path, first_step)))

  def _local(self, url: str) -> Path:
    if not storage.is_remote(url):
      return expand(url)
    path = Path(self._closing.enter_context(tempfile.TemporaryDirectory()), "copy")
    self._uploads[path] = url
    return path

  @contextlib.contextmanager
  def _reporting_errors(self) -> Iterator[None]:
    try:
      yield
    except OSError as error:
      raise Failure(
        f"Cannot write the metrics: {first_line(error)}. Make room or mend the folder, "
        "then run again with the same run_name."
      ) from None

  def log_step(self, step: int, seconds: float, learning: dict[str, float]) -> dict[str, float]:
    """Prints the step's line, and returns its figures by their tags."""
    self._recent_seconds.append(seconds)
    left = datetime.timedelta(seconds=round(statistics.median(self._recent_seconds) * (self._end_step - step - 1)))
    tflops, tokens, mfu = self._flops / seconds / 1e12, self._tokens / seconds, self._flops / seconds / self._peak
    log(
      f"completed step: {step}, seconds: {seconds:.3f}, TFLOP/s/device: {tflops:.3f}, Tokens/s/device: {tokens:.3f}, "
      f"total_weights: {learning['total_weights']}, loss: {learning['loss']:.3f}, MFU: {mfu:.1%}, time left: {left}"
    )
    return {f"learning/{name}": value for name, value in learning.items()} | {
      "perf/step_time_seconds": seconds,
      "perf/per_device_tflops_per_sec": tflops,
      "perf/per_device_tokens_per_sec": tokens,
      "perf/mfu": mfu,
    }

  def write(self, step: int, figures: dict[str, float]) -> None:
    with self._reporting_errors():
      if self._file:
        self._file.write(json.dumps({"step": step, "run_name": self._config.run.run_name, **figures}) + "\n")
      if self._board:
        self._board.add(step, figures)
    if step % self._config.logging.log_period == 0:
      self.flush(wait=False)

  def flush(self, wait: bool = True) -> None:
    """With `wait`, all steps so far are stored when it returns, as they must be before their checkpoint is."""
    with self._reporting_errors():
      if self._board:
        self._board.flush()
      if wait or time.monotonic() - self._last_upload > _SECONDS_BETWEEN_UPLOADS:
        self._last_upload = time.monotonic()
        uploads = [self._uploader.submit(storage.upload, path, url) for path, url in self._uploads.items()]
        for upload in uploads if wait else ():
          upload.result()

  def close(self) -> None:
    with self._reporting_errors(), self._closing:
      self.flush()
