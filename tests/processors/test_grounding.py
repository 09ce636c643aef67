"""Boxes and points follow the resized picture, in the coordinates of the model's family."""

import json
import random
import re

import pytest
from PIL import Image

from mmsp.commands.answer.parts import load_questions
from mmsp.commands.assembly import open_source
from mmsp.config import load_config
from mmsp.generation.answers import Answer, AnswerId
from mmsp.scoring.functions import TrainerState
from mmsp_processors.errors import DataError
from mmsp_processors.store import survey
from support.data import chat

PIXELS, THOUSANDTHS = "qwen2_5_vl", "qwen3_vl"
BOX = (1500, 800, 1900, 1060)
# The 1920 x 1080 picture is resized to 1008 x 560.
WRITTEN = {PIXELS: (788, 415, 998, 550), THOUSANDTHS: (781, 741, 990, 981), "qwen2_vl": (781, 741, 990, 981)}
JSON = '[{"bbox_2d": [%s, %s, %s, %s], "label": "2 cats"}]'
MARKERS = "<|box_start|>(%s,%s),(%s,%s)<|box_end|>"


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for name, size in {"wide": (1920, 1080), "small": (640, 480)}.items():
        Image.new("RGB", size).save(folder / f"{name}.jpg")
    return {path.stem: str(path) for path in folder.iterdir()}


@pytest.fixture
def row(pictures):
    def make(answer, prompt="Where?", on=("wide",), **columns):
        return chat("<image>" * len(on) + prompt, answer, images=[pictures[name] for name in on], **columns)

    return make


def answers(built):
    assert not built.reasons
    return [text.removesuffix("<|im_end|>\n") for text in built.supervised]


@pytest.mark.parametrize("family", WRITTEN)
def test_typed_boxes_and_points_follow_the_picture(family, row, build):
    forms = [
        JSON,
        MARKERS,
        "{'point_2d': [[%s, %s], [%s, %s]]} at 12:30, [1, 2]",
        "<box>[[%s, %s, %s, %s]]</box>",
        '<points x1="%s" y1="%s" x2="%s" y2="%s" alt="2">cats</points>',
        '<p data-bbox="%s %s %s %s">',
        "drag(start_box='(%s,%s)', end_box='(%s,%s)')",
    ]
    built = build([row(form % BOX) for form in forms], family=family)
    assert answers(built) == [form % WRITTEN[family] for form in forms]
    assert "the boxes are read as pixels of the file" in built.notices


def test_boxes_follow_what_cutoff_len_leaves_of_the_picture_in_prompts_and_both_answers(row, build):
    pair = row(JSON % BOX, MARKERS % BOX, rejected_response=JSON % (0, 0, 2500, 1080))
    built = build([pair], kind="pair", cutoff_len=200)
    width, height = built.media[0].columns * 28, built.media[0].rows * 28
    box = tuple(round(number * scale) for number, scale in zip(BOX, [width / 1920, height / 1080] * 2, strict=True))
    assert width < 500 and max(map(len, built.samples)) <= 200
    assert answers(built) == [JSON % box, JSON % (0, 0, width, height)] and MARKERS % box in built.texts[0]


@pytest.mark.parametrize("template", [None, "qwen3_5"])
def test_a_calls_point_lies_in_the_latest_picture(template, pictures, build):
    def click(*point):
        return {"role": "tool_call", "name": "click", "arguments": {"coordinate": point}}

    steps = [*chat("<image>Go")["messages"], click(1920, 540), {"role": "tool", "content": "<image>"}, click(320, 480)]
    built = build([{"messages": steps, "images": [pictures["wide"], pictures["small"]]}], template=template)
    assert re.findall(r"\[\d+, \d+\]", built.supervised[0]) == ["[1008, 280]", "[322, 476]"]


def test_a_videos_boxes_follow_its_frames(build):
    built = build([chat("<video>", JSON % (0, 28, 42, 56), videos=["long.mp4"])], {"boxes": "pixels"}, THOUSANDTHS)
    assert answers(built) == [JSON % (0, 500, 500, 1000)]


