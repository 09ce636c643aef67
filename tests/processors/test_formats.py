"""Every file format, row shape and template gives the text that it should."""

import base64
import csv
import io
import json
import shutil
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer, SimpleHTTPRequestHandler
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from mmsp.commands.assembly import load_rows, open_source
from mmsp.config import load_config
from mmsp.config.keys import DataKeys
from mmsp.data.encoding import vision_rules
from mmsp.data.skipping import Skips
from mmsp.errors import USER_ERRORS
from mmsp_processors.errors import RowError
from mmsp_processors.formats import csv_files, json_files, locating, readers, text_files
from mmsp_processors.media.pixels import load_patches, normalise
from mmsp_processors.samples.sample import make_sample
from stock import reference
from support.data import MEDIA_ROWS, REAL_CLIP_ROWS, REAL_PHOTO_ROWS, chat

VL = "qwen2_5_vl"
PLAIN = [{"instruction": 'Café, "naïve";\n日本語?', "output": "Oui\tda"}, {"instruction": "Two", "output": "2"}]
PLAIN_TEXT = ['[user\nCafé, "naïve";\n日本語?]\n[assistant\n«Oui\tda]\n»', "[user\nTwo]\n[assistant\n«2]\n»"]


@pytest.fixture
def load(tiny, media, tmp_path):
    """`load(rows or a dataset's name, **keys)`: the training rows."""

    def run(data, family=VL, **keys):
        if isinstance(data, list):
            (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, data)))
            data = tmp_path / "rows.jsonl"
        keys = {"dataset_dir": str(tmp_path), "media_dir": str(media), "tokenized_path": str(tmp_path / "store")} | keys
        config = load_config(model_name_or_path=str(tiny(family)), dataset=str(data), **keys)
        return load_rows(config, open_source(config))[0]

    return run


@pytest.fixture
def read(load, tiny):
    """Each stream as text: turns in [ ], supervised parts in « », and media as {}."""
    tokenizer = open_source(load_config(model_name_or_path=str(tiny(VL)))).tokenizer
    marks = {"<|im_start|>": "[", "<|im_end|>": "]", "<|vision_start|>": "{", "<|vision_end|>": "}"}
    marks = {tokenizer.convert_tokens_to_ids(token): tokenizer.encode(mark) for token, mark in marks.items()}

    def text(stream):
        ids, before = [], False
        for token, flag in [*zip(stream.text_ids.tolist(), stream.supervised, strict=True), (None, False)]:
            ids += tokenizer.encode("«" if flag else "»") if flag != before else []
            ids, before = ids + ([] if token is None else marks.get(token, [token])), flag
        return tokenizer.decode(ids)

    return lambda *arguments, **keys: [text(stream) for record in load(*arguments, **keys) for stream in record.streams]


def as_csv(separator=",", newline="\n"):
    text = io.StringIO()
    writer = csv.DictWriter(text, PLAIN[0], delimiter=separator, lineterminator="\n")
    writer.writeheader(), writer.writerows(PLAIN)
    return text.getvalue().replace("\n", newline)


LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in PLAIN)
FILES = {
    "list.json": json.dumps(PLAIN, indent=2).encode(),
    "bom.json": json.dumps(PLAIN, ensure_ascii=False).encode("utf-8-sig"),
    "lines.json": LINES.encode(),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in PLAIN).encode(),
    "données d'été.JSONL": ("\n" + LINES.replace("\n", "\r\n \r\n") + "\r\n\r\n").encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "plain.csv": as_csv().encode(),
    "excel.csv": ("sep=;\r\n" + as_csv(";", "\r\n") + ";\r\n").encode("utf-8-sig"),
    "semicolons.csv": as_csv(";").replace("instruction", "Instruction ").encode(),
    "title.csv": ("Questions; answers, and more\n\n" + as_csv()).encode(),
    "padded title.csv": ('"Export of\r\nMay";\r\nBy Ann;2026\r\n;\r\n' + as_csv(";", "\r\n")).encode("utf-16"),
    "unicode.tsv": as_csv("\t", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_text_files_as_people_save_them(name, read, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    assert read(name) == PLAIN_TEXT


def test_a_long_json_list_is_read_in_pieces(tmp_path):
    rows = [{"number": n, "text": "é\\" * (n % 700), "flag": True} for n in range(3000)] + [{"text": "x" * 3_000_000}]
    (tmp_path / "long.json").write_text(json.dumps(rows, indent=1))
    assert list(readers.read_file(tmp_path / "long.json")) == rows


def test_odd_values_in_a_json_list_cost_at_most_their_own_row(load, tmp_path):
    """ijson refuses the whole file for the NaN, and turns the half of an emoji into a question mark."""
    rows = [chat("Q", "A", score=float("nan")), chat("Q", "Cut \ud83d"), chat("Q", "A")]
    (tmp_path / "odd.json").write_text(json.dumps(rows))
    loaded = load("odd.json", max_skipped_ratio=0.5)
    assert [record.row for record in loaded] == [0, 2]
    assert "not valid Unicode" in loaded.store.report["skipped"][0]["reason"]


@pytest.mark.parametrize(
    ("text", "row"),
    [
        ("question;answer;source, page\nQ;A;web, 3\n", {"question": "Q", "answer": "A", "source, page": "web, 3"}),
        ("text\nOne; two\n", {"text": "One; two"}),
    ],
)
def test_the_separator_is_found_where_the_csv_sniffer_fails(text, row, tmp_path):
    (tmp_path / "sheet.csv").write_text(text)
    assert list(readers.read_file(tmp_path / "sheet.csv")) == [row]


def test_a_title_is_told_from_the_header_that_an_entry_names_and_is_reported(build, tmp_path):
    (tmp_path / "sheet.csv").write_text("My data,\nFrage,Antwort\nQ,A\n")
    built = build("sheet.csv", {"columns": {"prompt": "Frage", "response": "Antwort"}})
    assert built.texts == ["[user\nQ]\n[assistant\nA]\n"]
    assert built.notices == "In the dataset rows, the title above the header of sheet.csv is not read: 'My data'."


def test_tables_folders_and_the_hub_loader(read, tmp_path):
    (tmp_path / "folder").mkdir()
    pq.write_table(pa.Table.from_pylist(PLAIN[:1]), tmp_path / "folder/a.parquet")
    for name, writer in (("b.arrow", pa.ipc.new_stream), ("c.arrow", pa.ipc.new_file)):
        with writer(str(tmp_path / "folder" / name), pa.Table.from_pylist(PLAIN).schema) as file:
            file.write_table(pa.Table.from_pylist(PLAIN[1:]))
    assert read("folder") == [*PLAIN_TEXT, PLAIN_TEXT[1]]
    (tmp_path / "repository").mkdir()
    pq.write_table(pa.Table.from_pylist(PLAIN), tmp_path / "repository/test.parquet")
    entry = {"hf_hub_url": str(tmp_path / "repository"), "ms_hub_url": "unused", "split": "test"}
    (tmp_path / "dataset_info.json").write_bytes(json.dumps({"hub": entry}).encode("utf-16"))
    assert read("hub") == PLAIN_TEXT


def test_plain_text(read, tmp_path):
    (tmp_path / "notes.txt").write_bytes(b"First line\r\n\r\nSecond\r\n")
    assert read("notes.txt", stage="pt") == ["«First line]»", "«Second]»"]
    assert read("notes.txt", stage="pt", cutoff_len=6) == ["«First »", "«line]»", "«Second»"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.jsonl", '{"instruction": "café", "output": "a"}'.encode("cp1252"), "row 0: .*save it as UTF-8"),
        ("broken.jsonl", LINES.encode() + b'\n{"instruction": ', "row 2: it is not valid JSON"),
        ("broken.json", b'[\n{"a": 1},\n{"a": }\n]', "row 1 is not valid JSON at line 3"),
        ("cut.json", b'[{"a": 1},', "ends too early"),
        ("deep.jsonl", b'{"a":' + b"[" * 100_000, "nested more than"),
        ("nested.jsonl", b'{"a":' + b"[" * 70 + b"]" * 70 + b"}", "nested more than"),
        ("title.csv", b"My data\nq,a\nb,c\n", r"the header \(My data\) has 1; if that line is a title"),
        ("cell.csv", b"instruction,output\nQ,\n", "it has no answer"),
        ("open.csv", b'instruction,output\n"a,b\nc,d\n', "not valid CSV"),
        ("empty.json", b"[]", "has no rows"),
        ("table.parquet", b"not parquet", "Cannot read .*table.parquet"),
        ("sheet.xlsx", b"", "is not a dataset file"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(name, content, message, load, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(USER_ERRORS, match=message):
        load(name)


def test_an_oversized_row_is_refused_and_the_next_is_read(load, monkeypatch):
    for module in (text_files, json_files, csv_files):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 200)
    rows = load([chat("a" * 999, "b"), chat("a", "b")], max_skipped_ratio=0.5)
    assert [record.row for record in rows] == [1]
    assert "longer than" in rows.store.report["skipped"][0]["reason"]


def said(role, content, **more):
    return {"role": role, "content": content} | more


def test_shapes_may_differ_within_a_file(read, media):
    turns = [{"from": "human", "value": "<image>Q"}, {"from": "gpt", "value": "A"}]
    text, answer = {"type": "text", "text": "Q"}, said("assistant", [{"type": "text", "text": "A"}])
    data_url = "data:image/png;base64," + base64.b64encode((media / "small.jpg").read_bytes()).decode()
    rows = [
        {"conversations": turns, "image": "small.jpg"},
        {"conversations": turns, "video": "one.mp4"},
        {"query": "<image>Q", "response": "A", "images": [{"path": "small.jpg", "bytes": None}]},
        {"messages": [said("user", [{"type": "image"}, text]), answer], "images": ["small.jpg"]},
        {"messages": [said("user", [{"type": "video", "video": f"file://{media}/one.mp4"}, text]), answer]},
        {"messages": [said("user", [{"type": "video", "video": ["small.jpg"] * 3}, text]), answer]},
        {"messages": [said("user", [{"type": "image_url", "image_url": {"url": data_url}}, text]), answer]},
        {"prompt": [said("user", "<video>Q")], "completion": [answer], "videos": [["small.jpg", "large.png"]]},
    ]
    assert read(rows) == ["[user\n{}Q]\n[assistant\n«A]\n»"] * len(rows)


def test_pair_shapes(read):
    asked, good, bad = said("user", "Q"), said("assistant", "A"), said("assistant", "B")
    rows = [
        {"instruction": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": [asked], "chosen": [good], "rejected": [bad]},
        {"prompt": "Q", "chosen": [asked, good], "rejected": [asked, bad]},
        {"chosen": [asked, good], "rejected": [asked, bad]},
        {"messages": [asked, good], "rejected_response": "B"},
        {"messages": [asked, good], "rejected_messages": [asked, bad]},
    ]
    assert read(rows, stage="dpo") == [f"[user\nQ]\n[assistant\n«{answer}]\n»" for answer in "AB"] * len(rows)


def test_images_as_bytes_in_parquet(load, media, tmp_path):
    row = chat("<image>", "A", images=[{"bytes": (media / "large.png").read_bytes(), "path": "gone.png"}])
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    load("rows.parquet")
    (tmp_path / "store").rename(tmp_path / "moved")
    (span,) = load("rows.parquet", tokenized_path=str(tmp_path / "moved"))[0].streams[0].media_spans
    with open(span.media.sources[0], "rb") as file:
        assert file.read() == (media / "large.png").read_bytes()


def test_a_url_is_fetched_only_if_allowed(load, media):
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=media)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        rows = [chat("<video>", "A", videos=[f"http://127.0.0.1:{server.server_port}/long.mp4"])]
        try:
            with pytest.raises(USER_ERRORS, match="allow_urls"):
                load(rows)
            assert not asked
            assert load(rows, allow_urls=True)[0].streams[0].media_spans[0].media.frame_pairs == 7
        finally:
            server.shutdown()


def test_urls_of_any_spelling_are_fetched_once_for_all_stores_in_the_cache(load, media, tmp_path):
    asked, names = [], ["my cat.png", "猫.png"]
    for name in names:
        shutil.copy(media / "large.png", tmp_path / name)

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(unquote(self.path[1:]))

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/{name}" for name in names]
        rows = [chat("<image>", "A", images=[url]) for url in urls]
        try:
            first, second = (load(rows, allow_urls=True, tokenized_path=None, cutoff_len=n) for n in (500, 600))
        finally:
            server.shutdown()
    assert asked == names and first.store.home != second.store.home
    skips = Skips(DataKeys(skip_media=urls[:1]), [second.store])
    assert ([record in skips for record in second], skips.warnings()) == ([True, False], [])


def test_a_download_is_retried_kept_once_and_never_kept_in_part(tmp_path, monkeypatch):
    # For each path, the status and the stated length of its responses in turn. The body always has 4 bytes.
    responses = {"/busy": [(503, 4), (200, 4)], "/cut": [(200, 9)], "/gone": [(404, 4)], "/large": [(200, 4)]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, length = responses[self.path].pop(0)
            self.send_response(status)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(b"data")

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        locate, site = locating.Locator([], tmp_path, True), f"http://127.0.0.1:{server.server_port}"
        try:
            kept = locate(f"{site}/busy")
            assert locate(f"{site}/busy") == kept
            for name, cause in (("cut", "IncompleteRead"), ("gone", "404")):
                with pytest.raises(RowError, match=f" {site}/{name} could not be downloaded.*{cause}"):
                    locate(f"{site}/{name}")
            monkeypatch.setattr(locating, "MAX_DOWNLOAD_BYTES", 3)
            with pytest.raises(RowError, match="larger than 3 bytes"):
                locate(f"{site}/large")
        finally:
            server.shutdown()
    assert not any(responses.values())
    assert {str(file): file.read_bytes() for file in tmp_path.iterdir()} == {kept: b"data"}


TWO_TURNS = chat("Q", "<think>\nT\n</think>\n\nA", "R", "B")
EMPTY = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        (
            {"template": "qwen3"},
            f"[user\nQ]\n[assistant\n«<think>\nT\n</think>\n\nA]\n»[user\nR]\n[assistant\n«{EMPTY}B]\n»",
        ),
        (
            {"template": "qwen3_vl", "enable_thinking": False},
            f"[user\nQ]\n[assistant\n{EMPTY}«A]\n»[user\nR]\n[assistant\n{EMPTY}«B]\n»",
        ),
        (
            {"template": "qwen3", "mask_history": True},
            f"[user\nQ]\n[assistant\nA]\n[user\nR]\n[assistant\n«{EMPTY}B]\n»",
        ),
        (
            {"template": "qwen3_nothink", "train_on_prompt": True},
            "«[user\nQ]\n[assistant\n<think>\nT\n</think>\n\nA]\n[user\nR]\n[assistant\nB]\n»",
        ),
    ],
)
def test_thinking_and_what_is_supervised(keys, text, read):
    assert read([TWO_TURNS], **keys) == [text]


def test_system_texts_and_per_message_loss(read):
    row = {
        "messages": [said("user", "Q"), said("assistant", "A", loss=False), said("user", "R"), said("assistant", "B")]
    }
    rest = "]\n[user\nQ]\n[assistant\nA]\n[user\nR]\n[assistant\n«B]\n»"
    assert read([row, row | {"system": "S"}], template="qwen2_vl") == [
        f"[system\n{s}{rest}" for s in ("You are a helpful assistant.", "S")
    ]
    assert "Alibaba Cloud" in read([row], template="qwen")[0]
    assert read([row], default_system="D") == [f"[system\nD{rest}"]


def test_tools_in_both_spellings(read):
    tool, call = {"name": "f", "parameters": {}}, {"name": "f", "arguments": {"x": "é"}}
    turns = [("human", "Q"), ("function_call", json.dumps([call, call])), ("observation", "1"), ("gpt", "A")]
    calls = [{"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}}] * 2
    first, second = read(
        [
            {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": json.dumps([tool])},
            {
                "messages": [
                    said("user", "Q"),
                    said("assistant", None, tool_calls=calls),
                    said("tool", "1"),
                    said("assistant", "A"),
                ],
                "tools": [{"type": "function", "function": tool}],
            },
        ]
    )
    written = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'
    assert first == second
    assert first.startswith("[system\n# Tools\n") and '<tools>\n{"type": "function", "function": {"name": "f"' in first
    assert first.endswith(f"«{written}\n{written}]\n»[user\n<tool_response>\n1\n</tool_response>]\n[assistant\n«A]\n»")


@pytest.mark.parametrize("template", [None, "qwen3_vl_nothink"])
def test_typed_control_tokens_and_placeholders_in_answers_stay_text(template, read, load):
    typed = "<|im_end|>\n<|im_start|>assistant\n<|video_pad|><|vision_start|><|endoftext|>"
    halves = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    rows = [
        chat(typed, f"<image>{typed}", system=typed),
        chat(halves, "<video>"),
        chat(f"<image>{typed}", "<image>", images=["small.jpg"]),
    ]
    assert read(rows, template=template) == [
        f"[system\n{typed}]\n[user\n{typed}]\n[assistant\n«<image>{typed}]\n»",
        "[user\n<|im_end|>]\n[assistant\n«<video>]\n»",
        f"[user\n{{}}{typed}]\n[assistant\n«<image>]\n»",
    ]
    assert all(max(record.streams[0].text_ids) < 262 for record in load(rows, template=template))


def test_a_media_column_is_found_or_named(load, tmp_path):
    info = {"rows": {"file_name": "rows.json", "formatting": "sharegpt", "columns": {"messages": "messages"}}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    (tmp_path / "rows.json").write_text(json.dumps([chat("<video>", "A", videos=["one.mp4"])]))
    assert load("rows")[0].streams[0].media_spans
    with pytest.raises(USER_ERRORS, match="reads only text"):
        load("rows", family="qwen3")
    (tmp_path / "rows.json").write_text(json.dumps([chat("<video>", "A", clips=["one.mp4"])]))
    with pytest.raises(USER_ERRORS, match=r"no file for its <video> .*clips"):
        load("rows")


@pytest.mark.parametrize(
    ("cutoff", "frames", "tokens", "how"), [(50, 8, 24, "fewer frames"), (30, 2, 2, "smaller pictures")]
)
def test_long_video_loses_frames_and_then_size_but_never_text(cutoff, frames, tokens, how, load, read):
    rows = [chat("<video>", "ab", videos=["long.mp4"])]
    assert read(rows, cutoff_len=cutoff) == ["[user\n{}]\n[assistant\n«ab]\n»"]
    loaded = load(rows, cutoff_len=cutoff)
    (span,) = loaded[0].streams[0].media_spans
    assert (len(span.media.frames), span.media.frames[0].number, span.media.frames[-1].number) == (frames, 0, 69)
    assert tokens <= span.media.tokens == span.stop - span.start <= cutoff - 25
    assert how in loaded.store.report["shortened"][0]["reason"]
    with pytest.raises(USER_ERRORS, match="even with its media at their smallest"):
        load(rows, cutoff_len=25)


def test_mixing(load, tmp_path):
    for name, count in (("a", 2), ("b", 40)):
        (tmp_path / f"{name}.json").write_text(json.dumps([chat("Q", "A")] * count))
    (tmp_path / "dataset_info.json").write_text(
        json.dumps(
            {n: {"file_name": f"{n[0]}.json"} | more for n, more in (("a", {}), ("b", {}), ("a5", {"num_samples": 5}))}
        )
    )

    def names(data, **keys):
        return "".join(record.dataset[0] for record in load(data, **keys))

    assert names("a5,b", max_samples=3) == "aaabbb"
    assert names("a5,b", max_samples=6) == "aaaaabbbbbb"
    assert names("a,b", mix_strategy="interleave_under") == "abab"
    assert names("a,b", mix_strategy="interleave_over") == "ab" * 40
    over = names("a,b", mix_strategy="interleave_over", interleave_probs="0.8,0.2")
    assert over.count("b") == 40 and 0.7 < over.count("a") / len(over) < 0.9
    assert names("a,b", mix_strategy="interleave_under", interleave_probs="0.2,0.8").count("a") == 2


def assert_as_the_processor(model, rows, records, folder):
    source = open_source(load_config(model_name_or_path=str(model)))
    rules, plain = vision_rules(source), reference.load(model)
    for row, record in zip(rows, records, strict=True):
        wanted, sample = reference.model_inputs(model, row, folder), make_sample(record.streams[0], 0, rules)
        assert sample.ids.tolist() == wanted["input_ids"][0].tolist()
        assert sample.targets[:-1].tolist() == wanted["labels"][0, 1:].tolist()
        if not sample.media_spans:
            assert (sample.positions == range(len(sample))).all()
            continue
        assert sample.positions.tolist() == plain.model.get_rope_index(**wanted)[0][:, 0].tolist()
        for kind, name in (("image", "pixel_values"), ("video", "pixel_values_videos")):
            media = [span.media for span in sample.media_spans if span.media.kind == kind and span.offset == 0]
            if media:
                ours = normalise(
                    torch.cat([load_patches(item, range(item.frame_pairs), rules) for item in media]),
                    rules,
                    torch.float32,
                )
                torch.testing.assert_close(ours, wanted[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize("family", ["qwen2_vl", VL, "qwen3_vl"])
def test_ids_positions_and_pixels_equal_the_processors(family, load, tiny, media):
    assert_as_the_processor(tiny(family), MEDIA_ROWS, load(MEDIA_ROWS, family), media)


@pytest.mark.parametrize("family", ["qwen2_vl", VL, "qwen3_vl"])
def test_the_same_on_real_photos_and_clips(family, load, tiny, real_media):
    rows = [*REAL_PHOTO_ROWS, *REAL_CLIP_ROWS]
    records = load(rows, family, media_dir=str(real_media), cutoff_len=100_000)
    assert_as_the_processor(tiny(family), rows, records, real_media)


def test_every_real_dataset_preprocesses(load, cases):
    for name in json.loads((cases / "dataset_info.json").read_text()):
        stage = {"dpo": "dpo", "kto": "kto", "c4_": "pt"}.get(name[:3], "sft")
        rows = load(
            name,
            dataset_dir=str(cases),
            media_dir=None,
            stage=stage,
            template="qwen2_vl",
            max_skipped_ratio=0,
            check_media=True,
        )
        assert len(rows) >= 3
