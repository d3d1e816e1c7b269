"""The token cache: groups files into shards, names each by its content and tokenizer, and builds what is missing."""

import contextlib
import functools
import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from MaxText.data.formats.readers import Reading
from MaxText.data.sources import files as data_files
from MaxText.data.sources.files import File
from MaxText.data.token_cache import unchecked
from MaxText.data.token_cache.checksums import Damaged
from MaxText.data.token_cache.entries import FORMAT_VERSION, CacheFile, add_checksums, read_entry
from MaxText.data.token_cache.progress import progress
from MaxText.data.token_cache.shards import RowShape, Shard, write_rows
from MaxText.data.token_cache.tokenizing import tokenize
from MaxText.data.tokenizers.tokenizer import Tokenizer
from MaxText.system import storage
from MaxText.system.errors import RunError, UsageError, first_line
from MaxText.system.log import log, warn
from MaxText.system.phrases import human_bytes

SHARD_BYTES = 2**25
_RULES_VERSION = 2  # part of each key: raise it with any change to the tokens that the same files and keys give
_CHECKED_AT_ONCE = 2**30  # bytes of local cache that a run checks before it starts; it checks the rest as it reads
_SETTLED_SECONDS = 2  # a file changed more lately could change again within one tick of its clock
_ABANDONED_SECONDS = 24 * 3600
_TAIL_BYTES = 4096


def group_into_shards(files: Sequence[File], shard_bytes: float) -> list[list[File]]:
  """Small files share a shard, so that their documents can share rows."""
  groups: list[list[File]] = []
  size = shard_bytes
  for file in files:
    if size >= shard_bytes:
      groups.append([])
      size = 0
    groups[-1].append(file)
    size += file.size
  return groups


def _digest(*facts: object) -> str:
  return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]


def _identity_without_inode(file: File) -> tuple[str, int, int, int, str]:
  """gcsfuse numbers inodes anew at each mount. The file's last bytes stand in, to tell it from one put in its place."""
  with data_files.reading(file), open(file.url, "rb", buffering=0) as raw:
    status = os.fstat(raw.fileno())
    tail = os.pread(raw.fileno(), _TAIL_BYTES, max(status.st_size - _TAIL_BYTES, 0))
  tail_digest = hashlib.sha256(tail).hexdigest()
  return storage.absolute(file.url), status.st_size, status.st_mtime_ns, status.st_ctime_ns, tail_digest


class ShardKeys(NamedTuple):
  """A shard's names in the cache."""

  current: str
  earlier: str  # by the first rules. Its tokens are used if they hold, and never replaced: a run may still read them


def _is_whole(entry: CacheFile) -> bool:
  """Reads all of it, and raises Damaged if it is not."""
  return sum(map(len, entry.all_bytes())) == entry.size


def _usable_entry(url: str, is_right: Callable[[CacheFile], bool]) -> CacheFile | None:
  """The entry, or None if it has to be made. `is_right` checks one that has no checksums."""
  try:
    entry = read_entry(url)
    if entry is None or entry.checked:
      return entry if entry and _is_whole(entry) else None
    if not is_right(entry):
      log(f"{url} is damaged or out of date, and is made anew.")
      return None
  except (Damaged, KeyError, TypeError, ValueError) as error:
    warn(f"{error if isinstance(error, Damaged) else f'{url} is damaged'}. It is made anew.")
    return None

  with contextlib.suppress(OSError):  # a read-only cache is checked again at each start
    return add_checksums(entry)
  return entry


def _made(url: str, write: Callable[[], None]) -> CacheFile:
  write()
  if not (entry := read_entry(url)):
    raise OSError(f"{url} was written, and cannot be read back")
  return entry


