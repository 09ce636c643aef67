"""Rows that LLaMA-Factory or ms-swift train, and their text. LLaMA-Factory's is what its own code gave."""

import json
import re
import shutil

import pytest

from mmsp.config.keys import DataKeys
from mmsp.data.skipping import Skips
from support.data import chat

SHAREGPT = {"formatting": "sharegpt", "columns": {"messages": "conversations", "images": "images", "tools": "tools"}}
CALL, OTHER = (json.dumps({"name": name, "arguments": {"x": "<think>"}}) for name in "fg")
MARKED, OTHER_MARKED = (f"<tool_call>\n{call}\n</tool_call>" for call in (CALL, OTHER))
THOUGHT = "<think>\nT\n</think>\n\n"


def turns(*pairs, **columns):
    listed = [{"from": role, "value": text} for role, text in zip(pairs[::2], pairs[1::2], strict=True)]
    return {"conversations": listed, "images": [], "tools": ""} | columns


def alpaca(instruction="Q", output="A", **columns):
    return {"instruction": instruction, "input": "", "output": output} | columns


def exchange(prompt, answer):
    return f"[user\n{prompt}]\n[assistant\n{answer}]\n"


def texts(built):
    """With each image or video as its kind's initial in braces."""
    assert not built.reasons
    return [re.sub(r"<\|vision_start\|>(?:<\|(.)\w+_pad\|>)+<\|vision_end\|>", r"{\1}", text) for text in built.texts]


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (f"words<tool_call>{CALL}</tool_call>", f"words{MARKED}"),
        (f"words\n{MARKED}", f"words\n{MARKED}"),
        (f"a<tool_call>{CALL}</tool_call>b", f"ab{MARKED}"),
        (f"<tool_call>[{CALL}, {OTHER}]</tool_call>", f"{MARKED}\n{OTHER_MARKED}"),
        (f"{MARKED}\n{OTHER_MARKED}", f"{MARKED}\n{OTHER_MARKED}"),  # LLaMA-Factory swaps these two.
        (f"{THOUGHT}w<tool_call>{CALL}</tool_call>", f"{THOUGHT}w{MARKED}"),
        ('{"name": "f", "arguments": {}}' + THOUGHT, THOUGHT + MARKED.replace('"x": "<think>"', "")),
        ('{"name": "f", "arguments": "abc"}', '<tool_call>\n{"name": "f", "arguments": "abc"}\n</tool_call>'),
    ],
)
def test_a_function_call_with_words_around_it(written, text, build):
    built = build([turns("human", "Q", "function_call", written)], SHAREGPT, template="qwen3_nothink")
    assert texts(built) == [exchange("Q", text)]


def test_the_xml_format_keeps_the_words_and_the_thought_of_a_call(build):
    row = turns("human", "Q", "function_call", f'{THOUGHT}words<tool_call>{{"name": "f"}}</tool_call>')
    call = "<tool_call>\n<function=f>\n</function>\n</tool_call>"
    assert texts(build([row], SHAREGPT, template="qwen3_5")) == [exchange("Q", f"{THOUGHT}words\n\n{call}")]


HISTORY = {"columns": {"prompt": "instruction", "response": "output", "history": "history"}}
TWO_IMAGES = ["small.jpg", "large.png"]
ROWS = [
    ({}, alpaca(output=""), exchange("Q", ""), "an empty answer"),
    ({}, alpaca(""), exchange("", "A"), "an empty prompt"),
    ({}, alpaca() | chat("M", "N"), exchange("Q", "A"), "column messages"),
    ({"columns": {"images": None}}, alpaca(image="id7"), exchange("Q", "A"), "column image (1 row) is not read"),
    ({}, alpaca(audio="a.wav"), exchange("Q", "A"), "column audio"),
    ({}, alpaca("<img>a.jpg</img><ref-object>"), exchange("<img>a.jpg</img><ref-object>", "A"), "tags <img>"),
    ({"description": "Mine"}, alpaca(), exchange("Q", "A"), "description is not read"),
    (HISTORY, alpaca(history="none"), exchange("Q", "A"), "a history that is not JSON"),
    (SHAREGPT, turns("system", "", "human", "Q", "gpt", "A", tools="{}"), exchange("Q", "A"), ""),
    (SHAREGPT | {"tags": {"system_tag": None}}, turns("human", "Q", "gpt", "A"), exchange("Q", "A"), ""),
    (
        SHAREGPT,
        turns("human", "Q", "gpt", "A<image>", "human", "<image>", "gpt", "B", images=TWO_IMAGES),
        exchange("Q", "A{i}") + exchange("{i}", "B"),
        "",
    ),
    *(
        (
            SHAREGPT,
            turns("system", "Use <image>", "human", "<image>" * count + "Q", "gpt", "A", images=TWO_IMAGES[:count]),
            "[system\nUse <image>]\n" + exchange("{i}" * count + "Q", "A"),
            "the tag <image> (1 row) is plain text",
        )
        for count in (0, 1)
    ),
    # LLaMA-Factory leaves these out.
    (None, turns("User", "Q", " ASSISTANT", "A"), exchange("Q", "A"), ""),
    (None, turns("human", "P", "human", "Q", "gpt", "A"), "[user\nP]\n" + exchange("Q", "A"), ""),
    (
        None,
        turns("system", "S", "human", "Q<image>", "gpt", "A", images=TWO_IMAGES, videos=["three.mp4"]),
        "[system\nS]\n" + exchange("{v}{i}Q{i}", "A"),
        "placeholders <image> (1 row) and <video> (1 row) are put before the first prompt",
    ),
    (
        None,
        chat([{"type": "image", "image": "./small.jpg"}, "Q"], "A", images=["small.jpg"]),
        exchange("{i}Q", "A"),
        "",
    ),
]


