"""The real hub client, against a stand-in for the hub on this machine."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest


@pytest.mark.parametrize(
    ("status", "message"),
    [(503, "Cannot reach the hub"), (404, "did not give the data set"), (429, "limits your requests")],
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
