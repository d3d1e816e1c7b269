"""The matrix, and the programs that hang when a check raises from a device."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.checks import matrix

HERE = Path(__file__).parent


def script(name, *arguments):
  offline = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "PYTHONPATH": str(HERE.parents[1])}
  done = subprocess.run(
    [sys.executable, HERE / name, *arguments], env=os.environ | offline, capture_output=True, text=True, timeout=180
  )
  assert done.returncode == 0, done.stdout + done.stderr
  return done.stdout


@pytest.mark.parametrize("transformation", matrix.TRANSFORMATIONS)
@pytest.mark.parametrize("sharding", matrix.SHARDINGS)
def test_every_mode_on_eight_devices(sharding, transformation):
  matrix.verify(sharding, transformation)


def test_in_two_processes():
  with socket.socket() as probe:
    probe.bind(("127.0.0.1", 0))
    address = f"127.0.0.1:{probe.getsockname()[1]}"
  with ThreadPoolExecutor(2) as pool:
    assert all("verified" in out for out in pool.map(lambda rank: script("matrix.py", address, rank), "01"))


def test_former_hangs_end_and_the_process_exits_cleanly():
  assert script("former_hangs.py").splitlines() == [
    "eager: CheckError",
    "checked: CheckError",
    "jit: ValueError",
    "checked shard_map: CheckError",
    "jit shard_map: ValueError",
    "eager shard_map: CheckError",
    "jit, with warnings as errors: returned",
    "jit on one device: JaxRuntimeError",
  ]
