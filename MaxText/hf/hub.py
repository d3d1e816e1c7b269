"""A model's files on the hub, or from the library's cache when the hub does not give them.

The library falls back on its cache too, but only after a timeout for each file. For a file that is not there, such as
an optional one that the model never had, it retries for minutes. So the hub is first asked once, without retries.
"""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as library
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from MaxText import storage
from MaxText.messages import Failure, Refusal, warn

# Each of these files is optional, but whoever asks for one needs one of its group.
_ALTERNATIVES = (
  ("model.safetensors", "model.safetensors.index.json"),
  ("tokenizer.json", "tokenizer.model", "vocab.json"),
)
_PATIENCE = 6  # times a short timeout, for a file that a run cannot do without

_given_up: set[Path] = set()  # the cache folders of the models that the hub is no longer asked for


def _status(error: BaseException) -> int | None:
  return next(filter(None, map(storage.http_status, storage.causes(error))), None)


def _says_no_such_file(error: BaseException) -> bool:
  """The hub says so in a header. A mirror gives a bare 403 or 404."""
  is_of_repository = isinstance(error, errors.RepositoryNotFoundError | errors.DisabledRepoError)
  return _status(error) in (403, 404) and not is_of_repository


def _cause_and_remedy(error: BaseException) -> tuple[str, str]:
  trouble = storage.remote_trouble(error)
  if trouble == storage.SLOW:
    return trouble, "Try again later, or raise HF_HUB_ETAG_TIMEOUT and HF_HUB_DOWNLOAD_TIMEOUT."
  if trouble == storage.RATE_LIMITED:
    return trouble, "Try again in a few minutes. With HF_TOKEN set, the limit is higher."
  if trouble:
    return trouble, "It is no local folder either. Try again once the hub can be reached, or name a folder."

  if isinstance(error, errors.GatedRepoError):
    return "the model is gated", "Ask for access on its page, and set HF_TOKEN to a token of that account."
  if isinstance(error, errors.RepositoryNotFoundError):
    return "the model was not found", "It is no local folder either. Check the name; a private model needs HF_TOKEN."
  if _status(error) == 401:
    return "the hub rejects the access token", "Check HF_TOKEN and hf_access_token."
  if isinstance(error, OSError) and error.errno:
    return storage.reason(error), f"Make room in {constants.HF_HUB_CACHE} or mend it, or move it with HF_HUB_CACHE."
  return storage.reason(error), "It is no local folder either. Check the name."


@dataclass(frozen=True)
class HubModel:
  name: str
  cited: str
  token: str | None = field(repr=False)

  @property
  def _cache(self) -> Path:
    return Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type="model"))

  def _on_disk(self) -> dict[str, Path]:
    """The files of the revision that was last fetched, by their names."""
    with contextlib.suppress(OSError):
      snapshot = self._cache / "snapshots" / (self._cache / "refs" / "main").read_text().strip()
      return {path.relative_to(snapshot).as_posix(): path for path in snapshot.rglob("*") if path.is_file()}
    return {}

  def _explain(self, error: BaseException) -> tuple[str, str]:
    cause, remedy = _cause_and_remedy(error)
    return cause.replace(self.token, "***") if self.token else cause, remedy

  def _refusal(self, what: str, error: BaseException) -> Refusal:
    cause, remedy = self._explain(error)
    return Refusal(f"Cannot get {what} of {self.cited} from the hub: {cause}.\n{remedy}")

  def _give_up(self, error: BaseException) -> None:
    _given_up.add(self._cache)
    if not constants.HF_HUB_OFFLINE:
      cause, _ = self._explain(error)
      warn(f"cannot get {self.name} from the hub: {cause}. Its files on disk are used, and others count as absent.")

  def _newest(self, file: str, kept: Path | None, is_needed: bool) -> Path:
    """Raises the library's errors. Only a file that is needed is worth its retries."""
    url = library.hf_hub_url(self.name, file)
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    if is_needed and timeout <= constants.DEFAULT_ETAG_TIMEOUT:
      timeout *= _PATIENCE

    try:
      revision = library.get_hf_file_metadata(url, token=self.token, timeout=timeout).commit_hash
      if kept and revision in kept.parts:
        return kept
    except Exception as error:  # the library passes on those of its HTTP client
      if not is_needed or storage.remote_trouble(error) in (None, storage.SLOW):
        raise

    return Path(library.hf_hub_download(self.name, file, token=self.token))

  def find(self, file: str, essential: bool) -> Path | None:
    """The file, downloaded if need be. None if the model has none, or can do without it and it cannot be had."""
    on_disk = self._on_disk()
    kept = on_disk.get(file)
    group = [file] if essential else next((group for group in _ALTERNATIVES if file in group), list(on_disk))
    is_needed = on_disk.keys().isdisjoint(group)
    if self._cache in _given_up and not is_needed:
      return kept

    try:
      return self._newest(file, kept, is_needed)
    except Failure:  # a signal
      raise
    except Exception as error:
      if _says_no_such_file(error):
        return None if isinstance(error, errors.EntryNotFoundError) else kept
      if is_needed:
        raise self._refusal(file, error) from None
      self._give_up(error)
      return kept

  def names(self) -> list[str]:
    """The paths of the model's files, or of those on disk if the hub does not list them."""
    on_disk = sorted(self._on_disk())
    if self._cache in _given_up and on_disk:
      return on_disk

    try:
      listed = library.HfApi(token=self.token).model_info(self.name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
      return sorted(file.rfilename for file in listed.siblings or ())
    except Failure:
      raise
    except Exception as error:
      if _says_no_such_file(error):  # a mirror that serves only files
        return on_disk
      if not on_disk:
        raise self._refusal("the list of files", error) from None
      self._give_up(error)
      return on_disk
