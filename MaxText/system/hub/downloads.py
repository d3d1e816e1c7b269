"""A model's files on the hub, or from the library's cache when the hub does not give them.

The library falls back on its cache too, but only after a timeout for each file. For a file that is not there, such as
an optional one that the model never had, it retries for minutes. So the hub is first asked once, without retries.
"""

import collections
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as library
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from MaxText.system import reach, storage
from MaxText.system.errors import OutOfReach, RunError, UsageError
from MaxText.system.hub.cache import ModelCache
from MaxText.system.live.status import waiting
from MaxText.system.log import warn

# Each of these files is optional, but whoever asks for one needs one of its group.
_ALTERNATIVES = (
  ("model.safetensors", "model.safetensors.index.json"),
  ("tokenizer.json", "tokenizer.model", "vocab.json"),
)
_PATIENCE = 6  # times a short timeout, for a file that a run cannot do without


@dataclass
class _Contact:
  """What this process has seen of one model on the hub."""

  has_answered: bool = False
  is_fetching: bool = False  # it has got a file that the cache never had, so the cache may well lack others
  is_given_up: bool = False
  absent: set[str] = field(default_factory=set)
  warned_of: set[str] = field(default_factory=set)


_contacts: dict[ModelCache, _Contact] = collections.defaultdict(_Contact)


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
  def _cache(self) -> ModelCache:
    return ModelCache(Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=self.name, repo_type="model")))

  @property
  def revision(self) -> str:
    return self._cache.revision

  @property
  def _contact(self) -> _Contact:
    return _contacts[self._cache]

  def _explain(self, error: BaseException) -> tuple[str, str]:
    cause, remedy = _cause_and_remedy(error)
    return cause.replace(self.token, "***") if self.token else cause, remedy

  def _usage_error(self, what: str, error: BaseException) -> UsageError:
    cause, remedy = self._explain(error)
    return UsageError(f"Cannot get {what} of {self.cited} from the hub: {cause}.\n{remedy}")

  def _give_up(self, error: BaseException) -> None:
    if not (constants.HF_HUB_OFFLINE or self._contact.is_given_up):
      cause, _ = self._explain(error)
      warn(f"cannot get {self.name} from the hub: {cause}. Its files on disk are used.")
    self._contact.is_given_up = True

  def _warn_once(self, text: str) -> None:
    if text not in self._contact.warned_of:
      self._contact.warned_of.add(text)
      warn(text)

  def _list(self) -> list[str]:
    listed = library.HfApi(token=self.token).model_info(self.name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    files = sorted(file.rfilename for file in listed.siblings or ())
    if files and self._cache.revision and listed.sha in (None, self._cache.revision):
      self._cache.keep_list(files)
    return files

  def _download(self, file: str) -> Path:
    """The first download of a revision also keeps its list, by which a later outage tells what is missing."""
    is_new = file not in self._cache.known_files()
    revision = self._cache.revision
    with waiting(f"Downloading {file} of {self.name}"):
      path = Path(library.hf_hub_download(self.name, file, token=self.token))
    self._contact.is_fetching |= is_new

    if (is_new or self._cache.revision != revision) and self._cache.listed() is None:
      try:
        self._list()
      except RunError:  # a signal
        raise
      except Exception:  # a mirror may serve only files
        pass
    return path

  def _newest(self, file: str, is_needed: bool) -> Path:
    """Raises the library's errors. Retries are for a file that is needed, and for a hub that has just answered."""
    kept = self._cache.current().get(file)
    retries = is_needed or (self._contact.has_answered and not (kept or self._is_absent(file)))
    url = library.hf_hub_url(self.name, file)
    timeout = constants.HF_HUB_ETAG_TIMEOUT
    if is_needed and timeout <= constants.DEFAULT_ETAG_TIMEOUT:
      timeout *= _PATIENCE

    try:
      revision = library.get_hf_file_metadata(url, token=self.token, timeout=timeout).commit_hash
      if kept and revision in kept.parts:
        return kept
    except Exception as error:  # the library passes on those of its HTTP client
      if not retries or storage.remote_trouble(error) in (None, storage.SLOW):
        raise

    return self._download(file)

  def _is_absent(self, file: str) -> bool:
    return file in self._contact.absent or self._cache.is_absent(file)

  def _is_needed(self, file: str, essential: bool) -> bool:
    """Whether the cache cannot answer for this file."""
    if self._cache.newest(file) or self._is_absent(file):
      return False
    known = self._cache.known_files()
    if essential or self._contact.is_fetching or file in known:
      return True

    # Other programs do not record all that a model lacks, so a cache that they have filled counts as whole.
    return known.isdisjoint(next((group for group in _ALTERNATIVES if file in group), known))

  def _from_disk(self, file: str) -> Path | None:
    if file in self._contact.absent:
      return None

    path = self._cache.newest(file)
    if path and file not in self._cache.current():
      self._warn_once(f"the newest revision of {self.name} is partly on disk, so an earlier one supplies the rest.")
    if not (path or self._is_absent(file)):
      self._warn_once(f"{file} of {self.name} is not on disk, and is taken as absent since the hub cannot be asked.")
    return path

  def find(self, file: str, essential: bool) -> Path | None:
    """The file, downloaded if need be. None if the model has none."""
    contact = self._contact
    is_needed = self._is_needed(file, essential)
    if reach.is_confined() and is_needed:
      raise OutOfReach(f"{file} of {self.cited}, which is not in the hub's cache")
    if (contact.is_given_up or reach.is_confined()) and not is_needed:
      return self._from_disk(file)

    try:
      with waiting(f"Asking the hub for {file} of {self.name}"):
        path: Path | None = self._newest(file, is_needed)
    except RunError:  # a signal
      raise
    except Exception as error:
      if not _says_no_such_file(error):
        if is_needed:
          raise self._usage_error(file, error) from None
        self._give_up(error)
        return self._from_disk(file)
      path = None if isinstance(error, errors.EntryNotFoundError) else self._cache.current().get(file)

    contact.has_answered = True
    if path is None:
      contact.absent.add(file)
    return path

  def names(self) -> list[str]:
    """The paths of the model's files, or those that the cache knows of if the hub does not list them."""
    known = sorted(self._cache.known_files())
    if (self._contact.is_given_up and known) or reach.is_confined():
      return known

    try:
      return self._list()
    except RunError:
      raise
    except Exception as error:
      if _says_no_such_file(error):  # a mirror that serves only files
        return known
      if not known or (self._contact.is_fetching and self._cache.listed() is None):
        raise self._usage_error("the list of files", error) from None
      self._give_up(error)
      return known
