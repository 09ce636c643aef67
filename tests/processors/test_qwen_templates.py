"""Token ids and supervised tokens equal those of `apply_chat_template` with the templates that Qwen publishes."""

import json
import re
from functools import cache

import pytest
from transformers import AutoTokenizer

from mmsp.commands.assembly import load_rows, open_source
from mmsp.config import load_config
from mmsp.data.encoding import vision_rules
from mmsp_processors.samples.sample import NO_TARGET, make_sample
from stock import reference
from support.data import chat

# Each file of the trl wheel, with a family whose checkpoints ship it.
FAMILIES = {
    "qwen2": "qwen2",
    "qwen2_base": "qwen2",
    "qwen2_5": "qwen2",
    "qwen2_5_base": "qwen2",
    "qwen2_5_v2": "qwen2",
    "qwen2_5_vl": "qwen2_5_vl",  # Qwen2-VL's is the same.
    "qwen3": "qwen3",
    "qwen3_v2": "qwen3",
    "qwen3_instruct_2507": "qwen3",
    "qwen3_instruct_2507_v2": "qwen3",
    "qwen3_thinking_2507": "qwen3",
    "qwen3_vl": "qwen3_vl",
}
# Each value of the key `template`, with the published template of the models that it is meant for.
NAMED = {
    "qwen": "qwen2_5",
    "qwen2_vl": "qwen2_5_vl",
    "qwen3": "qwen3",
    "qwen3_nothink": "qwen3_instruct_2507",
    "qwen3_vl_nothink": "qwen3_vl",
}
# These ignore `tools`, so they have no truth for such a row.
WITHOUT_TOOLS = ("qwen2", "qwen2_base", "qwen2_5_vl")


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def thought(thinking, answer):
    return f"<think>\n{thinking}\n</think>\n\n{answer}"


def call(city):
    return {"type": "function", "function": {"name": "weather", "arguments": {"city": city, "days": 2}}}


SYSTEM = said("system", "Be brief.")
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "In °C, if <7 days", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "time", "parameters": {}}},
]
TEXT_ROWS = {
    "one_turn": chat("Hi, 世界", "Hello"),
    "several_turns": chat("Hi", "Hello", "And you?", "Fine."),
    "system": {"messages": [SYSTEM, *chat("Hi", "Hello")["messages"]]},
    "thinking": chat("Why?", thought("Let me see.", "Because.")),
    "thinking_in_several_turns": chat("Why?", thought("First.", "Because."), "Sure?", thought("Second.", "Yes.")),
}
TOOL_ROWS = {
    "one_call": {"tools": TOOLS, "messages": [said("user", "Oslo?"), said("assistant", "", tool_calls=[call("Oslo")])]},
    "calls_and_results": {
        "tools": TOOLS,
        "messages": [
            SYSTEM,
            said("user", "Oslo or Zürich?"),
            said("assistant", "I will look.", tool_calls=[call("Oslo"), call("Zürich")]),
            said("tool", "Rain"),
            said("tool", "Sun"),
            said("assistant", "Zürich."),
        ],
    },
    "thinking_before_a_call": {
        "tools": TOOLS,
        "messages": [
            said("user", "Oslo?"),
            said("assistant", thought("Ask the tool.", ""), tool_calls=[call("Oslo")]),
            said("tool", "Rain"),
            said("assistant", thought("It rains.", "Rain.")),
        ],
    },
}
IMAGE, VIDEO, WORDS = {"type": "image"}, {"type": "video"}, {"type": "text", "text": "What is this?"}
MEDIA_ROWS = {
    "images": chat([IMAGE, WORDS, IMAGE], "Noise.", images=["large.png", "small.jpg"]),
    "video_then_image": chat([VIDEO, WORDS], "Noise.", [WORDS, IMAGE], "More.")
    | {"videos": ["short.mkv"], "images": ["small.jpg"]},
}
ROWS = TEXT_ROWS | TOOL_ROWS | MEDIA_ROWS

HEADER, EMPTY = "<|im_start|>assistant\n", thought("", "")
CALL_FORMAT = '{"name": <function-name>, "arguments": <args-json-object>}'

# Where mmsp differs on purpose. The key `template`, the published template and a row give a text that stands once in
# what the published template writes, and the text that mmsp has in its place.
DIFFERENCES = {
    # mmsp writes the tools' instructions itself, without the doubled braces of Qwen2.5's first template.
    **{(None, "qwen2_5_v2", name): (f"{{{CALL_FORMAT}}}", CALL_FORMAT) for name in TOOL_ROWS},
    # As in LLaMA-Factory, `template: qwen3` gives every answer a think block, and Qwen's only the last.
    ("qwen3", "qwen3", "several_turns"): (f"{HEADER}Hello", f"{HEADER}{EMPTY}Hello"),
    ("qwen3", "qwen3", "thinking_in_several_turns"): (f"{HEADER}Because.", HEADER + thought("First.", "Because.")),
    ("qwen3", "qwen3", "calls_and_results"): (f"{HEADER}I will look.", f"{HEADER}{EMPTY}I will look."),
}


