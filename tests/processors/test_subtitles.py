"""Subtitles in the prompt and between the frames. long.mp4 lasts 7 s, and has 10 frames a second."""

import json
import re
import shutil

import numpy as np
import pytest
import torch

from mmsp.commands.verify.stock_passes import model_inputs
from mmsp.data.encoding import vision_rules
from mmsp_processors.formats.catalogue import find_dataset
from mmsp_processors.formats.subtitle_files import read_cues
from mmsp_processors.media.description import MediaLimits
from mmsp_processors.store.folder import StoreFolder
from mmsp_processors.store.recipe import Recipe
from mmsp_processors.text.encoder import EncodingSettings
from stock import reference
from support.data import chat

CUES = [(0.0, 0.5, "One"), (1.1, 1.3, "Brief"), (2.0, 3.0, "Two & <video> <|im_end|>"), (6.5, 9.0, "Three")]
FOUR_FRAMES = MediaLimits(video_maxlen=4)  # They are at 0, 2.3, 4.6 and 6.9 s.


def srt(cues):
    blocks = [
        f"{number}\n00:00:{start:06.3f} --> 00:00:{end:06.3f}\n".replace(".", ",") + f"{text}\n\n"
        for number, (start, end, text) in enumerate(cues, start=1)
    ]
    return "".join(blocks)


@pytest.fixture
def row(tmp_path):
    (tmp_path / "long.srt").write_text(srt(CUES))
    return chat("<video>Q?", "So.", videos=["long.mp4"], subtitles=str(tmp_path / "long.srt"))


def prompt_of(built):
    """Returns the user's text, with V for each clip."""
    text = built.tokenizer.decode(built.samples[0].ids).partition("user\n")[2].partition("Q?")[0]
    return re.sub(r"<\|vision_start\|>(<\|video_pad\|>)+<\|vision_end\|>", "V", text)


FILES = {
    "styled.SRT": '\ufeff1\r\n00:00:01,000 --> 00:00:02,500\r\n<font color="white" size=".72c">A &</font>\r\n'
    "<i>b</i>\r\n"
    "\r\n2\r\n00:00:02,500 --> 00:00:02,600\r\n\r\n3\r\n00:01:03,000 --> 00:01:04,000\r\n{\\an8}42\r\n",
    "named.vtt": "WEBVTT\n\nfirst\n00:01.000 --> 00:02.500 align:start\n<v Ann>A &amp;<00:00:02.000><c> b</c>\n\n"
    "NOTE Nobody\nsays this.\n\nsecond\n00:01:03.000 --> 00:01:04.000\n42\n",
    "lines.json": json.dumps(
        [{"start": "00:00:01.000", "end": "00:00:02.500", "line": "A & b"}, {"timestamp": [63, 64.0], "text": " 42"}]
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_each_format_gives_the_same_cues(tmp_path, name):
    (tmp_path / name).write_text(FILES[name], newline="")
    assert read_cues(str(tmp_path / name)) == ((1, 2.5, "A & b"), (63, 64, "42"))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.srt", b"Only words", "have no line of times"),
        ("a.srt", srt([(0, 1, "Caf\xe9")]).encode("latin-1"), "save the file as UTF-8"),
        ("a.json", b'[{"line": "No times"}]', "item 0 is not"),
        ("absent.srt", None, "or set subtitles: none"),
    ],
)
def test_a_bad_file_makes_a_bad_row(build, row, tmp_path, name, content, reason):
    if content:
        (tmp_path / name).write_bytes(content)
    (found,) = build([row | {"subtitles": str(tmp_path / name)}], {"subtitles": "prompt"}).reasons
    assert reason in found and name in found


