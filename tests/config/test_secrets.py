"""A token, a password or a signature is in no message and no file, whatever mistake comes with it."""

import json
import logging
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from mmsp import preprocess
from mmsp.commands.entry import run_command
from mmsp.commands.preview.elements import problem
from mmsp.config import load_config
from mmsp.config.keys import DataKeys
from mmsp.data.skipping import Skips
from mmsp_processors.formats.locating import url_file_name
from mmsp_processors.media.secrets import without_secrets
from mmsp_processors.store.reading import Store
from support.data import chat
from support.runs import flags

SECRET = "hunter2hunter2"


@pytest.mark.parametrize(
    ("line", "named"),
    [
        (f"hf_hub_token:{SECRET}\nseed: 1", "line 2"),
        (f"hf_hub_token={SECRET}", "line 2"),
        (f'hf_hub_token: "{SECRET}', "line 2"),
        (f"hf_hub_token: *{SECRET}", "line 2"),
        (f"hf_hub_token: !{SECRET} x", "line 2"),
        (f"hf_hub_token: !!int {SECRET}", "not valid YAML"),
        (f"hf_hub_token: [{SECRET}]", "hf_hub_token"),
        (f"hf_hub_token {SECRET}:", "hf_hub_token"),
        (f"  swanlab_api_key={SECRET}", "run_name has swanlab_api_key"),
        (f"lr_scheduler_kwargs:\n  hub_token: {SECRET}", "lr_scheduler_kwargs has hub_token"),
    ],
)
def test_a_malformed_line_is_named_and_not_quoted(line, named, tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(f"run_name: first\n{line}\n")
    assert run_command(None, "", [str(tmp_path / "config.yaml")]) == 2
    said = capsys.readouterr().err
    assert named in said and SECRET not in said


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (f"hf_hub_token {SECRET}", "number 1 (hf_hub_token)"),
        (f"hf_hub_token:{SECRET}", "number 1 (hf_hub_token***)"),
        (f"hf_hub_token= {SECRET}", "number 2"),
        (f"--hf_hub_token:{SECRET}", "hf_hub_token"),
        (f"--om_hub_token{SECRET}", "om_hub_token"),
        (f"--swanlab_token {SECRET} {SECRET}", "number 3"),
        (f"--wandb_token {SECRET}", "wandb_token"),
        (f"--dataset a hf_hub_token {SECRET}", "number 3 (hf_hub_token)"),
        (f"--run_name ms_hub_token={SECRET}", "run_name has ms_hub_token"),
        (f"cutoff_len=https://me:{SECRET}@host/", "cutoff_len"),
    ],
)
def test_a_malformed_argument_is_named_and_not_quoted(arguments, named, capsys):
    assert run_command(None, "", arguments.split()) == 2
    said = capsys.readouterr().err
    assert named in said and SECRET not in said


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("see https://me:p@s/s@host/a.mp4.", "see https://***@host/a.mp4."),
        ("'http://token@host:80/a?b=c&d=e': gone", "'http://***@host:80/a?***': gone"),
        ("/data/https:/me:pass@host/a?sig=1", "/data/https:/***@host/a?***"),
        ("exceeded with url: /a?sig=1 (Caused by", "exceeded with url: /a?*** (Caused by"),
        ("http://host:80/@me/a.mp4 or me@host?", "http://host:80/@me/a.mp4 or me@host?"),
    ],
)
def test_a_url_loses_its_login_and_its_query(text, shown):
    assert without_secrets(text) == shown


def test_tokens_and_urls_are_in_no_record_or_warning(monkeypatch, caplog):
    url = f"https://me:{SECRET}@host/a.mp4?signature={SECRET}"
    foreign = dict.fromkeys(["hub_token", "om_hub_token", "push_to_hub_token", "swanlab_lark_secret"], SECRET)
    config = load_config(skip_media=[url], video=url, logging_dir=url, hf_hub_token=SECRET, **foreign)
    assert SECRET not in json.dumps([config.model_dump(mode="json"), config.notices, problem(url)])
    on_rank = load_config(**config.stated())
    assert on_rank.video == url and url_file_name(on_rank.skip_media[0]) == url_file_name(url)

    monkeypatch.setenv("HF_TOKEN", SECRET)
    run_command(lambda _: logging.getLogger("library").warning("Bearer %s failed on %s", SECRET, url), "", [])
    assert caplog.messages == ["Bearer *** failed on https://***@host/a.mp4?***"]


def test_a_failed_url_is_in_the_report_without_its_secrets(tiny, media, dataset, tmp_path, capsys):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_good = self.path == f"/good.png?signature={SECRET}"
            self.send_response(200 if is_good else 403)
            self.end_headers()
            self.wfile.write((media / "large.png").read_bytes() if is_good else b"")

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        urls = [
            f"http://me:{SECRET}@{host}/good.png?signature={SECRET}",
            f"http://me:{SECRET}@{host}/a.png",
            f"http://{host}/b.png?signature={SECRET}1",
            f"http://{host}/b.png?signature={SECRET}2",
            f"ftp://me:{SECRET}@{host}/c.png",
        ]
        keys = dataset([chat("<image>", "A", images=[url]) for url in urls])
        keys |= {"model_name_or_path": tiny("qwen2_vl"), "tokenized_path": tmp_path / "store", "allow_urls": True}
        preprocess.main(flags(keys))
        server.shutdown()
    said = "".join(capsys.readouterr())
    assert "1 kept" in said and f"http://***@{host}/a.png" in said and "403 Forbidden" in said
    assert SECRET not in said
    files = [path for path in (tmp_path / "store").rglob("*") if path.is_file()]
    assert files and [path for path in files if SECRET.encode() in path.read_bytes()] == []

    store = Store(tmp_path / "store")
    assert [row["row"] for row in store.report["skipped"]] == [1, 2, 3, 4]
    assert store[0] in Skips(load_config(skip_media=urls[:1]).part(DataKeys), [store])
