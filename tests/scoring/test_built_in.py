"""From texts to scores."""

import json
import random
from pathlib import Path

import pytest

from mmsp.config.keys.metrics import BUILT_IN_SCORES
from mmsp.scoring.answers import Answer
from mmsp.scoring.built_in import built_in_scores, suiting_scores
from mmsp.scoring.choices import read_choices
from mmsp.scoring.numbers import read_number
from mmsp.scoring.time_ranges import TimeRange, read_range, temporal_iou

ANSWERS = json.loads((Path(__file__).parents[1] / "fixtures/option_answers.json").read_bytes())


def answer(text, label, question="", opening="", **columns):
    return Answer.of({"prompt": f"user\n{question}\nassistant\n{opening}", "predict": text, "label": label}, columns)


def scores(text, label, question="", opening="", **columns):
    (row,) = built_in_scores([answer(text, label, question, opening, **columns)], BUILT_IN_SCORES)
    return row.scores


@pytest.mark.parametrize("language", sorted({entry["language"] for entry in ANSWERS["answers"]}))
def test_the_option_is_the_one_that_a_person_would_read(language):
    entries = [entry for entry in ANSWERS["answers"] if entry["language"] == language]
    choices = read_choices([answer(entry["answer"], "A", ANSWERS["questions"][entry["question"]]) for entry in entries])
    read = [(entry["answer"], choice.option) for entry, choice in zip(entries, choices, strict=True)]
    assert read == [(entry["answer"], entry["option"]) for entry in entries]


@pytest.mark.parametrize(
    ("label", "question", "option"),
    [
        *[(label, "plain", "B") for label in ("B", "(B)", "B.", "B. A dog", "<answer>B</answer>", "The answer is B.")],
        *[(label, "animals", "B") for label in ("b", "A dog", "A man leaves first. <answer>B</answer>")],
        *[(label, "lower_case", "B") for label in ("(b)", "b", "b) blue", "blue")],
        ("(a) dark (b) light", "lower_case", None),
        ("Point C", "points", "A"),
        ("A. Point C", "points", "A"),
        ("Both A and B", "both", "C"),
        ("E", "plain", "E"),
        ("A dog", "plain", None),
        ("They take vitamin C", "plain", None),
    ],
)
def test_a_label_names_an_option_in_any_usual_form(label, question, option):
    (choice,) = read_choices([answer(f"I think {option}", label, ANSWERS["questions"][question])])
    assert choice == ((option, option) if option else None)


def test_a_score_applies_only_to_labels_of_its_kind():
    assert scores("a  dog.", "A dog")["exact_match"] == 1
    assert scores("A dog", "") == {"format": 0}
    general = scores("A cat", "A dog").keys()
    assert scores("B", "C").keys() - general == {"choice_accuracy"}
    assert scores("", "3").keys() - general == {"number_accuracy", "relative_accuracy"}
    assert scores("", "3 to 5 s").keys() - general == {"miou", "r@0.3", "r@0.5", "r@0.7", "time_r1_iou"}
    assert scores("", "[1, 2, 3, 4]").keys() - general == {"box_iou", "box_accuracy"}


