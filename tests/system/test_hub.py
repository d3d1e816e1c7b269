"""A hub or bucket in trouble. The hub is a server on this host, which the real client talks to."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import aiohttp
import fsspec
import gcsfs.retry
import huggingface_hub
import pytest
import tensorstore
from huggingface_hub import constants

from MaxText.system import storage
from MaxText.system.errors import UsageError
from MaxText.system.hub import downloads as client
from MaxText.system.hub.repository import Repository

FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "templates/tools.jinja": b"x", "model.safetensors": b"w"}
ANSWERS = {
  "down": (503, {}),
  "limited": (429, {"Retry-After": "0"}),
  "gated": (401, {"X-Error-Code": "GatedRepo"}),
  "unknown": (401, {"X-Error-Code": "RepoNotFound"}),
}
CAUSES = {
  "down": "is down",
  "hangs up": "is down",
  "slow": "too slow",
  "limited": "limiting its rate",
  "gated": "is gated",
  "unknown": "not found",
}


class Handler(http.server.BaseHTTPRequestHandler):
  def answer(self, status, headers, body=b""):
    self.send_response(status)
    for name, value in (headers | {"Content-Length": len(body)}).items():
      self.send_header(name, value)
    self.end_headers()
    self.wfile.write(b"" if self.command == "HEAD" else body)

  def do_GET(self):
    hub = self.server
    hub.requests.append(self.path)
    content = hub.files.get(self.path.partition("/resolve/main/")[2])
    revision = {"X-Repo-Commit": hashlib.sha1(repr(hub.files).encode()).hexdigest()}

    if self.path.endswith(tuple(hub.limited_once)):
      hub.limited_once.clear()
      self.answer(*ANSWERS["limited"])
    elif hub.state == "slow":
      hub.is_over.wait()
    elif hub.state in ANSWERS:
      self.answer(*ANSWERS[hub.state])
    elif hub.state == "hangs up":
      self.close_connection = True
    elif self.path.startswith("/api/"):
      self.answer(200, {}, json.dumps({"id": "a/b", "siblings": [{"rfilename": name} for name in hub.files]}).encode())
    elif content is None:
      self.answer(404, revision | {"X-Error-Code": "EntryNotFound"})
    else:
      self.answer(200, revision | {"ETag": hashlib.sha1(content).hexdigest()}, content)

  do_HEAD = do_GET

  def log_message(self, *_):
    pass


@pytest.fixture
def hub(monkeypatch):
  server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
  server.state = "up"
  server.files = dict(FILES)
  server.requests = []
  server.limited_once = []
  server.is_over = threading.Event()
  server.url = f"http://127.0.0.1:{server.server_port}"
  threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

  monkeypatch.setenv("no_proxy", "127.0.0.1")
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
  monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
  monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").absolute()))
  monkeypatch.setattr(constants, "ENDPOINT", server.url)
  monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}")
  monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
  yield server

  server.is_over.set()
  server.shutdown()
  server.server_close()


def enter(hub, state, monkeypatch):
  hub.state = state
  hub.requests.clear()
  client._contacts.clear()  # as in a new process
  if state == "slow":
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)


def model():
  return Repository("a/b", "model_name=hf:a/b")


def test_a_hub_that_works_gives_its_newest_files(hub):
  assert model().config() == {}
  assert model().find("chat_template.jinja") is None
  assert model().names() == sorted(FILES)

  hub.files["config.json"] = b'{"new": 1}'
  assert model().config() == {"new": 1}


@pytest.mark.parametrize("state", CAUSES)
def test_files_on_disk_serve_after_one_request(state, hub, monkeypatch, capsys):
  kept = ["config.json", "templates/tools.jinja", "tokenizer.json"]
  paths = [model().find(name) for name in kept]
  enter(hub, state, monkeypatch)

  assert model().find("chat_template.jinja") is None
  assert model().find("tokenizer.model") is None
  assert [model().find(name, essential=True) for name in kept] == paths
  assert model().names() == sorted(FILES)
  assert len(hub.requests) <= 1
  assert capsys.readouterr().err.count(CAUSES[state]) == 1

  with pytest.raises(UsageError, match=CAUSES[state]):
    model().find("model.safetensors")


@pytest.mark.parametrize("state", CAUSES)
def test_without_files_on_disk_the_message_says_what_is_wrong(state, hub, monkeypatch):
  enter(hub, state, monkeypatch)

  for ask in (model().config, model().names, lambda: model().find("tokenizer_config.json")):
    with pytest.raises(UsageError, match=CAUSES[state]):
      ask()


def test_a_file_that_is_needed_waits_out_a_rate_limit(hub, monkeypatch):
  hub.state = "limited"
  monkeypatch.setattr("time.sleep", lambda _: setattr(hub, "state", "up"))

  assert model().config() == {}


def fill_as_another_program(*files):
  for file in files:
    huggingface_hub.hf_hub_download("a/b", file)


@pytest.mark.parametrize("is_first_download", [True, False])
def test_a_passing_rate_limit_makes_no_file_absent(is_first_download, hub):
  if not is_first_download:
    fill_as_another_program("tokenizer.json")
  model().find("tokenizer.json")
  hub.limited_once.append("tools.jinja")

  assert model().find("templates/tools.jinja").read_text() == "x"


def test_an_outage_within_a_first_download_is_refused_even_without_a_list(hub):
  hub.limited_once.append("/api/models/a/b")
  model().find("tokenizer.json")
  hub.state = "down"

  for ask in (model().names, lambda: model().find("tokenizer_config.json")):
    with pytest.raises(UsageError, match="is down"):
      ask()


def test_a_file_that_the_list_shows_is_never_taken_as_absent(hub, monkeypatch, capsys):
  model().find("tokenizer.json")
  enter(hub, "limited", monkeypatch)

  assert model().find("added_tokens.json") is None and "absent" not in capsys.readouterr().err
  with pytest.raises(UsageError, match="limiting its rate"):
    model().find("templates/tools.jinja")


@pytest.mark.parametrize("is_offline", [True, False])
def test_another_programs_cache_serves_and_names_what_it_does_not_know(is_offline, hub, monkeypatch, capsys):
  with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
    fill_as_another_program("tokenizer.json", "added_tokens.json")
  enter(hub, "down", monkeypatch)
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)

  assert model().find("tokenizer.json")
  assert model().find("added_tokens.json") is None and model().find("chat_template.jinja") is None
  errors = capsys.readouterr().err
  assert "chat_template.jinja of a/b is not on disk" in errors and "added_tokens" not in errors
  assert len(hub.requests) <= 1


def test_an_earlier_revision_supplies_what_a_new_one_lacks_but_is_not_mixed_with_it(hub, monkeypatch, capsys):
  hub.files |= {"1.safetensors": b"1", "2.safetensors": b"2", "deleted.json": b"{}"}
  for file in hub.files:
    model().find(file)
  hub.files |= {"config.json": b'{"new": 1}', "1.safetensors": b"one", "2.safetensors": b"two"}
  del hub.files["deleted.json"]
  model().config()
  model().find("1.safetensors")
  enter(hub, "limited", monkeypatch)

  assert model().find("tokenizer.json").read_text() == "[]" and "an earlier one" in capsys.readouterr().err
  assert model().config() == {"new": 1} and model().find("deleted.json") is None
  with pytest.raises(UsageError, match="limiting its rate"):
    model().find("2.safetensors", essential=True)


def test_offline_mode_is_named(hub, monkeypatch):
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

  with pytest.raises(UsageError, match="HF_HUB_OFFLINE"):
    model().config()


def test_a_folder_lists_its_files():
  Path("m[1]/templates").mkdir(parents=True)
  Path("m[1]/templates/tools.jinja").touch()

  assert Repository("m[1]", "m").names() == ["templates/tools.jinja"]


@pytest.mark.parametrize(
  ("status", "trouble"),
  [
    (429, storage.RATE_LIMITED),
    (408, storage.SLOW),
    (502, storage.DOWN),
    (503, storage.DOWN),
    (403, None),
    (404, None),
  ],
)
def test_the_errors_that_gcsfs_makes_of_a_response(status, trouble):
  with pytest.raises((OSError, gcsfs.retry.HttpError)) as raised:
    gcsfs.retry.validate_response(status, b'{"error": {"message": "no"}}', "b/file")

  assert storage.remote_trouble(raised.value) == trouble


@pytest.mark.parametrize("state", ["down", "limited", "hangs up"])
def test_the_errors_of_tensorstore(state, hub):
  hub.state = state
  retries = {"http_request_retries": {"max_retries": 1, "initial_delay": "1ms", "max_delay": "1ms"}}
  store = tensorstore.KvStore.open({"driver": "http", "base_url": hub.url, "context": retries}).result()
  with pytest.raises(ValueError) as raised:
    store.read("file").result()

  assert CAUSES[state] in storage.remote_trouble(raised.value)


def test_timeouts_and_outages_are_found_among_causes():
  wrapped = OSError("cannot read")
  wrapped.__cause__ = aiohttp.ServerDisconnectedError()
  assert storage.remote_trouble(wrapped) == storage.DOWN

  for error in (aiohttp.SocketTimeoutError(), fsspec.FSTimeoutError()):
    assert storage.remote_trouble(error) == storage.SLOW
  for error in (BrokenPipeError(), FileNotFoundError("503"), ValueError("429")):
    assert storage.remote_trouble(error) is None
