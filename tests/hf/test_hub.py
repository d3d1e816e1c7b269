"""A hub or bucket in trouble. The hub is a server on this host, which the real client talks to."""

import hashlib
import http.server
import json
import threading
from pathlib import Path

import aiohttp
import fsspec
import gcsfs.retry
import pytest
import tensorstore
from huggingface_hub import constants

from MaxText import storage
from MaxText.hf.repository import Repository
from MaxText.messages import Refusal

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

    if hub.state == "slow":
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
  assert model().names() == kept
  assert len(hub.requests) <= 1
  assert capsys.readouterr().err.count(CAUSES[state]) == 1

  with pytest.raises(Refusal, match=CAUSES[state]):
    model().find("model.safetensors")


@pytest.mark.parametrize("state", CAUSES)
def test_without_files_on_disk_the_message_says_what_is_wrong(state, hub, monkeypatch):
  enter(hub, state, monkeypatch)

  for ask in (model().config, model().names, lambda: model().find("tokenizer_config.json")):
    with pytest.raises(Refusal, match=CAUSES[state]):
      ask()


def test_a_file_that_is_needed_waits_out_a_rate_limit(hub, monkeypatch):
  hub.state = "limited"
  monkeypatch.setattr("time.sleep", lambda _: setattr(hub, "state", "up"))

  assert model().config() == {}


def test_offline_mode_is_named(hub, monkeypatch):
  monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

  with pytest.raises(Refusal, match="HF_HUB_OFFLINE"):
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