@pytest.mark.parametrize(("entry", "row", "text", "notice"), ROWS)
def test_a_row_trains_with_this_text(entry, row, text, notice, build):
    built = build([row], entry, template="qwen3_vl_nothink")
    assert texts(built) == [text]
    assert notice in built.notices if notice else not built.notices


@pytest.mark.parametrize(
    ("column", "files", "mark"),
    [("videos", ["three.mp4"], "{v}"), ("video", "three.mp4", "{v}"), ("images", TWO_IMAGES, "{i}{i}")],
)
def test_media_are_read_although_neither_the_entry_nor_the_prompt_names_them(column, files, mark, build):
    rows, entry = [{"q": "Q", "a": "A", column: files}], {"columns": {"prompt": "q", "response": "a"}}
    assert texts(build(rows, entry)) == [exchange(f"{mark}Q", "A")]
    assert texts(build(rows, entry, family="qwen3")) == [exchange("Q", "A")]


def test_an_entry_leaves_out_only_the_columns_that_it_sets_to_null(build):
    row = alpaca(input="I", system="S", history=[["H", "B"]], tools=[{"name": "f"}])
    named = {"prompt": "instruction", "response": "output"}
    assert build([row], {"columns": named}).texts == build([row]).texts
    without = named | dict.fromkeys(("query", "system", "history", "tools"))
    assert texts(build([row], {"columns": without})) == [exchange("Q", "A")]


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_a_thought_trains_under_each_of_its_names(field, build):
    row = chat("Q", "A")
    row["messages"][1][field] = "T"
    assert texts(build([row], template="qwen3")) == [exchange("Q", f"{THOUGHT}A")]


OWN = {"name": "f", "arguments": {"x": "<think>"}}


@pytest.mark.parametrize("template", ["qwen3_nothink", "qwen3_5"])
@pytest.mark.parametrize(
    "fields",
    [
        {"role": "tool_call"} | OWN,
        {"role": "tool_call", "content": "", "name": "f", "arguments": json.dumps(OWN["arguments"])},
        {"role": "function_call", "content": None, "function": OWN},
        {"role": "tool_call", "tool_calls": [{"type": "function", "function": OWN}]},
        {"role": "tool_call", "content": CALL, "name": "f"},
        {"role": "tool_call", "content": CALL} | OWN,
        {"role": "assistant", "content": None, "function_call": OWN},
        {"role": "assistant", "tool_calls": [CALL]},
    ],
)
def test_a_call_trains_wherever_its_message_holds_it(fields, template, build):
    def row(call, result):
        return {"messages": [*chat("Q")["messages"], call, call_again, result, {"role": "assistant", "content": "A"}]}

    call_again = {"role": "tool_call", "content": OTHER}
    usual = row({"role": "tool_call", "content": CALL}, {"role": "tool", "content": '[{"n": 1}]'})
    first, second = texts(build([usual, row(fields, {"role": "function", "content": [{"n": 1}]})], template=template))
    assert first == second


def test_an_empty_system_message_gets_the_default_text(build):
    built = build([turns("system", "", "human", "Q", "gpt", "A")], SHAREGPT, template="qwen2_vl")
    assert texts(built) == ["[system\nYou are a helpful assistant.]\n" + exchange("Q", "A")]


def test_without_thinking_an_answer_loses_its_first_newlines(build):
    assert build([alpaca(output="\nA")], {}, template="qwen3", enable_thinking=False).supervised == ["A<|im_end|>\n"]


def test_one_side_of_a_pair_may_be_empty(build):
    rows = [{"instruction": "Q", "chosen": chosen, "rejected": rejected} for chosen, rejected in (("", "B"), ("A", ""))]
    assert texts(build(rows, {}, kind="pair")) == [exchange("Q", answer) for answer in ("", "B", "A", "")]


def test_a_path_is_tried_from_the_current_folder_after_media_dir(build, media, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    for name in ("data/a.png", "small.jpg"):
        shutil.copy(media / "large.png", tmp_path / name)
    monkeypatch.chdir(tmp_path)
    built = build([turns("human", "<image><image>", "gpt", "A", images=["data/a.png", "small.jpg"])], SHAREGPT)
    assert [item.sources[0] for item in built.media] == [str(tmp_path / "data/a.png"), str(media / "small.jpg")]


def test_a_folder_of_frames_is_the_list_of_its_pictures_in_numerical_order(build, media, tmp_path):
    folder, names = tmp_path / "frames", ["f1.jpg", "f2.jpg", "f10.jpg", "f11.JPG"]
    folder.mkdir()
    for name in (*names, "._f1.jpg", "notes.txt"):
        shutil.copy(media / "small.jpg", folder / name)
    videos = str(folder), [str(folder / name) for name in names], str(tmp_path)
    built = build([chat("<video>", "A", videos=[video]) for video in videos])
    assert built.media[0] == built.media[1]
    assert built.reasons == [f"the folder {tmp_path} holds no frames, which are files such as 1.jpg or 1.png"]
    assert built.records[0] in Skips(DataKeys(skip_media=[str(folder)]), [])
