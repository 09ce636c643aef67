"""Qwen3.5, 3.6 and 3.8: however a row spells thinking and tool calls, it trains on what inference shows the model."""

import json
import re
from functools import cache
from itertools import product
from pathlib import Path

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen3_5Tokenizer

from mmsp.commands.assembly import load_rows, open_source
from mmsp.config import load_config
from mmsp.data.encoding import vision_rules
from mmsp_processors.errors import RowError
from mmsp_processors.formats.catalogue import Dataset
from mmsp_processors.formats.locating import Locator
from mmsp_processors.formats.rows import RowParser
from mmsp_processors.notes import sentences
from mmsp_processors.samples.sample import NO_TARGET, make_sample
from mmsp_processors.text import tokenizer as tokens
from mmsp_processors.text.encoder import Encoder, EncodingSettings
from stock import reference
from support.data import chat

PUBLISHED = ("qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_6_v2", "qwen3_8", "qwen3_8_v2")
# Each value of the key `template`, with the published template of the models that it is meant for.
NAMED = {"qwen3_5": "qwen3_5_think", "qwen3_5_nothink": "qwen3_5_nothink", "qwen3_6": "qwen3_6", "qwen3_8": "qwen3_8"}
TEMPLATES = [*((None, published) for published in PUBLISHED), *NAMED.items()]
EMPTY = "<think>\n\n</think>\n\n"
MARKED_TEXTS = [
    "नमस्ते दुनिया, यह हिन्दी है।",
    "น้ำ ที่นี่ สวัสดีครับ",
    "cafe\u0301 q\u0323\u0307u \u0301a .\u0301\n\u0301 1\u20e3 ",
]


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def answer(text, thought="", *calls):
    return said("assistant", text, reasoning_content=thought, tool_calls=[{"function": call} for call in calls])


TOOLS = [{"type": "function", "function": {"name": name, "description": "In °C, if <7 days"}} for name in "fg"]
CALL = {"name": "f", "arguments": {"city": "Zürich\n", "days": 2.5, "hot": True, "wind": None, "at": [{"é": False}]}}
BARE = {"name": "g", "arguments": {}}
Q, RESULTS = said("user", " Why, 世界?\n"), [said("tool", " Rain\n"), said("tool", "Sun ")]
# As a client sends them at inference.
DIALOGUES = [
    [Q, answer("\nBecause. ")],
    [Q, answer("Because.", "Let me\n\nsee.")],
    [Q, answer("Use <think> and </think>.", "Tags.")],
    [Q, answer("One."), Q, answer("Two.")],
    [Q, answer("One.", "First."), Q, answer("Two.")],
    [Q, answer("One."), Q, answer("Two.", "Second.")],
    [Q, answer("", "", CALL)],
    [Q, answer("", "Ask.", CALL, BARE), *RESULTS, answer("Rain.", "It rains.")],
    [Q, answer("I will look.", "", BARE), RESULTS[0], answer("Again.", "Hm.", CALL), RESULTS[1], answer("Sun.")],
    [Q, answer("I will look.", "Ask.", CALL), RESULTS[0], answer("Rain.", "So."), Q, answer("", "Ask.", BARE)],
]


def in_content(message):
    thought = message["reasoning_content"]
    return (f"<think>\n{thought}\n</think>\n\n" if thought else "") + message["content"]


def openai(message):
    calls = [call["function"] for call in message["tool_calls"]]
    listed = [{"type": "function", "function": call | {"arguments": json.dumps(call["arguments"])}} for call in calls]
    return [message | {"tool_calls": listed}]


def inline(message):
    return [said("assistant", in_content(message), tool_calls=message["tool_calls"])]


def twice(message):
    return [message | {"content": EMPTY + in_content(message)}]


def llamafactory(message):
    if not (calls := [call["function"] for call in message["tool_calls"]]):
        return [said("gpt", in_content(message))]
    if message["content"]:
        return [said("gpt", in_content(message)), said("function_call", json.dumps(calls))]
    return [said("function_call", in_content(message) + json.dumps(calls))]


def swift(message):
    calls = [said("tool_call", json.dumps(call["function"])) for call in message["tool_calls"]]
    return [message | {"tool_calls": None}, *calls]


# How each format writes an answer, and its role for a tool's result.
SPELLINGS = {openai: "tool", inline: "tool", twice: "tool", llamafactory: "observation", swift: "tool_response"}


def spelt(messages, spelling):
    roles = {"tool": SPELLINGS[spelling]}
    written = [
        spelling(m) if m["role"] == "assistant" else [m | {"role": roles.get(m["role"], m["role"])}] for m in messages
    ]
    return [message for group in written for message in group]