@pytest.mark.parametrize(
    ("boxes", "typed", "in_pixels", "in_thousandths"),
    [
        ("pixels", "[0, 270, 960, 540]", "[0, 140, 504, 280]", "[0, 250, 500, 500]"),
        ("norm1000", "At (500, 250.0).", "At (504, 140).", "At (500, 250.0)."),
        ("norm1", "[0.5, 0.25]", "[504, 140]", "[500, 250]"),
        ("as_typed", JSON % BOX, JSON % BOX, JSON % BOX),
    ],
)
def test_an_entry_says_what_boxes_refer_to(boxes, typed, in_pixels, in_thousandths, row, build):
    for family, written in ((PIXELS, in_pixels), (THOUSANDTHS, in_thousandths)):
        built = build([row(typed), chat("Q", typed)], {"boxes": boxes}, family)
        assert answers(built) == [written, typed] and not built.notices


def test_an_unmarked_list_is_a_box_only_where_a_prompt_asks_for_one(row, build):
    rows = [row(str(list(BOX)), "Give its bounding box."), row(str(list(BOX)), "Which years?")]
    assert answers(build(rows)) == [str(list(WRITTEN[PIXELS])), str(list(BOX))]


@pytest.mark.parametrize("workers", [1, 2])
def test_a_late_row_decides_for_the_whole_dataset(workers, row, build):
    rows = [row(JSON % (0, 0, 960, 540)), *[chat("Q", "A")] * 400, row(JSON % BOX)]
    written = answers(build(rows, workers=workers))
    assert (written[0], written[-1]) == (JSON % (0, 0, 504, 280), JSON % WRITTEN[PIXELS])


def spread(width, height):
    draw = random.Random(0)
    return [(0, 0, draw.randint(1, width), draw.randint(1, height)) for _ in range(40)]


@pytest.mark.parametrize(
    ("picture", "boxes", "units"),
    [
        ("small", [(0, 0, 100, 100), (0, 0, 900, 700)], "thousandths"),
        ("small", [(0.1, 0.2, 0.5, 1)], "fractions"),
        ("small", spread(640, 480), "pixels"),
        ("wide", spread(1000, 1000), "thousandths"),
        ("wide", [*spread(1000, 1000), BOX], "pixels"),
    ],
)
def test_the_boxes_show_what_they_refer_to(picture, boxes, units, row, build):
    assert f"are read as {units}" in build([row(JSON % box, on=[picture]) for box in boxes]).notices


@pytest.mark.parametrize(
    "boxes",
    [
        [("wide", (10, 20, 300, 400))],
        [("wide", BOX), ("small", (0, 0, 900, 700))],
        [("wide", BOX), ("wide", (0.1, 0.2, 0.5, 0.6))],
    ],
)
def test_boxes_that_do_not_show_it_are_refused_with_the_key(boxes, row, build):
    with pytest.raises(DataError, match=r'in row 0, whose picture is 1920 x 1080\..* set "boxes" to "pixels"'):
        build([row(JSON % box, on=[picture]) for picture, box in boxes])


def test_a_box_outside_its_picture_or_in_no_single_one_makes_a_bad_row(row, build):
    rows = [row(JSON % BOX, on=["small"]), row(JSON % (1, 2, 3, 4), on=["wide", "small"])]
    outside, unplaced = build(rows, {"boxes": "pixels"}).reasons
    assert "lies outside 640 x 480" in outside and "any of 2 pictures" in unplaced


def test_a_dataset_without_boxes_is_not_surveyed(row, build, monkeypatch):
    monkeypatch.setattr(survey, "_survey", None)
    assert answers(build([row("The point (3, 4)."), chat("Q", JSON % BOX)])) == ["The point (3, 4).", JSON % BOX]


@pytest.mark.parametrize("family", [PIXELS, THOUSANDTHS])
def test_objects_are_written_as_in_ms_swift(family, row, build):
    objects = {"ref": ["cat", "dog"], "bbox": [[1900, 1060, 1500.0, 800], [320, 120]], "image_id": [1, 0]}
    fractions = {"bbox": [[0.5, 0.25]], "bbox_type": "norm1"}
    rows = [
        row("<bbox> <ref-object><bbox>", "Find <ref-object>", ["small", "wide"], objects=objects),
        row("<bbox>", on=["small"], objects=json.dumps(fractions)),
    ]
    built = build(rows, family=family)
    point = "<|box_start|>(322,119)<|box_end|>" if family == PIXELS else "<|box_start|>(500,250)<|box_end|>"
    assert answers(built) == [f"{MARKERS % WRITTEN[family]} <|object_ref_start|>dog<|object_ref_end|>{point}", point]
    assert "Find <|object_ref_start|>cat<|object_ref_end|>" in built.texts[0] and not built.notices