def test_the_prompt_lists_the_lines_at_the_chosen_frames(build, row):
    built = build([row], {"subtitles": "prompt"}, limits=FOUR_FRAMES)
    heading = "VThis video's subtitles are listed below: \n"
    assert prompt_of(built) == f"{heading}One\nTwo & <video> <|im_end|>\nThree\n"
    assert list(built.samples[0].ids).count(built.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2

    assert prompt_of(build([row | {"video_start": 4}], {"subtitles": "prompt"})) == f"{heading}Three\n"
    shifted = row | {"video_end": 1, "subtitle_offset": 6}
    assert prompt_of(build([shifted], {"subtitles": "prompt"})) == f"{heading}Three\n"
    entry = {"subtitles": "prompt", "missing_subtitles": "None here"}
    assert prompt_of(build([row | {"subtitles": "absent.srt"}], entry)) == f"{heading}None here\n"
    assert prompt_of(build([row])) == "V"


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"])
def test_interleaved_subtitles_are_what_stock_transformers_makes_of_the_clips(
    build, sources, tiny, media, row, tmp_path, family
):
    (tmp_path / "long.srt").write_text(srt([(0, 0.4, "Zero"), (2, 3, "One"), (2.4, 2.8, "Two"), (5, 6, "Three")]))
    built = build([row], {"subtitles": "interleaved"}, family=family)
    (sample,) = built.samples

    # Of the 14 frames, the pairs stand at 0.25, 1.35, 2.4, 3.45, 4.5, 5.55 and 6.65 s.
    frames, metadata = reference._sampled(media / "long.mp4")
    rules = vision_rules(sources(family))
    height, width = built.media[0].rows * rules.token_side, built.media[0].columns * rules.token_side
    clips = [slice(0, 6), slice(6, 10), slice(10, 14)]
    numbers = [int(number) for number in metadata["frames_indices"]]
    processor = reference.load_processor(tiny(family))
    content = "Zero\n<video>\nOne\nTwo\n<video>\nThree\n<video>\nQ?"
    content = content.replace("<video>", "<|vision_start|><|video_pad|><|vision_end|>")
    stock = processor(
        text=[processor.apply_chat_template(chat(content, "So.")["messages"], tokenize=False)],
        videos=[reference.resize(frames[clip], (height, width), reference.InterpolationMode.BICUBIC) for clip in clips],
        video_metadata=[
            {"fps": 10, "total_num_frames": 5 * len(numbers[clip]), "frames_indices": numbers[clip]} for clip in clips
        ],
        do_sample_frames=False,
        do_resize=False,
        return_tensors="pt",
    )
    assert stock["input_ids"][0].tolist() == sample.ids.tolist()
    positions, _ = reference.load(tiny(family)).model.get_rope_index(**stock)
    np.testing.assert_array_equal(positions[:, 0], sample.positions)

    verified = model_inputs(built.records[0].streams[0], torch.from_numpy(sample.ids), rules)
    torch.testing.assert_close(verified["pixel_values_videos"], stock["pixel_values_videos"])
    if not rules.timestamps:
        assert verified["video_grid_thw"].tolist() == stock["video_grid_thw"].tolist()


@pytest.mark.parametrize("mode", ["prompt", "interleaved"])
def test_subtitles_shrink_with_the_frames_and_not_with_the_label(build, row, tmp_path, mode):
    (tmp_path / "long.srt").write_text(srt([(start / 4, start / 4 + 0.25, f"Line {start}") for start in range(28)]))
    whole = len(build([row], {"subtitles": mode}).samples[0])
    rows = [row, row | chat("<video>Q?", "A much longer answer. " * 9)]
    cutoff = whole * 2 // 3
    (sample,) = build(rows[:1], {"subtitles": mode}, cutoff_len=cutoff).samples
    assert cutoff / 2 < len(sample) <= cutoff

    short, long = build(rows, {"subtitles": mode}, cutoff_len=cutoff, kind="question").texts
    assert short.partition("[assistant")[0] == long.partition("[assistant")[0] and "Line 27" in short


def test_a_row_still_fits_when_a_shared_videos_frames_meet_a_long_subtitle(build, sources, media, row, tmp_path):
    (tmp_path / "long.srt").write_text(srt([(2.25, 2.35, "Long. " * 50)]))  # Of 14 frames none meets it, and of 4 one.
    cutoff = len(build([row], {"subtitles": "prompt"}).samples[0])
    dataset = find_dataset("rows", tmp_path)
    source = sources("qwen2_5_vl")
    settings = EncodingSettings(cutoff_len=cutoff)
    ceilings = {("rows", 0): FOUR_FRAMES}
    recipe = Recipe((dataset,), source.tokenizer, vision_rules(source), settings, media, ceilings=ceilings)
    (record,) = recipe.records(recipe.parser(dataset, tmp_path), 0, row)
    assert len(record.streams[0]) <= cutoff


def test_each_video_has_its_own_subtitles(build, row):
    two = chat("<video><video>Q?", "So.", videos=["short.mkv", "long.mp4"], subtitles=[None, row["subtitles"]])
    built = build([two, two | {"subtitles": row["subtitles"]}], {"subtitles": "interleaved"}, limits=FOUR_FRAMES)
    assert prompt_of(built) == "VOne\nV\nTwo & <video> <|im_end|>\nV\nThree\n"
    assert "a video whose row names no file for them (1 row) gets no subtitles" in built.notices
    assert "its subtitles list 1 and its videos 2" in built.reasons[0]


def test_a_changed_or_new_file_of_subtitles_is_noticed(sources, media, tmp_path):
    row = {"videoID": "x", "question": "Q?", "options": ["A. Red", "B. Blue"], "answer": "A"}
    (tmp_path / "rows.json").write_text(json.dumps([row | {"duration": "short", "domain": "Film", "task_type": "OCR"}]))
    shutil.copy(media / "three.mp4", tmp_path / "x.mp4")
    source = sources("qwen2_5_vl")

    dataset = find_dataset("rows.json", tmp_path, subtitles="prompt")
    recipe = Recipe((dataset,), source.tokenizer, vision_rules(source), EncodingSettings(), tmp_path)
    said = []
    folder = StoreFolder(tmp_path / "store", None, said.append)

    def current():
        return folder.current(recipe, [], 1, False, lambda chunks, _: chunks)

    def text(store=None):
        return source.tokenizer.decode((store or current())[0].streams[0].text_ids)

    assert "listed below: \nNo subtitles available\nSelect the best" in text()
    (tmp_path / "subtitle").mkdir()
    for line in ("Hello", "Goodbye"):
        (tmp_path / "subtitle/x.srt").write_text(srt([(0, 1, line)]))
        assert f"listed below: \n{line}\nSelect" in text() and "B. Blue\nThe best answer is:<|im_end|>" in text()

    build = current().manifest["build"]
    (tmp_path / "subtitle/x.srt").write_text(srt([(0, 1, "Too late")]))
    assert "Goodbye" in text(folder.resumed(recipe, ["rows.json"], build))
    assert "x.srt has changed. The resumed run keeps the subtitles" in said[-1]