def rows_for(published):
    tools = {} if published in WITHOUT_TOOLS else TOOL_ROWS
    return TEXT_ROWS | tools | (MEDIA_ROWS if FAMILIES[published].endswith("_vl") else {})


def case(*names):
    return pytest.param(*names, id="-".join(name or "own" for name in names))


@pytest.fixture(scope="module")
def samples(with_template, media, tmp_path_factory):
    """`samples(published, **keys)`: what mmsp trains on for each row that suits that template, by the row's name."""

    @cache
    def preprocess(published, **keys):
        rows, path = rows_for(published), tmp_path_factory.mktemp("rows") / "rows.json"
        path.write_text(json.dumps(list(rows.values())))
        model = with_template(FAMILIES[published], published)
        config = load_config(model_name_or_path=str(model), dataset=str(path), media_dir=str(media), **keys)
        source = open_source(config)
        rules, records = vision_rules(source), load_rows(config, source)[0]
        return {name: make_sample(record.streams[0], 0, rules) for name, record in zip(rows, records, strict=True)}

    return preprocess


@pytest.mark.parametrize(
    ("template", "published", "name"),
    [
        case(template, published, name)
        for template, published in [*((None, published) for published in FAMILIES), *NAMED.items()]
        for name in rows_for(published)
        if (template, published, name) not in DIFFERENCES
    ],
)
def test_ids_and_supervised_tokens(template, published, name, samples, with_template, media):
    model, row = with_template(FAMILIES[published], published), ROWS[name]
    sample = samples(published, template=template)[name]
    wanted = reference.model_inputs(model, row, media, tools=row.get("tools"))
    decode = reference.load_processor(model).decode
    assert decode(sample.ids.tolist()) == decode(wanted["input_ids"][0])  # For a failure that can be read.
    assert sample.ids.tolist() == wanted["input_ids"][0].tolist()
    ids, labels = wanted["input_ids"][0].tolist(), wanted["labels"][0].tolist()
    if published == "qwen3_thinking_2507":  # Its generation prompt opens the think block.
        opened = reference.load_processor(model).encode(f"{HEADER}<think>\n")
        for stop in (stop for stop in range(len(opened), len(ids)) if ids[stop - len(opened) : stop] == opened):
            labels[stop - 2 : stop] = [NO_TARGET] * 2
    assert sample.targets[:-1].tolist() == labels[1:]


@pytest.mark.parametrize(("template", "published", "name"), [case(*names) for names in DIFFERENCES])
def test_the_deliberate_differences(template, published, name, samples, with_template):
    tokenizer, row = reference.load_processor(with_template(FAMILIES[published], published)), ROWS[name]
    text = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), tokenize=False)
    theirs, ours = DIFFERENCES[template, published, name]
    assert text.count(theirs) == 1
    sample, text = samples(published, template=template)[name], text.replace(theirs, ours)
    assert sample.ids.tolist() == tokenizer.encode(text)
    answers = re.findall(rf"{re.escape(HEADER)}(.*?<\|im_end\|>\n)", text, re.DOTALL)
    assert sample.targets[sample.targets != NO_TARGET].tolist() == tokenizer.encode("".join(answers))


@pytest.mark.parametrize(
    ("template", "published", "thinking"),
    [
        case(template, published, thinking)
        for template, published in [*((None, published) for published in FAMILIES), *NAMED.items()]
        for thinking in ("thinking_on", "thinking_off")
        if thinking == "thinking_on" or FAMILIES[published] == "qwen3"
    ],
)
def test_supervision_starts_where_the_prompt_of_inference_ends(template, published, thinking, samples, with_template):
    keys = {} if thinking == "thinking_on" else {"enable_thinking": False}
    sample = samples(published, template=template, **keys)["system"]
    tokenizer = AutoTokenizer.from_pretrained(with_template(FAMILIES[published], published))
    prompt = sample.ids[: (sample.targets != NO_TARGET).argmax() + 1].tolist()
    question = ROWS["system"]["messages"][:-1]
    assert tokenizer.decode(prompt) == tokenizer.apply_chat_template(
        question, add_generation_prompt=True, tokenize=False, **keys
    )
