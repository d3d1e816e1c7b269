"""The processes of one job: joining them, agreeing among them, and ending them together.

They speak through the key-value store of `jax.distributed`, which needs no device and so works when a collective hangs.
"""

import contextlib
import itertools
import json
import os
import re
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax._src.distributed import global_state

from MaxText.system import mishaps
from MaxText.system.errors import Interrupted, RunError, UsageError, first_line
from MaxText.system.hardware import gpu_environment, host
from MaxText.system.hardware.cluster import find_cluster
from MaxText.system.log import log_progress, print_error, warn

_GRACE_SECONDS = 3  # for a process to meet the same error by itself, and close its files
_LOST_PEER = re.compile(r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|[Bb]arrier")


@dataclass
class _Run:
  """A program may call `fit` again, after an error too, so each run has keys of its own in the store."""

  number: int = 0
  rounds: int = 0  # of `gather`
  processes: int = 1  # that the environment stated when the job was joined

  def key(self, name: str) -> str:
    return f"shardwright/{self.number}/{name}"


_run = _Run()
_leaving = threading.Lock()
_raises = threading.Event()


@contextlib.contextmanager
def raising_instead_of_exiting() -> Iterator[None]:
  """For a run inside someone's program. A job of several processes still exits where it would otherwise hang."""
  _raises.set()
  try:
    yield
  finally:
    _raises.clear()


def _take_gpus_that_are_not_shared(cluster: dict[str, Any], timeout: int) -> None:
  """Gives this task all the GPUs that it sees, if no other on its host sees any of them.

  A launch script may give each task its own CUDA_VISIBLE_DEVICES, which a task alone cannot tell from one for all.
  Must come before JAX starts its backends.
  """
  store = global_state.client
  assert store
  folder = f"shardwright/gpus/{socket.gethostname()}"
  store.key_value_set(f"{folder}/{cluster['process_id']}", json.dumps(host.visible_gpus()))
  store.wait_at_barrier("shardwright/gpus", 1000 * timeout)

  lists = [json.loads(text) for _, text in store.key_value_dir_get(folder)]
  gpus = list(itertools.chain.from_iterable(lists))
  if cluster.get("local_device_ids") and len(lists) > 1 and all(lists) and len(set(gpus)) == len(gpus):
    jax.config.update("jax_cuda_visible_devices", "all")


def join(platform: str, *, is_skipped: bool, timeout: int, cited_timeout: str, heartbeat_timeout: int) -> int:
  """Starts `jax.distributed` if the environment describes a job, and gives the number of processes stated there."""
  may_start = not (is_skipped or jax.distributed.is_initialized())
  cluster = find_cluster(platform) if may_start else None
  if platform == "gpu" and (cluster or global_state.num_processes > 1):
    gpu_environment.autotune_in_each_process()
  if not may_start or (cluster is None and platform != "tpu"):
    return _run.processes

  import orbax.checkpoint  # noqa: F401  # for `_store`, before two threads can import it at once

  jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM for itself
  errors: list[Exception] = []

  def initialize() -> None:
    try:
      # JAX aborts with a stack trace when one of its timeouts ends, so ours come first, and say what happened.
      jax.distributed.initialize(
        **(cluster or {}),
        initialization_timeout=timeout + 10,
        heartbeat_timeout_seconds=heartbeat_timeout + 30,
      )
      if cluster and platform == "gpu":
        _take_gpus_that_are_not_shared(cluster, timeout + 10)
    except (RuntimeError, ValueError) as error:
      # A lone TPU host is in no cluster, and works without one.
      errors.extend([error] if cluster is not None or isinstance(error, jax.errors.JaxRuntimeError) else [])

  joining = threading.Thread(target=initialize, name="join", daemon=True)  # leaves this thread to signals
  where = f" at {cluster['coordinator_address']}" if cluster and "coordinator_address" in cluster else ""
  joining.start()
  try:
    with log_progress(f"Waiting for the other processes{where}"):
      joining.join(timeout)
    if errors or joining.is_alive():
      raise Interrupted(
        f"Cannot join the other processes{where}: {first_line(errors[0]) if errors else 'the time is up.'}\n"
        f"Check that they all start, and can reach process 0 within "
        f"{cited_timeout}."
      )
  except (Interrupted, KeyboardInterrupt) as error:
    if _raises.is_set():
      raise
    status, message = _outcome(error)
    print_error(message)
    os._exit(status)  # a normal exit would wait for JAX's client
  _run.processes = cluster["num_processes"] if cluster else 1
  return _run.processes


def _store() -> Any:
  """None for a process on its own."""
  if not jax.distributed.is_initialized() or jax.process_count() == 1:
    return None
  import orbax.checkpoint as ocp

  return ocp.multihost.get_jax_distributed_client()


def _try_get(key: str) -> str | None:
  with contextlib.suppress(jax.errors.JaxRuntimeError):
    return _store().key_value_try_get(key)
  return None


def gather(value: Any = None) -> list[Any]:
  """Every process's JSON value. Waits as long as they all live, since one may have far more to read."""
  if not (store := _store()):
    return [value]
  name = _run.key(f"gather/{_run.rounds}")
  _run.rounds += 1
  pause = 0.002
  store.key_value_set(f"{name}/parts/{jax.process_index()}", json.dumps([jax.process_index(), value]))
  while not (whole := _try_get(f"{name}/whole")):
    parts = store.key_value_dir_get(f"{name}/parts") if jax.process_index() == 0 else []
    if len(parts) == jax.process_count():
      store.key_value_set(f"{name}/whole", json.dumps(sorted(json.loads(text) for _, text in parts)))
    else:
      pause = min(2 * pause, 0.5)
      time.sleep(pause)
  return [value for _, value in json.loads(whole)]


def exchange_pulse(pulse: int | None) -> int | None:
  """Shows that this process lives, and gives the next process's last pulse. None means that there will be no more."""
  if not (store := _store()):
    return None
  with contextlib.suppress(jax.errors.JaxRuntimeError):
    store.key_value_set(f"shardwright/pulse/{jax.process_index()}", json.dumps(pulse), allow_overwrite=True)
  return json.loads(_try_get(f"shardwright/pulse/{(jax.process_index() + 1) % jax.process_count()}") or "-1")


def _announce_end(status: int, message: str) -> tuple[int, int, str]:
  """Tells the other processes. Returns the first that did so, with its status and message."""
  own = json.dumps([jax.process_index(), status, message])
  with contextlib.suppress(jax.errors.JaxRuntimeError):
    _store().key_value_set(_run.key("end"), own)
  return tuple(json.loads(_try_get(_run.key("end")) or own))


def end(status: int, message: str) -> None:
  """Ends every process, from any thread, with the status and message of the first that asks."""
  store = _store()
  if _raises.is_set() and not store:
    warn(message.splitlines()[0])
    return

  _leaving.acquire()
  own = jax.process_index() if store else 0
  origin = own
  if store:
    origin, status, message = _announce_end(status, message)
  kind = Interrupted if status == Interrupted.status else RunError
  with contextlib.suppress(OSError):
    print_error(kind(message if origin == own else f"Process {origin} ends the job: {message}"))
  if store:
    with contextlib.suppress(jax.errors.JaxRuntimeError):
      store.wait_at_barrier(_run.key("ended"), 2000 * _GRACE_SECONDS)
    # The others would abort if the coordinator went first. On a TPU pod, its process_index need not be 0.
    time.sleep(0.5 if global_state.process_id == 0 else 0)
  os._exit(status)  # a normal exit would wait for peers and devices that may never answer


@contextlib.contextmanager
def ending_if_hung(seconds: int, cited: str, what: str, remedy: str) -> Iterator[None]:
  """For work on the devices before the loop's watchdog starts. A hung kernel cannot be interrupted."""
  message = f"{what} has not ended in {seconds} s.\n{remedy}, or raise {cited}."
  timer = threading.Timer(seconds, end, (RunError.status, message))
  timer.daemon = True
  if seconds:
    timer.start()
  try:
    yield
  finally:
    timer.cancel()


def end_if_shared(failure: RunError) -> None:
  """For a failure in another thread, which the other processes would wait for."""
  if _store():
    end(failure.status, str(failure))


def as_lost_peer(error: BaseException) -> Interrupted | None:
  """The message for a library's error that another process has caused by dying."""
  if not (_store() and _LOST_PEER.search(str(error))):
    return None
  return Interrupted(f"Lost another process: {first_line(error)[:300]}\nThe same command resumes the run.")


def _outcome(error: BaseException) -> tuple[int, str]:
  if isinstance(error, UsageError | RunError):
    return error.status, str(error)
  if isinstance(error, KeyboardInterrupt):
    return 130, "Interrupted."
  if failure := as_lost_peer(error) or mishaps.as_failure(error):
    return failure.status, str(failure)
  traceback.print_exception(error)
  return 1, first_line(error)


@contextlib.contextmanager
def ending_together() -> Iterator[None]:
  """An error in one process ends them all, since the others would wait for it in their next collective."""
  if not _store():
    yield
    return
  _run.number += 1
  _run.rounds = 0
  is_over = threading.Event()

  def listen() -> None:
    while not is_over.wait(1):
      if _try_get(_run.key("end")) and not is_over.wait(_GRACE_SECONDS):
        end(1, "")

  listener = threading.Thread(target=listen, name="listener", daemon=True)
  listener.start()
  try:
    yield
    gather()
  except BaseException as error:
    if not _raises.is_set():
      end(*_outcome(error))
    _announce_end(getattr(error, "status", 1), first_line(error))
    raise
  finally:
    is_over.set()
  listener.join()