def test_bleu_and_rouge_are_on_llama_factorys_scale():
    pairs = [("猫在睡觉", "猫在睡觉"), ("abcde fg", "abcde hi"), ("", "x"), (".", "x")]
    same, near, empty, dot = (scores(*pair) for pair in pairs)
    assert [same[name] for name in ("bleu-4", "rouge-1", "rouge-2", "rouge-l")] == pytest.approx([100] * 4)
    assert near["bleu-4"] == pytest.approx(100 * (6 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25)
    assert (near["rouge-1"], near["rouge-2"]) == pytest.approx((50, 0))
    assert set(empty.values()) == set(dot.values()) == {0}


def test_thinking_is_not_scored():
    assert answer("<think>\nA?\n</think>\n\nB", "").reply == "B"
    assert answer("A?\n</think>\n\nB\n", "", opening="<think>\n").reply == "B"
    assert answer("A, or perhaps", "", opening="<think>\n").reply == ""
    assert answer("A", "", opening="<think>\n\n</think>\n\n").reply == "A"
    assert scores("<think>1 to 2 s?</think>3 to 4 s", "<think>5 to 6 s?</think>3 to 4 s")["miou"] == 1


RANGES = {
    (24.3, 30.4): [
        "24.3 - 30.4 seconds",
        "24.3-30.4",
        "24.3 to 30.4",
        "From 24.3s to 30.4s.",
        "24.3 sec \N{EN DASH} 30.4 sec",
        "[24.3, 30.4]",
        "(24.3,30.4)",
        "[[24.3, 30.4]]",
        "24.3, 30.4",
        "**24.3** to **30.4** seconds",
        "<24.3 seconds> to <30.4 seconds>",
        "<time>24.3 - 30.4</time>",
        "between 24.3 and 30.4 seconds",
        "The event 'person opens 2 doors' happens in 24.3 - 30.4 seconds.",
        "It starts at 24.3 seconds and ends at 30.4 seconds.",
        "Start time: 24.3\nEnd time: 30.4",
        '```json\n[{"start_time": 24.3, "end_time": 30.4}]\n```',
        '{"start": "00:24.3", "end": "00:30.4"}',
        "00:00:24,300 --> 00:00:30,400",
        "24300 ms to 30400 ms",
        "事件发生在24.3秒到30.4秒之间。",
        "从第24.3秒开始\N{FULLWIDTH COMMA}到第30.4秒结束",
        "24.3\N{FULLWIDTH TILDE}30.4秒",
        "About 3 to 5 people dance from 24.3 to 30.4.",
        "It happens from 24.3 to 30.4 s. Before that, from 0 to 24.3 s, he waits.",
        "Perhaps 5 to 10 s. No wait, 24.3 to 30.4 s.",
        "He waits from 0 to 5 s. <answer>1 to 2, or rather 24.3 to 30.4</answer>",
        "\\boxed{24.3 - 30.4}",
        "He starts pouring water at around 24.3 seconds and continues until 30.4 seconds.",
        "The video runs from 0.0 to 31.5 seconds. He closes the laptop from 24.3 to 30.4 seconds.",
        "From t=24.3s to t=30.4s.",
        "| Event | Start | End |\n|---|---|---|\n| opens fridge | 24.3 | 30.4 |",
        "She picks it up at the 24.3-second mark and puts it down at the 30.4-second mark.",
        "He turns on the light at 24.3 seconds, and this lasts for about 6.1 seconds.",
    ],
    (65, 130): [
        "1:05 - 2:10",
        "01:05-02:10",
        "1m5s to 2m10s",
        "1分5秒至2分10秒",
        "1 min 5 s to 2 minutes and 10 seconds",
    ],
    (120, 180): ["2 to 3 minutes", "2-3 min", "from the 2nd minute to the 3rd minute", "120 seconds to 3 minutes"],
    (3600, 3725): ["1:00:00 to 1:02:05", "1 hour to 1 h 2 min 5 s"],
    (30, 20): ["30 to 20"],
    (0, 5): ["From the beginning of the video until 5 seconds.", "It happens in the first 5 seconds."],
    None: [
        *("At 24 seconds.", "3 to 5 people", "10-20%", "2024-01-05", "I see 3 dogs and 4 cats.", "[1, 2, 3, 4]", ""),
        "The event does not appear in the 0-30 second clip.",
        "At 24 seconds of the 30-second video.",
        "It happens at 12 seconds and again at 25 seconds.",
        "The clip lasts 30 seconds, and he sits at 45 seconds.",
    ],
}


@pytest.mark.parametrize("expected", RANGES)
def test_a_time_range_is_read_in_its_usual_spellings(expected):
    read = {text: read_range(text) for text in RANGES[expected]}
    assert read == dict.fromkeys(read, pytest.approx(expected))


def test_time_ranges_are_scored_by_their_overlap():
    def of(text, label):
        found = scores(text, label)
        return [found[name] for name in ("miou", "r@0.3", "r@0.5", "r@0.7")]

    assert of("5 to 15", "10 - 20 seconds") == pytest.approx([1 / 3, 1, 0, 0])
    assert of("0.1 to 0.8", "0.1 - 1.1 seconds") == pytest.approx([0.7, 1, 1, 1])
    assert of("20 to 10", "10 - 20 seconds") == of("Never.", "10 - 20 seconds") == [0] * 4
    assert of("0 to 10 s, 10 to 20 s, 20 to 30 s", "10 - 20 seconds") == [0] * 4  # Listing all ranges gains nothing.
    assert of("0 to 10, 20 to 25", "[[0, 10], [20, 30]]") == pytest.approx([0.75, 1, 1, 1])


def test_temporal_iou_equals_a_count_of_seconds():
    chance = random.Random(0)
    for _ in range(300):
        sides = [[TimeRange(*chance.sample(range(20), 2)) for _ in range(chance.randint(1, 3))] for _ in "ab"]
        first, second = ({second for span in side for second in range(*span)} for side in sides)
        if first | second:
            assert temporal_iou(*sides) == pytest.approx(len(first & second) / len(first | second))


@pytest.mark.parametrize(
    ("text", "label", "iou", "accuracy"),
    [
        ('{"bbox_2d": [0, 0, 10, 10]}', "<|box_start|>(0,0),(10,20)<|box_end|>", 0.5, 1),
        ("[5, 5, 15, 15]", "[0, 0, 10, 10]", 25 / 175, 0),
        ("[20, 20, 30, 30] and [0, 0, 10, 10]", '{"boxes": [[0, 0, 10, 10], [20, 20, 30, 30]]}', 1, 1),
        ("[20, 20, 30, 30] and [0, 0, 10, 10]", "[0, 0, 10, 10]", 0.5, 0.5),
        ("[10, 10, 0, 0]", "[0, 0, 10, 10]", 0, 0),
        ('{"x1": 0, "y1": 0, "x2": 10, "y2": 5}', "[0, 0, 10, 10]", 0.5, 1),
        ("Top-left corner: (0, 0), bottom-right corner: (10, 5).", "[0, 0, 10, 10]", 0.5, 1),
        ("[[0, 0], [10, 5]]", "[0, 0, 10, 10]", 0.5, 1),
        ("There is none.", "[0, 0, 10, 10]", 0, 0),
    ],
)
def test_boxes_are_paired_by_their_overlap(text, label, iou, accuracy):
    found = scores(text, label)
    assert (found["box_iou"], found["box_accuracy"]) == pytest.approx((iou, accuracy))


def test_a_box_that_was_not_mapped_back_is_scored_in_the_models_coordinates():
    given = Answer("x1=0, y1=0, x2=500, y2=500", label="[0, 0, 32, 32]", model_label="[0, 0, 500, 500]")
    assert built_in_scores([given], ["box_iou"])[0].scores == {"box_iou": 1}


def test_the_number_is_the_one_that_an_answer_settles_on():
    numbers = {
        "There are **3** dogs in the 10-second clip.": 3,
        "Three.": 3,
        "2 + 2 = 4": 4,
        "The answer is 7, as 3 and 4 show.": 7,
        "$1,234.50": 1234.5,
        "It is \N{MINUS SIGN}5 degrees": -5,
        "\\boxed{\\frac{3}{4}}": 0.75,
        "<answer>1e-3</answer> of 5": 0.001,
        "一共有12个": 12,
        "视频中一共有二十三个人。": 23,
        "I count twenty-three birds.": 23,
        "There are 3 cars: 2 red ones and 1 blue one.": 3,
        "There are 2 cats and 3 dogs, making 5 animals.": 5,
        "There are 2 cats. With the dogs he has 5.": 5,
        "He does 12 push-ups, from 0:05 to 0:40.": 12,
        "The area is 12 square meters (3 m x 4 m).": 12,
        "It is a prime (7).": 7,
        "There are 10 people at first, and only 7 in the end.": 7,
        "There are no dogs in the video.": 0,
        "There is no clear way to tell.": None,
        "Many.": None,
    }
    assert {text: (number := read_number(text)) and number.value for text in numbers} == numbers
    assert scores("3.141", "3.14")["number_accuracy"] == scores("72", "48 + 24\n#### 72")["number_accuracy"] == 1
    assert scores("0.004", "0.001")["number_accuracy"] == 0
    assert [scores(text, "8 m")["relative_accuracy"] for text in ("6", "30", "far")] == [0.75, 0, 0]


def test_the_format_is_one_thought_and_one_answer():
    good = "<think>Hm.\n</think>\n<answer>B</answer>"
    bad = ["<answer>B</answer>", f"So {good}", f"{good} Right?", good * 2, good.removesuffix("</answer>")]
    assert [scores(text, "")["format"] for text in (good, *bad)] == [1, 0, 0, 0, 0, 0]
    assert scores(good.removeprefix("<think>"), "", opening="<think>\n")["format"] == 1


@pytest.mark.parametrize(
    ("problem_type", "text", "label", "value"),
    [
        ("multiple choice", "B", "B", 1),
        ("numerical", "1,000.001", "1000", 1),
        ("regression", "15", "20", 0.75),
        ("OCR", "open the red door", "open a red door", 0.75),
        ("free-form", "dogs running", "dog runs", 1),
        ("other", "B", "B", None),
    ],
)
def test_video_r1_scores_a_row_by_its_type(problem_type, text, label, value):
    found = scores(f"<think>A</think><answer>{text}</answer>", f"<answer>{label}</answer>", problem_type=problem_type)
    assert found.get("video_r1") == value


@pytest.mark.parametrize(
    ("question", "labels", "names"),
    [
        ("Which?\nA. 1\nB. 2", ["A", "2"], "choice_accuracy"),
        ("When does he sit?", ["[1, 2]", "3 to 4"], "miou r@0.3 r@0.5 r@0.7"),
        ("What is the score?", ["1-2", "3-4"], "exact_match"),
        ("Where is the dog?", ["[1, 2, 3, 4]"], "box_iou box_accuracy"),
        ("How many?", ["3", "two"], "number_accuracy"),
        (
            "Describe it.",
            ["A man walks his dog along a river."] * 20 + ["He waits 3 to 5 s."],
            "bleu-4 rouge-1 rouge-2 rouge-l",
        ),
        ("Use <think></think> and <answer></answer>.", ["<answer>B</answer>"], "choice_accuracy format"),
        ("Anything?", [""], ""),
    ],
)
def test_the_scores_that_suit_the_labels(question, labels, names):
    assert suiting_scores([answer("", label, question) for label in labels]) == names.split()


@pytest.mark.parametrize(
    ("text", "iou", "second"),
    [
        ("<think>1 to 2</think><answer>0 to 1, no: 10.0 to 30</answer>", 1 / 3, 1 / 3 * 0.9 * 0.9),
        ("<answer>20 and 40</answer>", 1, 1),
        ("<answer>40 to 20</answer>", 0, 0),
        ("<answer>20 - 40</answer>", 0, 0),
        ("20 to 40", 0, 0),
    ],
)
def test_time_r1s_rewards_read_only_the_form_that_it_asks_for(text, iou, second):
    label = "<answer>20.00 to 40.00</answer>"
    found = scores(text, label, duration=100)
    assert [found["time_r1_iou"], found["time_r1_iou_v2"]] == pytest.approx([iou, second])
    assert "time_r1_iou_v2" not in scores(text, label)


@pytest.mark.parametrize(
    ("text", "label", "solution", "accuracy"),
    [
        ("<think>3?</think><answer>1/2</answer>", "", "<answer> 0.5 </answer>", 1),
        ("<answer>1</answer>", "1", 0, 0),
        ("The answer is B.", "B", None, 1),
        (r"So \boxed{x + 1}.", "", "$x+1$", 1),
        ("<answer>1 + x</answer>", "", "x+1", 0),
        ("<answer>1</answer>", "", None, None),
    ],
)
def test_the_solution_is_its_column_or_else_the_label(text, label, solution, accuracy):
    assert scores(text, label, solution=solution).get("solution_accuracy") == accuracy
