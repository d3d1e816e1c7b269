"""Writes each step's figures to the log, the metrics file and TensorBoard."""

import contextlib
import datetime
import json
import statistics
import time
from collections import deque
from pathlib import Path
from typing import Any, TextIO

import jax
import jax.numpy as jnp

from MaxText.config import Config
from MaxText.hardware.host import expand
from MaxText.messages import Refusal, first_line, log
from MaxText.training.plan import Plan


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


def check_metrics_file(config: Config) -> None:
  """A run replaces the lines of an earlier one, and must never replace anything else."""
  path = expand(config.logging.metrics_file)
  with contextlib.suppress(OSError):  # reported when the file is opened for writing
    if path.is_file():
      with path.open("rb") as file:
        if (head := file.readline(65536)).strip() and not (b'"step":' in head and b'"run_name":' in head):
          raise Refusal(f"{config.cite('metrics_file')} holds something other than metrics. Name another file.")


def _open_metrics_file(plan: Plan, first_step: int) -> TextIO:
  """A resumed run keeps the lines of the steps that it will not repeat."""
  path = expand(plan.config.logging.metrics_file)

  def is_earlier(line: bytes) -> bool:
    try:
      return line.endswith(b"\n") and json.loads(line)["step"] < first_step
    except (ValueError, KeyError, TypeError):
      return False

  try:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file():
      with path.open("r+b") as file:
        ends = [file.tell() for line in iter(file.readline, b"") if is_earlier(line)]
        file.truncate(max(ends, default=0))
    return path.open("a", buffering=1)
  except OSError as error:
    raise Refusal(f"Cannot write {plan.config.cite('metrics_file')}: {first_line(error)}. Name another file.") from None


class MetricsWriter:
  def __init__(self, plan: Plan, tensorboard_folder: Path, first_step: int, end_step: int) -> None:
    self._config, self._end_step = plan.config, end_step
    self._flops, self._tokens, self._peak = plan.flops, plan.tokens_per_device, peak_flops(plan)
    self._recent_seconds: deque[float] = deque(maxlen=21)
    keys, writes = plan.config.logging, jax.process_index() == 0
    self._file = _open_metrics_file(plan, first_step) if writes and keys.metrics_file else None
    self._board: Any = None
    if writes and keys.enable_tensorboard:
      from tensorboardX import SummaryWriter

      self._board = SummaryWriter(str(tensorboard_folder), purge_step=first_step or None)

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
    if self._file:
      self._file.write(json.dumps({"step": step, "run_name": self._config.run.run_name, **figures}) + "\n")
    if self._board:
      for tag, value in figures.items():
        self._board.add_scalar(tag, value, step)
      if step % self._config.logging.log_period == 0:
        self._board.flush()

  def close(self) -> None:
    for sink in (self._file, self._board):
      if sink:
        sink.close()
