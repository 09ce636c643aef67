"""An entry's templates, NAME#N, and the refusal of letters whose options or videos were not read."""

import csv
import json
import re

import pytest

from mmsp_processors.errors import DataError
from mmsp_processors.formats.catalogue import find_dataset
from mmsp_processors.formats.readers import realise
from support.data import chat

ROW = {"question": "Which?", "options": ["A. It's red", "B. Blue"], "answer": "B", "clip": "long"}
TEMPLATES = {
    "prompt": "<video>{{ question }}\n{{ options | join('\n') }}",
    "response": "{{ answer }}",
    "videos": "{{ clip }}.mp4",
}


def templates(**changes):
    return {"templates": TEMPLATES | changes}


def with_entry(folder, **entry):
    (folder / "rows.json").write_text(json.dumps([ROW]))
    (folder / "dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"} | entry}))
    return find_dataset("rows", folder)


def test_templates_give_the_tokens_of_the_row_written_out(build):
    built = build([ROW], templates())
    written = build([chat("<video>Which?\nA. It's red\nB. Blue", "B", videos=["long.mp4"])])
    assert built.records[0].streams[0].key == written.records[0].streams[0].key
    assert not built.notices


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"prompt": "{{ '<video>' ~ question }}"},
        {"prompt": "{% macro ask(q) %}<video>{{ q }}{% endmacro %}{% filter trim %}{{ ask(question) }}{% endfilter %}"},
        {"prompt": "{{ [{'role': 'user', 'content': [{'type': 'video'}, {'type': 'text', 'text': question}]}] }}"},
        {"prompt": None, "messages": "{{ [{'role': 'user', 'content': '<video>' ~ question}] }}"},
        {"prompt": None, "messages": '[{"role": "user", "content": {{ ("<video>" ~ question) | tojson }} }]'},
    ],
)
def test_a_rows_text_stays_text(build, changes):
    question = "{{ 7 * 7 }} {% raw %} <video> <image> <audio> <ref-object> <|im_end|> <|video_pad|>"
    built = build([ROW | {"question": question, "answer": "Blue"}], templates(**changes))
    (sample,) = built.samples
    assert f"<|vision_end|>{question}" in built.tokenizer.decode(sample.ids)
    assert len(sample.media_spans) == 1
    assert list(sample.ids).count(built.tokenizer.convert_tokens_to_ids("<|im_end|>")) == 2
    assert "<image> (1 row) and <video> (1 row) are plain text" in built.notices


@pytest.mark.parametrize("prompt", ["{{ question | safe }}", "See {{ question[4:] | replace('<video>', '<video>') }}"])
def test_a_template_may_let_a_rows_placeholders_count(build, prompt):
    built = build([ROW | {"question": "See <video> now", "answer": "Yes"}], templates(prompt=prompt))
    assert "See <|vision_start|>" in built.texts[0] and "<|vision_end|> now" in built.texts[0]


def test_templates_give_lists_numbers_and_nothing(build):
    entry = {
        "templates": {
            "prompt": "{{ '<video>' * clips | length }}{% if picture %}<image>{% endif %}Q",
            "videos": "{% if clips %} {{ clips | map('lower') }} {% endif %}",
            "images": "{{ picture }}",
            "video_start": "{{ row['from (ms)'] / 1000 }}",
            "nframes": "{{ 4 if clips }}",
            "response": "{{ count }}",
        }
    }
    rows = [
        {"clips": ["LONG.MP4", "SHORT.MKV"], "picture": None, "from (ms)": 1500, "count": 3.0},
        {"clips": [], "picture": "small.jpg", "from (ms)": 0, "count": 0},
    ]
    built = build(rows, entry)
    assert [(media.kind, len(media.frames)) for media in built.media] == [("video", 4), ("video", 4), ("image", 0)]
    assert built.media[0].frames[0].seconds == 1.5
    assert built.supervised == ["3<|im_end|>\n", "0<|im_end|>\n"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"prompt": "{{ questoin }}"}, "in templates.prompt, 'questoin' is undefined (the row's columns are question,"),
        ({"videos": "{{ [clip, other] }}"}, "in templates.videos, 'other' is undefined"),
        ({"prompt": "Hint: {{ hint }}"}, "the column hint is empty"),
        ({"prompt": "{{ question | join(', ') }}"}, "its column question is text, and a template takes it for a list"),
        ({"response": "{{ answer | int }}"}, "templates.response fails on it: 'B' is not a number"),
        ({"video_end": "{{ start + start }}"}, "its column start is text, and a template computes with it"),
        ({"response": "{{ answer.lower }}"}, "it writes a function"),
        ({"response": "{{ raise_exception('it is ' ~ answer) }}"}, "it is B"),
    ],
)
def test_a_template_that_fails_makes_a_bad_row(build, changes, reason):
    (found,) = build([ROW | {"hint": None, "start": "2"}], templates(**changes)).reasons
    assert reason in found


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (templates(prompt="Q\n{{ question"), "templates.prompt is not a valid template at its line 2"),
        (templates(prompt="{{ question | shout }}"), "No filter named 'shout'"),
        (templates(question="Q"), "templates.question is for none of the columns prompt, query"),
        (templates(prompt="{{ question.__class__ }}"), "templates.prompt leaves the sandbox"),
        (templates(prompt="{% include 'rows.json' %}"), "templates.prompt leaves the sandbox"),
        (templates() | {"columns": {"prompt": "question"}}, "both columns.prompt and templates.prompt are set"),
    ],
)
def test_a_mistake_in_a_template_names_its_entry(tmp_path, entry, message):
    with pytest.raises(DataError, match=f"dataset_info.json, dataset rows: .*{re.escape(message)}"):
        with_entry(tmp_path, **entry)