@dataclass(frozen=True)
class TokenCache:
  folder: str
  cited: str
  tokenizer: Tokenizer
  reading: Reading
  shape: RowShape
  checks_all: bool = False  # before it is used, whatever its size

  def _url(self, name: str) -> str:
    return f"{self.folder.rstrip('/')}/v{FORMAT_VERSION}/{name}"

  def _remembered_content(self, identity: str) -> str | None:
    """A memo is the key, and then a digest by which damage shows."""
    with contextlib.suppress(OSError, ValueError):
      memo = storage.read_ranges(self._url(f"{identity}.content"), [(0, 2 * len(identity))])[0].decode()
      key = memo[: len(identity)]
      return key if memo == key + _digest(identity, key) else None
    return None

  def _remember_content(self, identity: str, key: str) -> None:
    # A read-only cache is only slower.
    with contextlib.suppress(OSError), storage.replacing(self._url(f"{identity}.content")) as memo:
      memo.write((key + _digest(identity, key)).encode())

  def _content_key(self, files: Sequence[File]) -> str:
    """A digest of the files. Remote ones are not read for it. That of local ones is kept until they change."""
    identity = _digest([(storage.absolute(file.url), file.size, file.version) for file in files])
    if storage.is_remote(files[0].url):
      return identity
    if key := self._remembered_content(identity):
      return key

    began = time.time()
    on_any_mount = _digest([_identity_without_inode(file) for file in files])
    if key := self._remembered_content(on_any_mount):
      return key

    digests = []
    newest = 0.0
    for file in files:
      with data_files.reading(file), open(file.url, "rb") as raw:
        digests.append(hashlib.file_digest(raw, "sha256").hexdigest())
        newest = max(newest, os.fstat(raw.fileno()).st_ctime)
    key = _digest(digests)
    if began - newest > _SETTLED_SECONDS:
      self._remember_content(identity, key)
      self._remember_content(on_any_mount, key)
    return key

  def _keys(self, files: Sequence[File]) -> ShardKeys:
    content = self._content_key([part for file in files for part in (file, file.index) if part])
    tokenizer = self.tokenizer.digest, self.tokenizer.bos, self.tokenizer.eos
    facts = content, [file.format for file in files], self.reading.facts(files), tokenizer
    return ShardKeys(_digest(*facts, _RULES_VERSION), _digest(*facts))

  def _urls(self, key: str) -> tuple[str, str]:
    """Of a shard's tokens, and of its rows."""
    return self._url(f"{key}.tokens"), self._url(f"{key}-{_digest(self.shape.facts)[:12]}.rows")

  def _shard(self, files: Sequence[File], keys: ShardKeys, tokens: CacheFile, rows: CacheFile) -> Shard:
    mend = functools.partial(self._mend, keys)
    return Shard(files=files, reading=self.reading, tokens=tokens, rows=rows, mend=mend)

  def _find(self, files: Sequence[File], keys: ShardKeys) -> Shard | None:
    for key in keys:
      with contextlib.suppress(Damaged):
        tokens, rows = map(read_entry, self._urls(key))
        if tokens and rows and tokens.checked and rows.checked:
          return self._shard(files, keys, tokens, rows)
    return None

  def _if_whole(self, shard: Shard | None) -> Shard | None:
    with contextlib.suppress(Damaged):
      return shard if shard is not None and _is_whole(shard.tokens) and _is_whole(shard.rows) else None
    return None

  def _tokens(self, files: Sequence[File], keys: ShardKeys, advance: Callable[[int], None]) -> tuple[str, CacheFile]:
    """The key that they are kept under, and their entry. Another host may have made it since it was looked for."""
    checks: dict[str, Callable[[CacheFile], bool]] = {
      keys.current: unchecked.tokens_are_intact,
      keys.earlier: lambda entry: unchecked.earlier_tokens_hold(entry, files, self.reading, self.tokenizer),
    }
    for key, is_right in checks.items():
      if tokens := _usable_entry(self._urls(key)[0], is_right):
        advance(sum(file.size for file in files))
        return key, tokens

    url, _ = self._urls(keys.current)
    return keys.current, _made(url, lambda: tokenize(url, files, self.reading, self.tokenizer, advance))

  def _build(self, files: Sequence[File], keys: ShardKeys, advance: Callable[[int], None]) -> Shard:
    """Makes what is missing or damaged."""
    advance(0)
    key, tokens = self._tokens(files, keys, advance)

    _, url = self._urls(key)
    rows = _usable_entry(url, lambda entry: unchecked.rows_are_right(entry, tokens, self.shape))
    rows = rows or _made(url, lambda: write_rows(url, tokens, self.shape))
    return self._shard(files, keys, tokens, rows)

  def _mend(self, keys: ShardKeys, shard: Shard) -> tuple[CacheFile, CacheFile]:
    """For damage that is met during a run."""
    mended = self._build(shard.files, keys, lambda count: None)
    if mended.tokens.footer["digest"] != shard.tokens.footer["digest"]:
      # They bear the name of the files' earlier content.
      storage.file_system(self.folder).rm_file(mended.tokens.url)
      storage.file_system(self.folder).rm_file(mended.rows.url)
      raise RunError(
        f"{shard.tokens.url} was lost or damaged, and {shard.files[0]} or a file beside it has changed since the run "
        "began. Restore the data, then run the same command."
      )
    return mended.tokens, mended.rows

  def _remove_abandoned(self) -> None:
    """Killed builds leave their partial files. Younger ones may belong to a build that is running."""
    if storage.is_remote(self.folder):
      return
    for path in Path(self._url("")).glob("*.partial"):
      with contextlib.suppress(OSError):
        if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
          path.unlink()

  def _open(self, groups: Sequence[Sequence[File]], head_start: float) -> list[Shard]:
    with ThreadPoolExecutor(16) as pool:
      keys = list(pool.map(self._keys, groups))
      shards = list(pool.map(self._find, groups, keys))
      held = sum(shard.tokens.size for shard in shards if shard is not None)
      if self.checks_all or (held <= _CHECKED_AT_ONCE and not storage.is_remote(self.folder)):
        shards = list(pool.map(self._if_whole, shards))

    missing = [index for index, shard in enumerate(shards) if shard is None]
    if missing:
      size = sum(file.size for index in missing for file in groups[index])
      log(f"Preparing {len(missing):,} of {len(groups):,} shard(s), {human_bytes(size)}, in {self.folder}.")
      self._remove_abandoned()

      first = int(head_start * len(missing))
      order = missing[first:] + missing[:first]
      with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool, progress(size) as advance:
        for index, shard in zip(order, pool.map(lambda at: self._build(groups[at], keys[at], advance), order)):
          shards[index] = shard
    return [shard for shard in shards if shard is not None]

  def open(self, groups: Sequence[Sequence[File]], head_start: float = 0.0) -> list[Shard]:
    """A shard for each group of files, built if it is missing.

    Hosts that share the folder start at different fractions of the work, and then find the rest done.
    """
    try:
      return self._open(groups, head_start)
    except Exception as error:  # a bucket's errors have many types
      if trouble := storage.remote_trouble(error):
        raise UsageError(f"Cannot use the token cache in {self.folder}: {trouble}. Try again later.") from None
      if not isinstance(error, OSError):
        raise
      raise UsageError(
        f"Cannot use the token cache in {self.folder}: {first_line(error)}. Make room, or change {self.cited}."
      ) from None
