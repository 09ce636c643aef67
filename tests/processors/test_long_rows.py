"""A row over `cutoff_len` keeps its question, its turn markers, and the frames of the other rows on its video."""

import json
import random
import re
import shutil

import pytest

from mmsp.commands.assembly import load_rows, open_source
from mmsp.config import load_config
from support.data import chat

LONG = "Read this. " + "x" * 600 + " Who?"
CUT = r"Read this\. x+ Who\?"
EMPTY = "<think>\n\n</think>\n\n"
TURN = r"\[%s\n[^\[\]]+\]\n"
WELL_FORMED = re.compile(
    f"({TURN % 'system'})?({TURN % 'user'}{TURN % 'assistant'})*{TURN % 'user'}\\[assistant\n[^\\[]*"
)


def said(role, content):
    return {"role": role, "content": content}


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("dialogue", chat(LONG, "A")),
        ("verdict", chat(LONG, "A", label=True)),
        ("pair", chat(LONG, "A", rejected_response="Another")),
        ("question", chat(LONG, "A")),
    ],
)
def test_a_long_prompt_loses_its_middle(kind, row, build):
    built = build([row | {"system": "Be brief."}], kind=kind, cutoff_len=120, template="qwen3", enable_thinking=False)
    prompt = rf"\[system\nBe brief\.\]\n\[user\n{CUT}\]\n\[assistant\n{EMPTY}"
    assert len({re.fullmatch(rf"({prompt})A(nother)?\]\n", text)[1] for text in built.texts}) == 1
    assert max(map(len, built.samples)) == 120 + (len("A]\n") if kind == "question" else 0)


def test_a_long_prompt_and_a_long_answer_share_the_budget(build):
    rows = [chat("p" * 200, "z" * 8), chat("p", "z" * 200), chat("p" * 281, "z" * 98)]
    lengths = [(text.count("p"), text.count("z")) for text in build(rows, cutoff_len=80).texts]
    assert lengths == [(51, 8), (1, 60), (41, 20)]


@pytest.mark.parametrize("mask_history", [False, True])
@pytest.mark.parametrize("place", range(3))
def test_one_long_turn_costs_no_other_turn(place, mask_history, build):
    texts = ["One?", "A", "Two?", "B", "Three?", "C"]
    texts[2 * place] = LONG
    (text,) = build([chat(*texts)], cutoff_len=240, mask_history=mask_history).texts
    patterns = [CUT if each == LONG else re.escape(each) for each in texts]
    assert re.fullmatch(r"\[user\n%s\]\n\[assistant\n%s\]\n" * 3 % tuple(patterns), text)


def test_many_turns_are_dropped_whole(build):
    row = chat(*(f"{letter}{number}" for number in range(10) for letter in "QA"))

    def kept(rows, **settings):
        return " ".join(re.findall(r"[QA]\d", build(rows, cutoff_len=80, **settings).texts[0]))

    assert kept([row]) == "Q0 A0 Q1 A1 Q2 A2"
    assert kept([row], mask_history=True) == kept([row], kind="question") == "Q0 A0 Q8 A8 Q9 A9"
    for message in row["messages"][1:-1:2]:
        message["loss"] = False
    assert kept([row]) == "Q0 A0 Q8 A8 Q9 A9"


def test_a_long_tool_result_does_not_push_out_the_question(build):
    calls = [said("user", "Where?"), said("tool_call", '{"name": "f"}'), said("tool", LONG), said("assistant", "A")]
    (text,) = build(
        [{"messages": chat("Hi", "Hello " * 9)["messages"] + calls}], cutoff_len=200, mask_history=True
    ).texts
    assert text.startswith("[user\nWhere?]\n[assistant\n<tool_call>")
    assert re.search(rf"<tool_response>\n{CUT}\n</tool_response>\]\n\[assistant\nA\]\n\Z", text)


