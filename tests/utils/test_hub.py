"""The real hub client, against a stand-in for the hub on this machine."""

import os
import ssl
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from huggingface_hub.utils import httpx
from safetensors import SafetensorError

from lowland.utils import hub
from lowland.utils.messages import InputError
from tests.inputs import write_backbone, write_images


@pytest.mark.parametrize(
    ("status", "message"),
    [(503, "Cannot reach the hub"), (404, "Check the name"), (429, "limits your requests")],
)
def test_a_hub_that_fails_gets_one_message_and_no_retries(status, message, tmp_path):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(status)

        do_HEAD = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-m", "lowland", "train", "ssl/cifar10", "--out", tmp_path / "run"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
        hub.shutdown()
    assert done.returncode == 2
    (line,) = done.stderr.splitlines()
    assert message in line
    assert "data.source=FOLDER" in line
    assert len(asked) == len(set(asked))
    assert not (tmp_path / "run").exists()


def caused(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "proxy", "cause"),
    [
        (caused(httpx.ConnectError(""), ssl.SSLCertVerificationError()), "", "SSL_CERT_FILE"),
        (httpx.ProxyError("403"), "", "The proxy"),
        (httpx.ConnectError(""), "http://127.0.0.1:1", "The proxy"),
        (httpx.ConnectError(""), "", "Check the connection"),
        (caused(RuntimeError(), httpx.RemoteProtocolError("")), "", "broke off"),
        (caused(OSError(), httpx.HTTPStatusError("", request=None, response=httpx.Response(503))), "", "error 503"),
        (SafetensorError("incomplete metadata"), "", "damaged copy"),
        (OSError(28, "No space left on device"), "", r"No space left on device\), so the model is missing. Mend"),
    ],
)
def test_a_failed_download_names_its_cause(error, proxy, cause, monkeypatch):
    def fetch():
        raise error

    monkeypatch.setattr(hub, "_outage", lambda: None)
    monkeypatch.setattr(hub, "getproxies", lambda: {"all": proxy} if proxy else {})
    monkeypatch.setattr(hub, "proxy_bypass", lambda _: False)
    with pytest.raises(InputError, match=cause):
        hub.from_hub(fetch, "the model", "name another")


@pytest.mark.parametrize("file", ["model/model.safetensors", "photos/cat/new.png", "photos.npz"])
def test_a_git_lfs_pointer_is_named(file, refusal, tmp_path):
    model, photos = write_backbone(tmp_path / "model"), write_images(tmp_path / "photos", ["cat", "dog"])
    (tmp_path / file).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 40000\n")
    keys = model, f"data.source={tmp_path / file if file == 'photos.npz' else photos}"
    assert "git lfs pull" in refusal("train", "ssl/dinov2", *keys, "--out", tmp_path / "run")
