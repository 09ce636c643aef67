"""A model and an adapter by name, from a mirror that serves files but no list of them."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import HfApi, constants

from mmsp_models.adapters.lora import fetch_adapter
from mmsp_models.errors import ModelError
from mmsp_models.weights import hub
from mmsp_models.weights.source import Source
from stock import reference


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Its folder `org/NAME` is the repository of that name."""
    root = tmp_path / "mirror"

    class Files(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = root / self.path.replace("/resolve/main/", "/").lstrip("/")
            content = file.read_bytes() if file.is_file() else b""
            self.send_response(200 if content else 404)
            self.send_header("Content-Length", str(len(content)))
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("X-Repo-Commit", "1" * 40)
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(hub, "list_repo_tree", HfApi(endpoint=address).list_repo_tree)
        yield root
        server.shutdown()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "README.md"}


def test_all_files_arrive_without_a_listing(mirror, tiny, tmp_path):
    model = shutil.copytree(tiny("qwen3_5"), mirror / "org/model", ignore=shutil.ignore_patterns("*.safetensors"))
    reference.load(tiny("qwen3_5")).save_pretrained(model, max_shard_size="400KB")
    adapter = reference.make_adapter(tiny("qwen3_5"), mirror / "org/adapter")
    cache = str(tmp_path / "cache")

    source = Source("org/model", cache_dir=cache)
    assert len(source.files) > 1
    assert contents(source.folder) == contents(model)
    assert contents(fetch_adapter("org/adapter", cache)) == contents(adapter)
    with pytest.raises(ModelError, match="org/absent is not a local folder, and could not be downloaded"):
        fetch_adapter("org/absent", cache)
