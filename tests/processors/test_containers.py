"""A dataset gives the same tokens in every file format, whichever library wrote it."""

import json
import random

import datasets
import pandas as pd
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest

from mmsp_processors.errors import DataError
from mmsp_processors.formats.hub import HubCopy
from support.data import chat

# Many are valid JSON, or look like Python, so that a reader might take them for something other than text.
TEXTS = ["Why?", " 日本語, é\n", "12", "1.50", "true", "[1, 2]", '["a","b"]', '{"a":1}', '[{"n": 1}]', "['x']", "[]"]
NUMBERS = [0, 3, 2.0, 2.5, -7]
ARGUMENTS = {"city": ["Zürich", "a/b"], "days": NUMBERS, "hot": [True, False], "at": [[1, 2], [0.5]]}


class RandomRows:
    """With `mixed`, one field holds values of several types, which only JSON can store."""

    def __init__(self, seed, mixed):
        self.random, self.mixed = random.Random(seed), mixed
        self.pick = self.random.choice

    def some(self, fields):
        return {name: value for name, value in fields.items() if self.random.random() < 0.5}

    def content(self, *parts):
        if self.mixed and not parts and self.pick([True, False]):
            return self.pick(TEXTS)
        return [*parts, {"type": "text", "text": self.pick(TEXTS)}]

    def prompt(self):
        video = {"type": "video", "video": "long.mp4"} | self.some({"fps": self.pick([1, 0.5]), "video_end": 4})
        parts = self.pick([[], [], [video], [{"type": "image", "image": "small.jpg"}]])
        return {"role": "user", "content": self.content(*parts)}

    def answer(self):
        return {"role": "assistant", "content": self.content()} | self.some({"reasoning_content": self.pick(TEXTS)})

    def tool_use(self):
        arguments = self.some({name: self.pick(values) for name, values in ARGUMENTS.items()})
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
        return [self.answer() | {"tool_calls": [call]}, {"role": "tool", "content": [{"type": "text", "text": "1"}]}]

    def columns(self):
        properties = self.some({name: {"type": "string"} for name in ARGUMENTS})
        tools = [{"name": "f", "parameters": {"type": "object", "properties": properties}}]
        return self.some({"tools": tools, "images": ["large.png"], "system": self.pick(TEXTS), "max_pixels": 4000})

    def dialogue(self):
        if self.random.random() < 0.3:
            output = self.pick([3, 2.5, "Yes", "[1, 2]"] if self.mixed else NUMBERS)
            return {"instruction": self.pick(TEXTS), "output": output} | self.some({"history": [["a", "b"]]})
        return {"messages": [self.prompt(), *self.pick([[], self.tool_use()]), self.answer()]} | self.columns()

    def pair(self):
        sides = {side: [self.answer()] for side in ("chosen", "rejected")}
        if self.mixed and self.pick([True, False]):
            return {"prompt": self.pick(TEXTS), "chosen": self.pick(TEXTS), "rejected": self.pick(TEXTS)}
        return {"prompt": [self.prompt()]} | sides | self.columns()

    def verdict(self):
        return {"messages": [self.prompt(), self.answer()], "label": self.pick([True, False])} | self.columns()


def write_everywhere(rows, folder, mixed):
    """Returns the names of the files and folders."""
    folder.mkdir()
    lines = folder / "rows.jsonl"
    lines.write_text("\n".join(map(json.dumps, rows)))
    (folder / "rows.json").write_text(json.dumps(rows, indent=1))
    loaded = datasets.Dataset.from_json(str(lines), cache_dir=str(folder.parent / "cache"))
    loaded.to_parquet(folder / "datasets.parquet")
    loaded.save_to_disk(folder / "saved")
    pd.read_parquet(folder / "datasets.parquet").to_parquet(folder / "datasets_then_pandas.parquet")
    frame = pd.DataFrame(rows, index=range(len(rows), 0, -1), dtype=object).infer_objects()
    frame.to_json(folder / "pandas.jsonl", orient="records", lines=True)
    frame.to_json(folder / "pandas.json")
    (folder / "pandas_nan.json").write_text(json.dumps(frame.to_dict("records")))
    whole = [{name: 2 if value == 2.0 else value for name, value in row.items()} for row in rows]  # A cell is text.
    pd.DataFrame(whole, dtype=object).to_csv(folder / "pandas.csv", index=False)
    names = dict.fromkeys(name for row in rows for name in row)
    cells = {name: pa.array([json.dumps(row.get(name)) for row in rows], pa.json_()) for name in names}
    pq.write_table(pa.table(cells), folder / "json_type.parquet")
    if not mixed:
        table = pa.Table.from_struct_array(pa.array(rows))
        pq.write_table(table, folder / "pyarrow.parquet")
        with pa.ipc.new_file(folder / "pyarrow.arrow", table.schema) as file:
            file.write_table(table)
        frame.to_parquet(folder / "pandas.parquet")
        datasets.Dataset(table).to_json(folder / "padded.jsonl")
    return sorted(f"{folder.name}/{path.name}" for path in folder.iterdir())