def test_objects_in_json_are_plain_throughout_the_dataset(row, build):
    objects = {"ref": ["2 cats"], "bbox": [BOX]}
    none = row("No <ref-object>", objects=objects)
    rows = [none, row('[{"bbox_2d": <bbox>, "label": "<ref-object>"}]', objects=objects)]
    assert answers(build(rows)) == ["No 2 cats", JSON % WRITTEN[PIXELS]]
    assert answers(build([none], {"bbox_format": "new"})) == ["No 2 cats"]


def test_each_side_of_a_pair_takes_its_objects_from_the_start(row, build):
    pair = row("<bbox>", objects={"bbox": [BOX]}, rejected_response="No, <bbox>")
    other = row("<bbox>", objects={"bbox": [BOX]}, rejected_objects={"bbox": [[0, 0, 1920, 1080]]})
    box = MARKERS % WRITTEN[PIXELS]
    assert answers(build([pair, other], kind="pair")) == [box, f"No, {box}", box, MARKERS % (0, 0, 1008, 560)]


@pytest.mark.parametrize(
    ("family", "mapped"), [(PIXELS, (1501, 800, 1901, 1061)), (THOUSANDTHS, (1500, 800, 1901, 1059))]
)
def test_predictions_and_labels_are_in_the_datasets_coordinates(family, mapped, row, tiny, dataset):
    rows = [row(JSON % BOX), row("<bbox>", objects={"bbox": [BOX]}), row("")]
    config = load_config(model_name_or_path=str(tiny(family)), **dataset(rows))
    questions = load_questions(config, open_source(config), None)
    said = [form % WRITTEN[family] + "<|im_end|>" for form in (JSON, MARKERS, JSON)]
    generated = {AnswerId(place, 0): Answer(questions.tokenizer.encode(text)) for place, text in enumerate(said)}
    typed, from_objects, alone = questions.lines(generated, skip_special_tokens=True)
    assert (typed["label"], typed["predict"], alone["predict"]) == (JSON % BOX, JSON % mapped, JSON % mapped)
    assert (from_objects["label"], from_objects["predict"]) == tuple(
        "({},{}),({},{})".format(*box) for box in (BOX, mapped)
    )
    scores = questions.metrics.score([typed, from_objects, alone], questions.columns, TrainerState()).values
    assert scores["exact_match"] == 1 and 0.98 < scores["box_iou"] < 1  # Mapping back rounds the boxes.


def prompt_of(built):
    return built.texts[0].rpartition("[assistant")[0]


NEXT_TO = 'What is next to {"bbox_2d": [%s, %s, %s, %s]}?'
LABELS = [JSON % BOX, JSON % (600, 10, 900, 950), ""]


@pytest.mark.parametrize("label", LABELS)
def test_only_the_prompts_show_what_a_questions_boxes_refer_to(label, row, build):
    with pytest.raises(DataError, match=r'The boxes in the prompts .* set "boxes" to "pixels"'):
        build([row(label, NEXT_TO % (100, 100, 500, 500))], kind="question")
    assert NEXT_TO % WRITTEN[PIXELS] in prompt_of(build([row(label, NEXT_TO % BOX)], kind="question"))


@pytest.mark.parametrize("entry", [None, {"boxes": "pixels"}])
def test_a_labels_objects_do_not_hide_a_box_in_its_prompt(entry, row, build):
    prompt = f"Give the bounding box next to {list(BOX)}"
    for asked in (row("<bbox>", prompt, objects={"bbox": [BOX]}), row("", prompt)):
        assert str(list(WRITTEN[PIXELS])) in prompt_of(build([asked], entry, kind="question"))


def test_a_label_does_not_choose_how_a_prompts_objects_are_written(row, build):
    rows = [row('{"bbox_2d": <bbox>}', "Find <ref-object>", objects={"ref": ["cats"], "bbox": [BOX]})]
    with pytest.raises(DataError, match='set "bbox_format" to "new"'):
        build(rows, kind="question")
    assert "Find cats" in prompt_of(build(rows, {"bbox_format": "new"}, kind="question"))


def test_held_out_rows_are_read_as_training_read_them(row, tiny, dataset):
    rows = [row(JSON % BOX, NEXT_TO % (0, 0, 960, 540)), row("None.", NEXT_TO % (0, 0, 960, 540))]
    config = load_config(model_name_or_path=str(tiny(PIXELS)), val_size=1, **dataset(rows))
    questions = load_questions(config, open_source(config), {config.dataset[0]: [1]})
    (line,) = questions.unanswered_lines()
    assert NEXT_TO % (0, 0, 504, 280) in line["prompt"]
