"""The preprocessing command and its store."""

import base64
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from mmsp import preprocess
from mmsp.commands.assembly import load_rows, make_preprocessor, open_source
from mmsp.config import load_config
from mmsp.errors import USER_ERRORS
from mmsp_processors.store.folder import StoreFolder
from mmsp_processors.store.reading import Store
from mmsp_processors.store.recipe import Recipe
from mmsp_processors.text.encoder import EncodingSettings
from support import watchers
from support.data import MEDIA_ROWS, TEXT_ROWS, chat
from support.runs import command, flags, train

BAD_ROWS = {
    "does not exist": chat("<image>", "A", images=["absent.png"]),
    "cannot be read": chat("<image>", "A", images=["long.mp4"]),
    "2 <image> placeholders and 1": chat("<image><image>", "A", images=["small.jpg"]),
    "out of order": {"messages": chat("Q", "A")["messages"][::-1] + chat("Q", "A")["messages"]},
    "does not end with an answer": chat("Q"),
    "not an object": 7,
    "audio": chat("Q", "A", audios=["a.wav"]),
}


@pytest.fixture
def keys(tiny, media, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(MEDIA_ROWS))
    folders = {
        "model_name_or_path": shutil.copytree(tiny("qwen2_5_vl"), tmp_path / "model"),
        "media_dir": shutil.copytree(media, tmp_path / "media"),
    }
    return {
        key: str(path)
        for key, path in (folders | {"dataset": tmp_path / "rows.json", "tokenized_path": tmp_path / "store"}).items()
    }


def rows_of(keys, **more):
    config = load_config(**keys | more)
    return load_rows(config, open_source(config))[0]


@pytest.mark.ranks
def test_the_command_reports_on_screen_and_in_files(keys, tmp_path):
    rows = [*MEDIA_ROWS, *BAD_ROWS.values(), *[chat(f"Row {number}", "A") for number in range(500)]]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    done = command(
        "-m", "mmsp.preprocess", *flags(keys), "max_skipped_ratio=0.02", "cutoff_len=220", "preprocessing_num_workers=2"
    )
    assert done.returncode == 0, done.stderr
    assert "504 kept, of which 1 shortened; 7 skipped" in done.stdout
    report = json.loads((tmp_path / "store/report.json").read_text())
    stored = rows_of(keys, max_skipped_ratio=1, cutoff_len=220)
    assert [record.row for record in stored] == [*range(4), *range(11, 511)]
    assert report["tokens"] == sum(report["tokens_by_kind"].values()) == stored.lengths.sum()
    assert report["supervised_tokens"] == sum(record.streams[0].supervised.sum() for record in stored)
    assert sum(entry["count"] for entry in report["histogram"]) == report["kept"] == 504
    assert report["achieved_fps"]["lowest"] < report["achieved_fps"]["mean"] < 2
    for number, (entry, cause) in enumerate(zip(report["skipped"], BAD_ROWS, strict=True), start=4):
        assert (entry["dataset"], entry["row"]) == (keys["dataset"], number) and cause in entry["reason"]
    assert (tmp_path / "store/lengths.png").stat().st_size
    assert preprocess.main([*flags(keys), "cutoff_len=220"]) == 2


def test_check_media_finds_what_headers_do_not_show(keys, tmp_path):
    picture = tmp_path / "media/large.png"
    picture.write_bytes(picture.read_bytes()[:2000])
    assert len(rows_of(keys)) == 4
    with pytest.raises(USER_ERRORS, match=r"row 1: .*large\.png"):
        rows_of(keys, check_media=True)


def test_it_is_built_again_exactly_when_something_changed(keys, tmp_path):
    def rebuilt(**more):
        before = (tmp_path / "store/store.json").stat().st_mtime_ns
        rows_of(keys, max_skipped_ratio=1, **more)
        return (tmp_path / "store/store.json").stat().st_mtime_ns != before

    rows_of(keys)
    assert not rebuilt(seed=1, learning_rate=1) and not rebuilt(dataset=None)
    assert rebuilt(overwrite_cache=True) and rebuilt(video_fps=1) and rebuilt()
    for name in ("rows.json", "media/long.mp4", "model/chat_template.jinja"):
        with (tmp_path / name).open("a") as file:
            file.write("\n")
        assert rebuilt() and not rebuilt()
    (tmp_path / "media/large.png").rename(tmp_path / "away.png")
    assert rebuilt()
    (tmp_path / "away.png").rename(tmp_path / "media/large.png")
    assert rebuilt()
    (tmp_path / "store/records.arrow").write_bytes(b"damaged")
    assert rebuilt()


def as_before_revision_1(store):
    manifest = json.loads((store / "store.json").read_text())
    del manifest["revision"]
    (store / "store.json").write_text(json.dumps(manifest | {"build": "old"}))


def test_an_earlier_revision_is_rebuilt_for_a_new_run_or_else_named(keys, tmp_path, capsys):
    rows_of(keys)
    rows_of(keys, dataset=None)
    assert "has since corrected" not in " ".join(capsys.readouterr().err.split())
    as_before_revision_1(tmp_path / "store")
    assert rows_of(keys, dataset=None).store.manifest["build"] == "old"
    assert "has since corrected" in " ".join(capsys.readouterr().err.split())
    config, run = load_config(**keys), tmp_path / "out"
    run.mkdir()

    def resumed():
        return load_rows(config, open_source(config), run, {"store": {"build": "old"}})[0].store.manifest["build"]

    assert resumed() == "old"
    assert rows_of(keys).store.manifest["build"] != "old"
    assert resumed() == "old"


