"""From rows to ids, targets and positions."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmsp.data.encoding import vision_rules
from mmsp_models.tiny import make_tokenizer
from mmsp_models.weights.source import Source
from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.formats.locating import Locator
from mmsp_processors.formats.rows import RowParser
from mmsp_processors.media.description import Media, MediaLimits
from mmsp_processors.media.synthetic import write_video
from mmsp_processors.media.video import Frame
from mmsp_processors.samples.rope import highest_position, rope_index
from mmsp_processors.samples.sample import NO_TARGET, make_sample, pack
from mmsp_processors.samples.stream import MediaSpan
from mmsp_processors.text import tokenizer as tokens
from mmsp_processors.text.encoder import Encoder, EncodingSettings
from mmsp_processors.text.tokenizer import Tokenizer
from support.data import TAGS, chat, pictures

SHAREGPT = Dataset(name="rows", file_name="", formatting="sharegpt", columns={"messages": "messages"}, tags=TAGS)


@pytest.fixture(scope="module")
def source(tiny):
    return Source(str(tiny("qwen2_5_vl")))


@pytest.fixture
def sample_of(source, media):
    def make(row, dataset=SHAREGPT, **settings):
        rules = vision_rules(source)
        encoder = Encoder(source.tokenizer, rules, EncodingSettings(**settings))
        conversation = RowParser(dataset, "dialogue", Locator([media], media, False), True).parse(row)
        return make_sample(encoder.encode(conversation, "rows", 0)[0].streams[0], 0, rules)

    return make


WORDS = ["the", " the", "'s", "e", "  ", "\n\n", " \n", ".\n", " ."]


@pytest.fixture(scope="module")
def wordy():
    plain = make_tokenizer(["".join(triple) for triple in product(WORDS, repeat=3)])
    ours = Tokenizer(plain)
    assert ours._by_words
    return plain, ours


def supervised(source, sample):
    return source.tokenizer.decode(sample.targets[sample.targets != NO_TARGET])


@pytest.mark.parametrize(("seconds", "offsets"), [(0.5, [0, 1, 2, 3]), (56.25, [0, 112, 225, 337])])
def test_time_scaled_positions(seconds, offsets):
    video = Media("video", ("clip",), 1, 1, (Frame(0, 0.0),) * 8, seconds)
    assert rope_index(5, [MediaSpan(0, 4, video)], 2)[0].tolist() == [*offsets, offsets[-1] + 1]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(
    parts=st.lists(st.tuples(*[st.integers(0, 5)] * 2, *[st.integers(1, 6)] * 2, st.floats(0.01, 60)), max_size=4),
    after=st.integers(0, 3),
    steps=st.sampled_from([None, 2, 25]),
)
def test_the_highest_position_is_that_of_the_whole_index(parts, after, steps):
    spans, length = [], 1
    for before, frame_pairs, rows, columns, seconds in parts:
        media = Media(
            "video" if frame_pairs else "image", ("a",), rows, columns, (Frame(0, 0.0),) * 2 * frame_pairs, seconds
        )
        spans.append(MediaSpan(length + before, length := length + before + media.tokens, media))
    assert highest_position(length + after, spans, steps) == rope_index(length + after, spans, steps).max()


def test_seconds_per_pair_follow_the_achieved_rate(sample_of, tmp_path):
    clip = write_video(tmp_path / "minute.mp4", pictures(120), rate=2)
    (span,) = sample_of(chat("<video>", "a", videos=[str(clip)]), limits=MediaLimits(video_maxlen=4)).media_spans
    assert span.media.seconds_per_unit == 30
    assert [frame.number for frame in span.media.frames] == [0, 40, 79, 119]


@pytest.mark.parametrize(("name", "frames"), [("one.mp4", [0, 0]), ("three.mp4", [0, 1, 2, 2])])
def test_the_last_frame_fills_a_pair(name, frames, sample_of):
    (span,) = sample_of(chat("<video>", "a", videos=[name])).media_spans
    assert [frame.number for frame in span.media.frames] == frames


def test_positions_and_targets_restart_in_a_pack(sample_of):
    first, second = (sample_of(chat("<video>", "a", videos=[name])) for name in ("long.mp4", "short.mkv"))
    packed = pack([first, second])
    assert np.array_equal(packed.positions[:, len(first) :], second.positions)
    assert packed.targets[len(first) - 1] == NO_TARGET
    assert [segment.parent for segment in packed.segments] == [None, None]


def test_alpaca_with_history_and_system(source, sample_of):
    row = {"instruction": "Add", "input": "1 1", "output": "2", "past": [["Hi", "Ho"]], "rules": "Be brief."}
    sample = sample_of(row, Dataset(name="rows", file_name="", columns={"history": "past", "system": "rules"}))
    turns = ["system\nBe brief.", "user\nHi", "assistant\nHo", "user\nAdd\n1 1", "assistant\n2"]
    assert source.tokenizer.decode(sample.ids) == "".join(f"<|im_start|>{turn}<|im_end|>\n" for turn in turns)
    assert supervised(source, sample) == "Ho<|im_end|>\n2<|im_end|>\n"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("<image>", "a"), "no file for its <image>"),
        (chat("<image>", "a", images=["absent.png"]), "absent.png does not exist"),
        (chat("<video>", "a", videos=["absent.mp4"]), "absent.mp4 does not exist"),
        (chat("a question"), "does not end with an answer"),
    ],
)
def test_a_bad_row_is_named(row, message, sample_of):
    with pytest.raises(RowError, match=message):
        sample_of(row)


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(text=st.lists(st.sampled_from([*WORDS, *" \n\r\t\x1c\x85\xa0\u0301\u3000.'1日", "<think>"])).map("".join))
def test_caching_words_changes_no_id(text, wordy):
    plain, ours = wordy
    assert ours.encode(text) == plain.encode(text)


def test_tokenising_in_blocks_changes_no_id(wordy, monkeypatch):
    plain, ours = wordy
    monkeypatch.setattr(tokens, "_BLOCK_CHARACTERS", 64)
    for words in (WORDS, ["the", "e", ".\n", "\n\n", "日"]):
        text = "".join(np.random.default_rng(0).choice(words, 3000))
        assert max(map(len, tokens._blocks(text))) <= 64
        assert ours.encode(text) == plain.encode(text)