@pytest.mark.parametrize(
    "settings",
    [{}, {"mask_history": True}, {"train_on_prompt": True}, {"template": "qwen3_5"}]
    + [{"kind": kind} for kind in ("pair", "verdict", "question")],
)
def test_no_cut_breaks_a_turn(settings, build):
    draw = random.Random(0)

    def text():
        return "x" * draw.choice([1, 10, 60, 400])

    rows = [chat(*(text() for _ in range(2 * draw.randint(1, 6)))) for _ in range(80)]
    rows = [row | {"system": draw.choice([None, text()]), "label": True, "rejected_response": text()} for row in rows]
    built = build(rows, cutoff_len=150, **settings)
    assert not built.reasons
    for stream, decoded in zip((each for record in built.records for each in record.streams), built.texts, strict=True):
        assert WELL_FORMED.fullmatch(decoded), decoded
        assert len(stream) - (stream.targets if settings.get("kind") == "question" else 0) <= 150


def test_a_cutoff_that_leaves_no_room_for_a_question_makes_a_bad_row(build):
    assert build([chat(LONG, "A")], cutoff_len=20).reasons == [
        "it needs 28 tokens even with its messages cut short, and cutoff_len is 20; raise cutoff_len"
    ]


@pytest.fixture
def stored(tiny, media, tmp_path):
    """`stored(rows, **keys)`: the training rows and the evaluation rows of a run."""
    folder = shutil.copytree(media, tmp_path / "media")
    usual = {"model_name_or_path": str(tiny("qwen2_5_vl")), "dataset": str(tmp_path / "rows.json"), "cutoff_len": 70}
    usual |= {"media_dir": str(folder), "tokenized_path": str(tmp_path / "store"), "group_by_media": True}

    def run(rows, earlier=None, **keys):
        if rows:
            (tmp_path / "rows.json").write_text(json.dumps(rows))
        config = load_config(**usual | keys)
        return load_rows(config, open_source(config), tmp_path, earlier)

    return run


def on_video(answer_length, name="long.mp4"):
    return chat("<video>Q", "a" * answer_length, videos=[name])


def frames(rows):
    return [len(record.media[0].frames) for record in rows if record.media]


@pytest.mark.parametrize("workers", [1, 2])
def test_rows_on_one_video_get_the_same_frames_however_far_apart(workers, stored):
    rows = [on_video(1), on_video(1, "short.mkv"), *[chat("Q", "A")] * 300, on_video(14), on_video(28)]
    training, _ = stored(rows, preprocessing_num_workers=workers)
    assert frames(training) == [6, 6, 6, 6] and len(set(training.prefix_keys) - {""}) == 2
    assert training.lengths.max() <= 70
    assert training[0].shortened == "fewer frames, from 67 tokens, as for the other rows on its video"
    assert frames(stored(rows, group_by_media=False)[0]) == [14, 6, 10, 6]


def test_rows_on_one_image_get_the_same_size(stored):
    training, _ = stored([chat("<image>Q", "a" * length, images=["large.png"]) for length in (1, 25, 35)])
    assert len(set(training.prefix_keys)) == 1 and training.lengths.max() <= 70


def test_neither_an_evaluation_row_nor_one_without_room_takes_frames_from_the_others(stored, tmp_path):
    (tmp_path / "test.json").write_text(json.dumps([on_video(1), on_video(28)]))
    training, evaluation = stored([on_video(1), on_video(14), on_video(43)], eval_dataset=str(tmp_path / "test.json"))
    assert (frames(training), frames(evaluation)) == ([10, 10, 2], [6, 6])


def test_a_resumed_run_keeps_its_frames_and_shares_a_replaced_video(stored, tmp_path):
    def resumed(rows):
        return stored(None, {"store": {"build": rows.store.manifest["build"]}})[0]

    unshared, _ = stored([on_video(1), on_video(34)], group_by_media=False)  # As release 0.1.0 stored it in any case.
    assert frames(resumed(unshared)) == [14, 4]
    shared, _ = stored(None)
    shutil.copy(tmp_path / "media/short.mkv", tmp_path / "media/long.mp4")
    assert frames(resumed(shared)) == [4, 4]
