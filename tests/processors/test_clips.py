"""Time ranges, frame rates and sizes of a row or its dataset, against qwen-vl-utils and the stock processor."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from qwen_vl_utils import vision_process

from mmsp.commands.assembly import load_rows, open_source
from mmsp.config import load_config
from mmsp.data.encoding import vision_rules
from mmsp_processors.media import description, video_decoding
from mmsp_processors.media.pixels import decode_frame_pairs
from mmsp_processors.media.synthetic import write_video
from mmsp_processors.samples.prefix_tree import merge
from stock import reference
from support.data import chat, pictures

LIMITS = {"min_pixels": 16 * 16, "max_pixels": 256 * 256}  # mmsp's defaults.


def clip(path="long.mp4", **fields):
    return chat("<video>Q", "A", videos=[{"path": path} | fields])


def numbers(built):
    assert not built.reasons
    return [[frame.number for frame in media.frames] for media in built.media]


@pytest.fixture
def fetch(monkeypatch):
    """qwen-vl-utils' own `fetch_video`, with PyAV's frames behind the interface of decord."""

    class Reader:
        def __init__(self, path):
            self.frames, self.rate = reference.all_frames(path)

        def __len__(self):
            return len(self.frames)

        def get_avg_fps(self):
            return self.rate

        def get_batch(self, chosen):
            return SimpleNamespace(asnumpy=lambda: np.stack(self.frames)[chosen])

    monkeypatch.setitem(sys.modules, "decord", SimpleNamespace(VideoReader=Reader))
    monkeypatch.setattr(vision_process, "get_video_reader_backend", lambda: "decord")
    return lambda part, patch: vision_process.fetch_video(LIMITS | part, patch, return_video_metadata=True)


PARTS = [
    {"video_start": 2, "video_end": 4},
    {"video_start": 1.25, "fps": 3},
    {"video_end": 3.33, "nframes": 7},
    {"video_start": 6.7, "video_end": 7.5},
    {"fps": 0.5, "min_frames": 9},
    {"fps": 50, "max_frames": 11, "max_pixels": 2100},
    {"nframes": 4, "min_pixels": 20_000},
    {"nframes": 8, "total_pixels": 9000},
    {"nframes": 2, "resized_height": 100, "resized_width": 300},
]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_vl"])
def test_frames_times_and_tokens_are_those_of_inference(family, build, fetch, sources, tiny, media):
    parts = [{"type": "video", "video": str(media / "long.mp4")} | part for part in PARTS]
    rows = [chat([part, {"type": "text", "text": "Q"}], "A") for part in parts]
    built, rules = build(rows, family=family), vision_rules(sources(family))
    processor, model = reference.load_processor(tiny(family)), reference.load(tiny(family))
    text = processor.apply_chat_template(rows[0]["messages"], tokenize=False)
    assert not built.notices
    for part, item, sample in zip(parts, built.media, built.samples, strict=True):
        frames, metadata = fetch(part, rules.patch_size)
        assert [frame.number for frame in item.frames] == metadata["frames_indices"], part
        ours = torch.cat(list(decode_frame_pairs(item, range(item.frame_pairs), rules)))
        assert ours.shape == frames.shape, part
        given = {"do_resize": False, "do_sample_frames": False, "video_metadata": [metadata]}
        wanted = processor(text=[text], videos=[frames], videos_kwargs=given, return_tensors="pt")
        assert sample.ids.tolist() == wanted["input_ids"][0].tolist(), part
        assert sample.positions.tolist() == model.model.get_rope_index(**wanted)[0][:, 0].tolist(), part


def test_a_repeated_last_frame_of_a_list_has_the_time_that_qwen_vl_utils_gives_it(build, fetch, tiny, media):
    part = {"type": "video", "video": [str(media / "large.png")] * 7, "sample_fps": 0.5}
    processor = reference.load_processor(tiny("qwen3_vl"))
    metadata = fetch(part, 16)[1]
    times = processor._calculate_timestamps(metadata["frames_indices"], metadata["fps"])
    (text,) = build([chat([part], "A")], family="qwen3_vl").texts
    assert times == [1, 5, 9, 13] == [float(piece.rpartition("<")[2]) for piece in text.split(" seconds>")[:-1]]


def test_every_spelling_gives_the_same_clip(build, tmp_path):
    bounds, plain = {"video_start": 2, "video_end": 4}, chat("<video>Q", "A", videos=["long.mp4"])
    rows = [
        clip(start=2, end=4),
        clip(start_time="2", end_time=4.0, fps=None, nframes=float("nan")),
        plain | bounds,
        chat("<video>Q", "A", videos=[{"video": "long.mp4"} | bounds]),
        chat([{"type": "video"} | bounds, "Q"], "A", videos=["long.mp4"]),
        chat([{"type": "video_url", "video_url": {"url": "long.mp4"} | bounds}, "Q"], "A"),
    ]
    (tmp_path / "sheet.csv").write_text("query,response,video,From,To\n<video>Q,A,long.mp4,2,4\n")
    for built in (
        build(rows),
        build([plain], bounds),
        build("sheet.csv", {"columns": dict(zip(bounds, ("From", "To"), strict=True))}),
    ):
        assert numbers(built) == [[20, 27, 33, 40]] * len(built.records)
        assert not built.notices


def test_the_nearest_statement_holds(build):
    entry = {"nframes": 6, "video_max_pixels": 800, "image_max_pixels": 3200}
    rows = [
        clip(),
        clip() | {"fps": 4},
        clip(nframes=2) | {"nframes": 10},
        clip(min_pixels=4000) | {"video_maxlen": 4},
        chat("<image>", "A", images=["large.png"]),
        chat("<image>", "A", images=["large.png"], max_pixels=10**6),
    ]
    built = build(rows, entry)
    shapes = [(len(media.frames), media.frame_pair_tokens) for media in built.media]
    assert shapes == [(6, 1), (28, 1), (2, 1), (4, 2), (0, 2), (0, 30)]
    assert "the columns fps (1 row) and nframes (1 row) are followed" in built.notices


def test_a_row_may_ask_for_more_than_the_config_but_not_than_cutoff_len(build):
    limits, rows = description.MediaLimits(video_maxlen=4), [clip(start=1, end=5, nframes=40)]
    assert len(numbers(build(rows, limits=limits))[0]) == 40
    built = build(rows, limits=limits, cutoff_len=50)
    assert numbers(built) == [[10, 16, 21, 27, 33, 39, 44, 50]]
    assert "fewer frames" in built.report["shortened"][0]["reason"] and not built.notices
    built = build([clip(resized_height=560, resized_width=560)], cutoff_len=50)
    assert (built.media[0].tokens, built.report["shortened"][0]["reason"][:7]) == (25, "smaller")


def test_a_range_of_a_variable_rate_is_taken_by_time(build, tmp_path):
    path = write_video(tmp_path / "screen.mp4", pictures(78), rate=30, ticks=[*range(60), *range(60, 600, 30)])
    built = build([clip(str(path), start=1, end=4), clip(str(path), start=19.2, nframes=2), clip(str(path), start=20)])
    assert [[frame.number for frame in media.frames] for media in built.media] == [[30, 48, 60, 60, 61, 62], [77, 77]]
    assert [media.seconds_per_unit for media in built.media] == pytest.approx([1, 0.8], abs=1e-3)
    assert "no two frames from 20 s" in built.reasons[0]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (clip(start=9), "long.mp4 has no two frames from 9 s to its end; it is 7.0 s long"),
        (clip(start=4, end=2), "no two frames from 4 s to 2 s"),
        (clip(end=-1), "its end is -1, and must be a number of seconds"),
        (clip(start="1:30"), "its start is 1:30"),
        (clip(start=1, video_start=2), "its start and its video_start differ"),
        (clip() | {"fps": 0}, "its fps is 0, and must be a number above 0"),
        (clip(nframes=2.5), "whole number of at least 2"),
        (clip(min_pixels=9, max_pixels=8), "its min_pixels, 9, is above its max_pixels, 8"),
        (clip(resized_width=28), "give both"),
        (clip(["small.jpg"] * 4, start=1), "list only the range's frames"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_option_that_cannot_be_followed_makes_a_bad_row(row, named, build):
    (reason,) = build([row]).reasons
    assert named in reason


def test_an_option_that_is_followed_in_part_is_reported(build):
    built = build([clip(start=5, end=5000), clip("three.mp4", nframes=8), clip(fps=1, nframes=2)])
    assert numbers(built) == [[50, 56, 63, 69], [0, 1, 2, 2], [0, 69]]
    assert all(words in built.notices for words in ("too long (1 row)", "than nframes (1 row)", "fps (1 row) is not"))


def test_only_the_range_is_decoded_and_the_file_is_probed_once(build, sources, media, monkeypatch):
    probed, seen, probe, decoded = [], [], description.probe_video, video_decoding._decoded
    monkeypatch.setattr(description, "probe_video", lambda path: probed.append(path) or probe(path))
    monkeypatch.setattr(video_decoding, "_decoded", lambda *given: (seen.append(f.time) or f for f in decoded(*given)))
    item = build([clip(start=4, end=5), clip(start=1)]).media[0]
    ours = list(video_decoding.decode_video(item.sources[0], item.frames, 60))
    assert np.array_equal(ours, np.stack(reference.all_frames(media / "long.mp4")[0])[[40, 43, 47, 50]])
    assert len(probed) == 1 and 4 - 1.2 < min(seen) <= max(seen) <= 5.4  # A keyframe comes every 1.2 s.


def test_rows_share_a_range_and_are_held_out_by_their_file(build, tiny, media, tmp_path):
    rows = [clip(start=1, end=3), clip(video_start=1.0, video_end=3), clip(start=2, end=4), clip("short.mkv")]
    built = build(rows)
    for keys in ([record.prefix_key for record in built.records], [item.key for item in built.media]):
        assert keys[0] == keys[1] != keys[2]
    same, other = (merge([built.samples[0], built.samples[n]]).media_spans for n in (1, 2))
    assert (len(same), len(other)) == (1, 2)
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    keys = {"dataset": str(tmp_path / "rows.json"), "media_dir": str(media), "val_size": 1, "val_by_media": True}
    for seed in range(4):
        config = load_config(model_name_or_path=str(tiny("qwen2_5_vl")), seed=seed, **keys)
        assert sorted(sorted(part.numbers) for part in load_rows(config, open_source(config))) == [[0, 1, 2], [3]]