def tokens(built):
    assert not built.reasons
    return built.texts, built.supervised, built.media, [record.desirable for record in built.records]


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("kind", "template", "seed"),
    [("dialogue", "qwen3_5", 0), ("dialogue", None, 1), ("pair", None, 2), ("verdict", None, 3)],
)
def test_random_rows_give_the_same_tokens_everywhere(kind, template, seed, mixed, build, tmp_path):
    maker = RandomRows(seed, mixed)
    # A table orders an object's fields as it first meets them, so the first row has them all in the usual order.
    maker.some = dict
    rows = [{"messages": [maker.prompt(), *maker.tool_use(), maker.answer()]} | maker.columns()]
    if kind != "dialogue":
        rows = [getattr(maker, kind)() | maker.columns()]
    del maker.some
    rows += [getattr(maker, kind)() for _ in range(20)]
    settings = {"kind": kind, "template": template, "cutoff_len": 10_000}
    wanted = tokens(build(rows, **settings))
    for name in write_everywhere(rows, tmp_path / "files", mixed):
        if kind == "dialogue" or "padded" not in name:  # Only a dataset with calls shows that it was padded.
            assert tokens(build(name, **settings)) == wanted, name


@pytest.mark.parametrize("streamed_rows", [None, 20])
def test_a_hubs_rows_are_those_that_were_uploaded(streamed_rows, build, tmp_path):
    maker = RandomRows(0, mixed=True)
    rows = [{"messages": [maker.prompt(), maker.answer()]} for _ in range(20)]
    (tmp_path / "hub").mkdir()
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(tmp_path / "hub/train.parquet")
    hub = HubCopy(str(tmp_path / "hub"), False, None, None, "train", str(tmp_path / "cache"), streamed_rows)
    assert list(hub.rows()) == rows


def test_dates_maps_and_lists_of_fields_are_read_as_they_were_written(build, tmp_path):
    days = [{"instruction": "When?", "output": day} for day in ("2024-05-01", "2024-05-02T03:04:05")]
    (tmp_path / "days.jsonl").write_text("\n".join(map(json.dumps, days)))
    pq.write_table(pyarrow.json.read_json(tmp_path / "days.jsonl"), tmp_path / "days.parquet")
    assert build("days.parquet").texts == build(days).texts
    maps = pa.array([chat("Q", "A")["messages"]], pa.list_(pa.map_(pa.string(), pa.string())))
    pq.write_table(pa.table({"messages": maps}), tmp_path / "maps.parquet")
    by_field = {"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}}
    assert build("maps.parquet").texts == build([by_field]).texts == build([chat("Q", "A")]).texts


def test_text_that_is_json_stays_text_and_a_written_null_stays(build, tmp_path):
    rows = [{"instruction": '"Hello"', "output": '{"role": "cook", "n": 2.0}'}, {"instruction": '"Bye"', "output": "1"}]
    pd.DataFrame(rows).to_parquet(tmp_path / "quotes.parquet")
    pd.DataFrame(rows).to_csv(tmp_path / "quotes.csv", index=False)
    assert build("quotes.parquet").texts == build("quotes.csv").texts == build(rows).texts
    call = {"role": "tool_call", "name": "f", "arguments": {"x": None}}
    assert '{"x": null}' in build([{"messages": [*chat("Q")["messages"], call]}]).texts[0]


def test_what_cannot_be_read_back_is_refused_with_advice(build, tmp_path):
    written = datasets.Dataset.from_list([{"prompt": chat("Q", "A", "R")["messages"], "completion": "B"}])
    written.to_csv(tmp_path / "printed.csv")
    assert "save the dataset as JSONL" in build("printed.csv").reasons[0]
    datasets.DatasetDict(train=written).save_to_disk(tmp_path / "splits")
    with pytest.raises(DataError, match=r"Name one of them, such as .*splits/train"):
        build("splits")
