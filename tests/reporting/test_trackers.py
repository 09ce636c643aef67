"""A tracker that is missing its login, is down or hangs costs a run nothing, and gets none of its secrets."""

import json
import sys
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mmsp.config.keys import LogKeys
from mmsp.reporting import trackers
from mmsp.reporting.trackers import TrackedRun, check_trackers, open_trackers

SECRET = "hunter2hunter2"


class Server(ThreadingHTTPServer):
    """Answers as much of MLflow's API as a run needs. Its `state` is `up`, `down` or `hanging`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.state = "up"
        self.runs = []
        self.steps = []
        self.received = b""
        self.released = threading.Event()

    def answer(self, path, request):
        run = {"info": {"run_id": "a", "run_uuid": "a", "experiment_id": "0", "lifecycle_stage": "active"}}
        if path.endswith("runs/create"):
            self.runs.append(run)
        self.steps += [int(metric["step"]) for metric in request.get("metrics", [])]
        return {"run": run, "runs": self.runs}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received += body
        if self.server.state == "hanging":
            self.server.released.wait()
        elif self.server.state == "up":
            answer = self.server.answer(self.path, json.loads(body or "{}"))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """All trackers point at it, and none finds a login."""
    server = Server()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"127.0.0.1:{server.server_port}"
    variables = {
        "HOME": str(tmp_path / "home"),
        "HTTPS_PROXY": f"http://{address}",
        "https_proxy": f"http://{address}",
        "MLFLOW_TRACKING_URI": f"http://me:{SECRET}@{address}",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_BASE_URL": f"http://{address}",
        "WANDB_ERROR_REPORTING": "false",
        "SWANLAB_API_HOST": f"http://{address}",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name in ("WANDB_API_KEY", "WANDB_MODE", "SWANLAB_API_KEY", "SWANLAB_MODE"):
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "home").mkdir()
    trackers._passes_check.cache_clear()
    yield server
    server.released.set()
    server.shutdown()
    server.server_close()


def run_in(folder):
    return TrackedRun("abc123", folder, 0, {"dataset": [f"https://me:{SECRET}@host/rows.jsonl?signature={SECRET}"]})


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_without_a_login_or_a_server_the_run_goes_on_offline_and_keeps_no_secret(server, tmp_path, monkeypatch, capsys):
    server.state = "down"
    monkeypatch.setenv("SWANLAB_API_KEY", SECRET)
    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setattr(sys, "argv", ["train", f"hf_hub_token={SECRET}"])
    keys = LogKeys(report_to=("wandb", "swanlab"))
    check_trackers(keys)
    at_start = capsys.readouterr().err
    assert "with wandb offline" in at_start and "with swanlab offline" in at_start

    with ExitStack() as stack:
        for track in open_trackers(keys, run_in(tmp_path), stack):
            track(1, {"loss": 0.5})
    later = capsys.readouterr().err
    assert f"wandb sync {tmp_path}/wandb/" in later and f"swanlab sync {tmp_path}/swanlog/" in later
    assert "Cannot" not in later and "did not finish" not in later
    for pattern in ("wandb/offline-run-*/*.wandb", "swanlog/run-*/*.swanlab"):
        (saved,) = tmp_path.glob(pattern)
        assert b"train/loss" in saved.read_bytes()
    assert SECRET not in at_start + later
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


def test_a_server_that_comes_back_gets_every_line_and_one_that_hangs_is_left(server, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(trackers, "FIRST_RETRY_SECONDS", 0.1)
    monkeypatch.setattr(trackers, "CLOSE_SECONDS", 0.5)
    said = []
    monkeypatch.setattr(trackers, "say", said.append)
    with ExitStack() as stack:
        (track,) = open_trackers(LogKeys(report_to=("mlflow",)), run_in(tmp_path), stack)
        track(1, {"loss": 0.5})
        wait_until(lambda: server.steps == [1])

        server.state = "down"
        track(2, {"loss": 0.4})
        track(3, {"loss": 0.3})
        wait_until(lambda: said)
        server.state = "up"
        wait_until(lambda: len(said) == 2)
        assert server.steps == [1, 2, 3] and len(server.runs) == 1

        server.state = "hanging"
        started = time.monotonic()
        track(4, {"loss": 0.2})
    assert time.monotonic() - started < 5
    failure, recovery, ending = said
    assert failure.startswith("mlflow failed") and recovery == "mlflow has caught up."
    assert ending.startswith("mlflow did not finish, and lacks the last 1 line.")
    assert b"rows.jsonl" in server.received
    assert SECRET not in failure + capsys.readouterr().err + server.received.decode()