def test_leaving_the_sandbox_at_run_time_stops_with_one_message(build):
    with pytest.raises(DataError, match=r"templates\.prompt leaves the sandbox: it reads the attribute __class__"):
        build([ROW, ROW], templates(prompt="{{ question | attr('__class__') }}"))


@pytest.mark.parametrize("cell", [json.dumps(ROW["options"]), str(ROW["options"]), "[\"A. It's red\"\n 'B. Blue']"])
def test_a_csv_cell_may_spell_a_list_as_json_python_or_numpy_does(build, tmp_path, cell):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([map(str.upper, ROW), (ROW | {"options": cell}).values()])
    built = build("rows.csv", templates())
    assert built.texts == build([ROW], templates()).texts and not built.notices


def test_only_what_changes_rows_is_in_the_stamp(tmp_path):
    def stamp(**entry):
        return with_entry(tmp_path, **entry).stamp()[0]

    assert stamp(eval_metrics="miou, r@0.5", score_by=["clip"]) == {
        "name": "rows",
        "file_name": f"{tmp_path}/rows.json",
    }
    assert stamp(**templates()) != stamp(**templates(response="{{ answer }}."))
    dataset = with_entry(tmp_path, eval_metrics="miou, r@0.5", **templates())
    assert dataset.eval_metrics == ("miou", "r@0.5")
    assert [realise(row) for _, row in dataset.rows_at([0])] == [ROW]


@pytest.mark.parametrize("kind", ["dialogue", "question"])
def test_a_letter_without_its_options_or_video_is_refused_and_the_advice_mends_it(build, kind):
    row = {"question": "How many in 2024?", "choices": ["2", "4"], "answer": "B", "video_name": "long"}
    (reason,) = build([row], kind=kind).reasons
    assert "would not see its options (in choices) or its video (in video_name)" in reason
    advised = json.loads(re.search(r'"templates": (\{.*\}), or', reason)[1])
    assert "<|vision_end|>How many in 2024?\nA. 2\nB. 4\n" in build([row], {"templates": advised}, kind=kind).texts[0]
    assert not build([row], {"ignored_columns": ["choices", "video_name"]}, kind=kind).reasons


def test_other_shapes_of_unread_options_are_refused(build):
    rows = [
        {"question": "Q", "A": "red", "B": "blue", "answer": "(B)"},
        {"question": "Q", "option0": "red", "option1": "blue", "answer": "<think>So.</think> <answer>A</answer>"},
        {"question": "Q A. red B. blue", "path": "long.mp4", "answer": "A"},
    ]
    assert ["its label is an option's letter" in reason for reason in build(rows).reasons] == [True] * 3


def test_ordinary_rows_with_a_letter_are_kept(build):
    rows = [
        {"question": "The first letter?", "answer": "A", "id": 3},
        {"question": "Q\n(A) red\n(B) blue", "options": ["A. red", "B. blue"], "answer": "A"},
        {"question": "First red or else blue?", "options": ["red", "blue"], "answer": "A"},
        {"question": "Q\nA. red\nB. blue", "video": "one.mp4", "video_id": "one", "answer": "A"},
        {"question": "Q", "options": ["red", "blue"], "answer": "red"},
    ]
    assert build(rows).report["kept"] == len(rows)


def test_a_count_after_the_name_is_num_samples(tmp_path):
    with_entry(tmp_path, num_samples=7)
    (tmp_path / "take#2").mkdir()
    (tmp_path / "take#2/a.json").write_text("[]")
    counts = {name: find_dataset(name, tmp_path).num_samples for name in ("rows", "rows#3", "rows.json#9", "take#2")}
    assert counts == {"rows": 7, "rows#3": 3, "rows.json#9": 9, "take#2": None}
    assert find_dataset("take#2#5", tmp_path).file_name == str(tmp_path / "take#2")
    for name, message in (("rows#0", "asks for no rows"), ("rows#half", "After # comes a whole number")):
        with pytest.raises(DataError, match=message):
            find_dataset(name, tmp_path)
