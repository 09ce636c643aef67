"""Starts vLLM's own server from its environment, on loopback and on the CPU."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import requests

from mmsp.distributed.launch import free_port

ROOT = Path(__file__).parents[3]
ENVIRONMENT = Path(os.environ.get("VLLM_ENVIRONMENT", ROOT / "build/environments/vllm")).resolve()
_START_SECONDS = 500


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    seen_file: Path
    log: Path

    def post(self, messages, **options):
        request = {"messages": messages, "max_tokens": 8, "return_token_ids": True, **options}
        return requests.post(f"http://127.0.0.1:{self.port}/v1/chat/completions", json=request, timeout=500)

    def ask(self, messages, **options):
        """Returns the prompt's ids, and the answer's."""
        response = self.post(messages, **options)
        assert response.ok, response.text + self.log.read_text()[-4000:]
        reply = response.json()
        return reply["prompt_token_ids"], reply["choices"][0]["token_ids"]

    @property
    def last_seen(self):
        """The ids and the positions that the model got for the latest request."""
        return json.loads(self.seen_file.read_text().splitlines()[-1])

    @property
    def last_logits(self):
        """The logits from which the latest request's last token was chosen."""
        return np.load(f"{self.seen_file}.npy")[0]

    @property
    def peak_bytes(self):
        """The most memory that the process which loads the videos has held."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    @property
    def addresses(self):
        """The addresses on which any of the server's processes listens."""
        root = psutil.Process(self.process.pid)
        sockets = [each for process in (root, *root.children(recursive=True)) for each in process.net_connections()]
        return {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}


@contextmanager
def serving(folder, program, *arguments, **variables):
    """Runs `program serve ARGUMENTS`, where the program is mmsp or vllm. Its log goes into `folder`."""
    port = free_port()
    server = Server(None, port, folder / f"seen-{port}.jsonl", folder / f"server-{port}.log")
    paths = [ROOT / "tests/serving/real/cpu_site", ROOT, ROOT / "processors", ROOT / "models"]
    variables |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "SEEN_FILE": str(server.seen_file)}
    command = [ENVIRONMENT / "bin" / program, "serve", *arguments, "--port", port]
    with server.log.open("w") as log:
        server.process = subprocess.Popen(
            list(map(str, command)), env=os.environ | variables, stdout=log, stderr=log, start_new_session=True
        )
    try:
        _wait_until_ready(server)
        yield server
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()


def _wait_until_ready(server):
    deadline = time.monotonic() + _START_SECONDS
    while server.process.poll() is None and time.monotonic() < deadline:
        with suppress(requests.RequestException):
            if requests.get(f"http://127.0.0.1:{server.port}/health", timeout=5).ok:
                return
        time.sleep(1)
    raise AssertionError(f"The server did not start:\n{server.log.read_text()[-6000:]}")
