"""Datasets from a hub. A local folder stands for a repository, which the library `datasets` loads in the same way."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import datasets
import pytest

from mmsp.commands.assembly import make_preprocessor, open_source
from mmsp.config import load_config
from mmsp.errors import USER_ERRORS
from mmsp_processors.formats.catalogue import find_dataset


def rows(text, count):
    return [{"instruction": f"{text}{number}", "output": "A"} for number in range(count)]


@pytest.fixture
def preprocessor(tiny, tmp_path):
    def make(entries, **keys):
        (tmp_path / "dataset_info.json").write_text(json.dumps(entries))
        keys = {"dataset": "hub", "dataset_dir": str(tmp_path), "cache_dir": str(tmp_path / "cache")} | keys
        config = load_config(model_name_or_path=str(tiny("qwen3")), tokenized_path=str(tmp_path / "store"), **keys)
        return make_preprocessor(config, open_source(config))

    return make


@pytest.fixture
def repository(tmp_path):
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository/train-0.jsonl").write_text("\n".join(map(json.dumps, rows("hf", 9))))
    return tmp_path / "repository"


@pytest.fixture
def modelscope(monkeypatch):
    """The arguments of each call to a stand-in for the package."""
    calls = []

    class MsDataset:
        @staticmethod
        def load(name, **options):
            calls.append({"name": name} | options)
            whole = datasets.Dataset.from_list(rows("ms", 5))
            return whole.to_iterable_dataset() if options["use_streaming"] else MsDataset()

        def to_hf_dataset(self):
            return datasets.Dataset.from_list(rows("ms", 5))

    monkeypatch.setitem(sys.modules, "modelscope", SimpleNamespace(MsDataset=MsDataset))
    return calls


def test_downloads_go_to_cache_dir(preprocessor, repository, tmp_path):
    store = preprocessor({"hub": {"hf_hub_url": str(repository)}}).stores(True, None, None)[0]
    assert (len(store), store.report["notices"]) == (9, [])
    assert list((tmp_path / "cache").rglob("*.arrow"))


@pytest.mark.parametrize(
    ("variable", "other", "first"),
    [("1", "hf_hub_url", "ms0"), ("0", "hf_hub_url", "hf0"), ("", "file_name", "hf0"), ("", "folder", "ms0")],
)
def test_modelscope_is_read_if_asked_for_or_alone(
    variable, other, first, preprocessor, repository, modelscope, monkeypatch
):
    monkeypatch.setenv("USE_MODELSCOPE_HUB", variable)
    dataset = preprocessor({"hub": {"ms_hub_url": "a/b", other: str(repository)}}).dataset("hub")
    assert first in str(next(dataset.rows()))
    assert ("ms_hub_url" in dataset.stamp()[0]) == (first == "ms0")  # Earlier stores were stamped without it.


def test_modelscope_gets_the_entrys_options(preprocessor, modelscope, tmp_path, monkeypatch):
    made = preprocessor({"hub": {"ms_hub_url": "a/b", "subset": "en", "split": "test", "folder": "f"}})
    assert list(replace(made, streamed_rows=2).dataset("hub").rows()) == rows("ms", 2)
    stated = {"name": "a/b", "subset_name": "en", "split": "test", "data_dir": "f"}
    assert modelscope == [stated | {"cache_dir": str(tmp_path / "cache"), "use_streaming": True}]
    monkeypatch.setitem(sys.modules, "modelscope", None)
    with pytest.raises(USER_ERRORS, match=r"a/b from ModelScope.*pip install"):
        made.stores(True, None, None)


def test_online_names_are_repositories(repository):
    assert list(find_dataset(str(repository), Path("ONLINE"), streamed_rows=2).rows()) == rows("hf", 2)


@pytest.mark.parametrize(
    ("keys", "count"),
    [({}, 6), ({"val_size": 0.25}, 8), ({"val_size": 1}, 7), ({"max_samples": 3}, 3), ({"streaming": False}, 9)],
)
def test_streaming_reads_what_the_steps_need(keys, count, preprocessor, repository):
    keys = {"streaming": True, "max_steps": 3, "global_batch_size": 2} | keys
    assert len(preprocessor({"hub": {"hf_hub_url": str(repository)}}, **keys).stores(True, None, None)[0]) == count


def test_a_stream_is_read_no_further_than_is_asked(preprocessor, repository, tmp_path, monkeypatch):
    (tmp_path / "local.json").write_text(json.dumps(rows("local", 7)))
    (tmp_path / "held").mkdir()
    (tmp_path / "held/train.json").write_text(json.dumps(rows("held", 6)))
    (repository / "train-1.jsonl").write_text("This file would stop whoever reads it.")
    entries = {"hub": {"hf_hub_url": str(repository), "num_samples": 2}, "held": {"hf_hub_url": str(tmp_path / "held")}}
    made = preprocessor(entries, dataset="hub,local.json", eval_dataset="held")

    def opened(count, earlier=None):
        return replace(made, streamed_rows=count).stores(True, tmp_path, earlier)

    store, _, sizes = opened(4)
    assert [len(store.numbers(name)) for name in ("hub", "local.json", "held")] == [4, 7, 6]
    assert not sizes and "num_samples is not followed" in store.report["notices"][0]
    assert len(opened(5, {"store": {"build": store.manifest["build"]}})[0].numbers("hub")) == 4
    assert len(opened(5)[0].numbers("hub")) == 5
    with pytest.raises(USER_ERRORS, match=r"Cannot load the dataset .*repository from the Hugging Face Hub"):
        opened(10)