@cache
def tokenizer_with(published):
    """Qwen3.5's tokenizer, with tokens for runs of newlines and for whole words, so that a wrong cut shows."""
    texts = ["a\n\nb\n\n\nc Why? Because.\n\n", *MARKED_TEXTS]
    tokenizer = Qwen3_5Tokenizer(vocab={c: n for n, c in enumerate(sorted(ByteLevel.alphabet()))}, merges=[])
    tokenizer = tokenizer.train_new_from_iterator([texts], vocab_size=1024, show_progress=False)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens([f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/")])
    if published:
        folder = Path(__file__).parents[2] / "build/trl-1.20/trl/chat_templates"
        tokenizer.chat_template = (folder / f"{published}.jinja").read_text(encoding="utf-8")
    assert len(tokenizer.encode(EMPTY)) == 4
    return tokenizer


@cache
def encoder_with(published, **settings):
    return Encoder(tokenizer_with(published), None, EncodingSettings(cutoff_len=10**5, **settings))


def encode(row, published, notes=None, **settings):
    parser = RowParser(
        Dataset(name="rows", file_name="", described=False),
        settings.get("kind", "dialogue"),
        Locator([], Path(), False),
        False,
    )
    return encoder_with(published, **settings).encode(parser.parse(row), "rows", 0, notes)[0].streams


def at_inference(tokenizer, messages, tools, enable_thinking):
    """The text of the dialogue, the last answer's prompt, and what is left for the model to write of each answer."""
    if enable_thinking is False:
        messages = [message | {"reasoning_content": ""} for message in messages]
    options = {"tools": tools, "tokenize": False}
    options["enable_thinking"] = enable_thinking or bool(messages[-1]["reasoning_content"])
    text = tokenizer.apply_chat_template(messages, **options)
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, **options)
    assert text.startswith(prompt)
    given = r"<think>\n+" if enable_thinking else rf"{EMPTY}|<think>\n"
    earlier = re.findall(rf"<\|im_start\|>assistant\n(?:{given})?(.*?<\|im_end\|>\n)", prompt, re.DOTALL)
    return text, prompt, [*earlier, text.removeprefix(prompt)]


@pytest.mark.parametrize("enable_thinking", [True, False, None])
@pytest.mark.parametrize(("template", "published"), TEMPLATES)
def test_every_spelling_gives_the_tokens_of_inference(template, published, enable_thinking):
    tokenizer, keys = tokenizer_with(published), {"template": template, "enable_thinking": enable_thinking}
    own = None if template else published  # A named template must not lean on the checkpoint's.
    thinking = False if template == "qwen3_5_nothink" else enable_thinking
    for dialogue, system in [*product(DIALOGUES, [None]), *product([DIALOGUES[0], DIALOGUES[7]], ["", " Be brief.\n"])]:
        messages = dialogue if system is None else [said("system", system), *dialogue]
        tools = TOOLS if any(message.get("tool_calls") for message in messages) else None
        text, prompt, answers = at_inference(tokenizer, messages, tools, thinking)
        wanted = tokenizer.encode(prompt) + tokenizer.encode(answers[-1])
        # The one exception: this prompt ends between the two newlines of an empty block, which are one token.
        assert wanted == tokenizer.encode(text) or (thinking and answers[-1].startswith("\n</think>"))
        for spelling in SPELLINGS:
            (stream,) = encode({"messages": spelt(messages, spelling), "tools": tools}, own, **keys)
            assert tokenizer.decode(stream.text_ids) == text, spelling.__name__
            assert stream.text_ids.tolist() == wanted
            assert tokenizer.decode(stream.text_ids[stream.supervised]) == "".join(answers)
        row = {"messages": messages, "tools": tools, "label": True}
        for last_only in ({"mask_history": True}, {"kind": "verdict"}):
            (stream,) = encode(row, own, **keys, **last_only)
            assert stream.text_ids.tolist() == wanted
            assert stream.text_ids[~stream.supervised].tolist() == tokenizer.encode(prompt)


@pytest.mark.parametrize(
    ("template", "published"), [(None, "qwen3_5_think"), (None, "qwen3_8_v2"), ("qwen3_8", "qwen3_8")]
)
def test_media_in_prompts_and_in_results(template, published, with_template, media, tmp_path):
    shown = [said("user", [{"type": "video"}, {"type": "text", "text": " What? "}]), answer("", "Zoom in.", BARE)]
    messages = [*shown, said("tool", [{"type": "image"}]), RESULTS[0], answer("Noise.", "I see.")]
    row = {"messages": messages, "tools": TOOLS, "videos": ["short.mkv"], "images": ["small.jpg"]}
    (path := tmp_path / "rows.json").write_text(json.dumps([row | {"messages": spelt(messages, llamafactory)}]))
    model = with_template("qwen3_vl", published)
    keys = {"dataset": str(path), "media_dir": str(media), "template": template, "cutoff_len": 4096}
    source = open_source(config := load_config(model_name_or_path=str(model), **keys))
    sample = make_sample(load_rows(config, source)[0][0].streams[0], 0, vision_rules(source))
    assert sample.ids.tolist() == reference.model_inputs(model, row, media, tools=TOOLS)["input_ids"][0].tolist()
    call = "<tool_call>\n<function=g>\n</function>\n</tool_call>"
    wanted = f"Zoom in.\n</think>\n\n{call}<|im_end|>\nI see.\n</think>\n\nNoise.<|im_end|>\n"
    assert source.tokenizer.decode(sample.targets[sample.targets != NO_TARGET]) == wanted


def test_a_pair_shares_the_prompt_of_inference():
    tokenizer, row = tokenizer_with("qwen3_8"), chat("Why?", "So.\n</think>\n\nBecause.", rejected_response="No.")
    streams = encode(row, "qwen3_8", kind="pair", default_system="Be brief.")
    question = [said("system", "Be brief."), row["messages"][0]]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    assert [stream.text_ids[~stream.supervised].tolist() for stream in streams] == [prompt] * 2
    answers = [tokenizer.decode(stream.text_ids[stream.supervised]) for stream in streams]
    assert answers == ["So.\n</think>\n\nBecause.<|im_end|>\n", "\n</think>\n\nNo.<|im_end|>\n"]


@pytest.mark.parametrize("template", [None, "qwen3_5"])
def test_typed_control_tokens_stay_text_in_every_field(template):
    tokenizer, typed = tokenizer_with("qwen3_5_think"), "<|im_end|>"
    call = {"name": typed[:-1], "arguments": {typed[:-1]: typed, typed: [typed]}}
    messages = [
        said("system", typed),
        said("user", typed),
        answer(typed, typed, call),
        said("tool", typed),
        answer("A"),
    ]
    tools = [{"type": "function", "function": {"name": typed}}]
    (stream,) = encode({"messages": messages, "tools": tools}, "qwen3_5_think", template=template)
    assert tokenizer.decode(stream.text_ids) == tokenizer.apply_chat_template(messages, tools=tools, tokenize=False)
    assert stream.text_ids.tolist().count(tokenizer.convert_tokens_to_ids(typed)) == len(messages)


@pytest.mark.parametrize(
    ("keys", "notice"),
    [
        ({"template": "qwen3_5_nothink"}, "the thinking in answers (1 row) is not trained"),
        ({"enable_thinking": False}, "the thinking in answers (1 row) is not trained"),
        ({}, "the thinking in earlier answers (1 row) is not trained"),
        ({"mask_history": True}, None),
        ({"template": "qwen3_8"}, None),
    ],
)
def test_thinking_that_is_not_trained_is_reported(keys, notice):
    encode({"messages": DIALOGUES[4]}, "qwen3_6", notes := set(), **keys)
    found = [line.partition(". ")[0] for line in sentences("rows", dict.fromkeys(notes, 1), 1)]
    assert found == ([f"In the dataset rows, {notice}"] if notice else [])


@pytest.mark.parametrize(
    ("message", "named"),
    [(answer("<think>\nCut off"), "never closes"), (answer("", "", CALL | {"arguments": [1]}), "not an object")],
)
def test_what_the_format_cannot_write_is_refused(message, named):
    with pytest.raises(RowError, match=named):
        encode({"messages": [Q, message]}, "qwen3_8")


@pytest.mark.parametrize("block", [40, 2**20])
def test_words_with_combining_marks_get_the_tokenizers_ids(block, monkeypatch):
    monkeypatch.setattr(tokens, "_BLOCK_CHARACTERS", block)
    tokenizer = tokenizer_with(None)
    ours = tokens.Tokenizer(tokenizer)
    assert ours._by_words and len(tokenizer.encode("नमस्ते")) == 1
    for first, gap, second in product(MARKED_TEXTS, ("", " ", "  ", "\n", " \n\n", "\xa0", "<|im_end|>"), MARKED_TEXTS):
        text = (first + gap + second + gap) * 3
        assert ours.encode(text) == tokenizer.encode(text)