def test_an_interrupted_build_leaves_nothing_that_looks_finished(keys, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Recipe, "process", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert preprocess.main(flags(keys)) == 130
        assert os.listdir(tmp_path / "store") == ["store.lock"]
    assert len(rows_of(keys)) == 4


def test_a_worker_that_dies_is_reported(keys, tmp_path, monkeypatch):
    (tmp_path / "rows.json").write_text(json.dumps(TEXT_ROWS * 200))
    monkeypatch.setattr(Recipe, "process", lambda *_: os._exit(1))
    with pytest.raises(USER_ERRORS, match="A worker died"):
        rows_of(keys, preprocessing_num_workers=2)


def test_other_folders_and_newer_formats_are_left_alone(keys, tmp_path):
    with pytest.raises(USER_ERRORS, match="did not write"):
        rows_of(keys, tokenized_path=keys["media_dir"])
    rows_of(keys)
    (tmp_path / "store/store.json").write_text('{"version": 99}')
    with pytest.raises(USER_ERRORS, match="format version 99"):
        rows_of(keys)


def built_chunks():
    return watchers._calls(Recipe, "process", lambda *_: 1)


@pytest.mark.ranks
def test_training_builds_it_on_one_rank_only(keys, tmp_path):
    result = train(3, keys.pop("model_name_or_path"), tmp_path / "out", watch=built_chunks, **keys)
    assert sorted(map(len, result.watched)) == [0, 0, 1]


def test_evaluation_data_beside_a_store_leaves_the_store_alone(keys, tmp_path):
    (tmp_path / "held_out.json").write_text(json.dumps(TEXT_ROWS))
    rows_of(keys)
    (tmp_path / "rows.json").unlink()
    before = (tmp_path / "store/records.arrow").read_bytes()
    config = load_config(**keys | {"dataset": None, "eval_dataset": str(tmp_path / "held_out.json")})
    training, evaluation = load_rows(config, open_source(config))
    assert (len(training), len(evaluation)) == (4, 3) and (tmp_path / "store/records.arrow").read_bytes() == before


def test_a_store_alone_does_not_train_on_its_evaluation_data(keys, tmp_path):
    (tmp_path / "held_out.json").write_text(json.dumps(TEXT_ROWS))
    rows_of(keys, eval_dataset=str(tmp_path / "held_out.json"))
    config = load_config(**keys | {"dataset": None})
    assert list(map(len, load_rows(config, open_source(config)))) == [4, 3]


def test_a_store_that_could_not_be_built_again_is_kept(keys, tmp_path, capsys):
    rows_of(keys)
    (tmp_path / "rows.json").unlink()
    (tmp_path / "other.json").write_text(json.dumps(TEXT_ROWS))
    assert len(rows_of(keys, dataset=str(tmp_path / "other.json"), overwrite_cache=True)) == 3
    (kept,) = (tmp_path / "store/earlier").iterdir()
    assert str(kept) in capsys.readouterr().err
    (tmp_path / "rows.json").write_text(json.dumps(TEXT_ROWS[:1]))
    assert len(rows_of(keys)) == 1
    (tmp_path / "media/long.mp4").touch()
    assert len(rows_of(keys, dataset=None, tokenized_path=str(kept))) == 4


def test_a_build_and_its_embedded_media_last_as_long_as_a_run_needs_them(keys, media, tmp_path):
    embedded = [base64.b64encode((media / name).read_bytes()).decode() for name in ("small.jpg", "large.png")]
    rows = [chat("<image>", "A", images=[f"data:image;base64,{data}"]) for data in embedded]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    config, run = load_config(**keys), tmp_path / "out"
    live, _ = load_rows(config, open_source(config), run)
    assert len(rows_of(keys, max_samples=1)) == 1
    assert Path(live[1].media[0].sources[0]).read_bytes() == (media / "large.png").read_bytes()
    StoreFolder(tmp_path / "store", run, print).release(())
    rows_of(keys, max_samples=1, overwrite_cache=True)
    assert not os.listdir(tmp_path / "store/earlier") and len(os.listdir(tmp_path / "store/media")) == 1


def test_max_samples_cuts_what_num_samples_drew_from_the_whole_dataset(keys, dataset):
    data = dataset([chat(f"Row {number}", "A") for number in range(100)], num_samples=50)
    drawn = [record.row for record in rows_of(keys, **data, max_samples=10)]
    assert len(drawn) == len(set(drawn)) == 10 and max(drawn) >= 10
    assert len(rows_of(keys, **data)) == len(rows_of(keys, dataset=None)) == 50


def test_the_fingerprint_of_the_settings_is_that_of_the_first_release(keys):
    config = load_config(**keys, group_by_media=True)
    recipe = replace(make_preprocessor(config, open_source(config)).recipe(), settings=EncodingSettings())
    assert recipe.fingerprints()["settings"] == "e70116b9cd2d00d890adf9ba4d2de79a"
    assert "pixel_boxes" not in str(recipe.rules)  # The digest of a run's reference sums holds this text.


def test_a_store_of_format_1_is_kept_when_a_new_run_builds_its_own(keys, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format_1/store", tmp_path / "store")
    before = len(Store(tmp_path / "store"))
    assert len(rows_of(keys)) == 4
    assert len(Store(*(tmp_path / "store/earlier").iterdir())) == before
