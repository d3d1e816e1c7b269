"""Keeps two live runs out of one folder, without ever letting a dead one block its restart.

The kernel's lock settles that on one host. Buckets and some shared disks have none, so the holder also rewrites the
file every few seconds, and a newcomer from elsewhere takes over only once it has seen the file stand still.
"""

import contextlib
import fcntl
import itertools
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator

from etils import epath

from MaxText.system import storage
from MaxText.system.errors import RunError, UsageError
from MaxText.system.log import log

RENEW_SECONDS = 5.0
_MISSED_RENEWALS = 4


class RunLock:
  def __init__(self, folder: epath.Path) -> None:
    self._folder = folder
    self._path = folder / "lock"
    self._owner = f"{socket.gethostname()} {os.getpid()} {secrets.token_hex(8)}"
    self._renewals = itertools.count()
    self._is_over = threading.Event()
    self._is_lost = False

  def _read(self) -> str:
    try:
      return storage.file_system(str(self._path)).cat_file(str(self._path)).decode(errors="replace")
    except FileNotFoundError:
      return ""

  def _write(self) -> None:
    content = f"{self._owner} {next(self._renewals)}".ljust(400).encode()
    if storage.is_remote(self._path):
      self._path.write_bytes(content)
      return
    with open(self._path, "r+b") as file:  # in place: it is never seen empty, and needs no room on a full disk
      file.write(content)

  def _in_use(self, lease: str) -> UsageError:
    host, process, *_ = [*lease.split(), "?", "?"]
    return UsageError(
      f"Another run is using {self._folder}: process {process} on {host}. Stop it, or choose another run_name."
    )

  def _lock_in_kernel(self, closing: contextlib.ExitStack) -> bool:
    while not storage.is_remote(self._path):
      self._folder.mkdir(parents=True, exist_ok=True)
      file = closing.enter_context(open(self._path, "ab"))  # noqa: SIM115
      try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
      except BlockingIOError:
        raise self._in_use(self._read()) from None
      except OSError:
        break
      if os.fstat(file.fileno()).st_nlink:  # else its last holder removed it just now
        return True
    return False

  def _wait_out(self, lease: str) -> None:
    log(f"Another run left its lock in {self._folder}. Watching it for {_MISSED_RENEWALS * RENEW_SECONDS:g} s.")
    for _ in range(2 * _MISSED_RENEWALS):
      time.sleep(RENEW_SECONDS / 2)
      if not (now := self._read()):
        return
      if now != lease:
        raise self._in_use(now)

  def _is_anothers(self) -> bool:
    return bool(lease := self._read()) and not lease.startswith(self._owner)

  def _renew(self) -> None:
    while not (self._is_lost or self._is_over.wait(RENEW_SECONDS)):
      with contextlib.suppress(Exception):  # a bucket's passing errors have many types; the next renewal may work
        self._is_lost = self._is_anothers()
        if not self._is_lost:
          self._write()

  def check(self) -> None:
    if self._is_lost:
      raise RunError(f"Another run has taken over {self._folder}, so this one stops and saves nothing more.")

  @contextlib.contextmanager
  def held(self) -> Iterator[None]:
    with contextlib.ExitStack() as closing:
      kernel_knows = self._lock_in_kernel(closing)
      if (lease := self._read()) and not (kernel_knows and lease.startswith(f"{socket.gethostname()} ")):
        self._wait_out(lease)
        if not (storage.is_remote(self._path) or self._path.exists()):  # its holder has ended and removed it
          self._lock_in_kernel(closing)
      self._write()
      renewer = threading.Thread(target=self._renew, name="lock", daemon=True)
      renewer.start()
      try:
        yield
      finally:
        self._is_over.set()
        renewer.join()
        with contextlib.suppress(Exception):  # the next run takes over a lock that is left
          if not self._is_anothers():
            self._path.unlink()
            os.rmdir(self._folder)  # a refused run leaves nothing behind
