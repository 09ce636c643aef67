"""From texts to scores."""

import json
from pathlib import Path

import pytest

from mmsp.generation.scores import Texts, mean_scores, read_choices, score_rows, without_thinking

ANSWERS = json.loads((Path(__file__).parents[1] / "fixtures/option_answers.json").read_bytes())


@pytest.mark.parametrize("language", sorted({entry["language"] for entry in ANSWERS["answers"]}))
def test_the_option_is_the_one_that_a_person_would_read(language):
    entries = [entry for entry in ANSWERS["answers"] if entry["language"] == language]
    choices = read_choices([Texts(entry["answer"], "A", ANSWERS["questions"][entry["question"]]) for entry in entries])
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
    (choice,) = read_choices([Texts(f"I think {option}", label, ANSWERS["questions"][question])])
    assert choice == ((option, option) if option else None)


def scores_of(pairs):
    return score_rows([Texts(*pair) for pair in pairs])


def test_each_score_is_a_mean_over_the_rows_that_have_it():
    rows = scores_of([("a  dog.", "A dog"), ("A", "A"), ("B", "C"), ("A cat", "A dog")])
    means = mean_scores(rows)
    assert ["choice_accuracy" in row for row in rows] == [False, True, True, False]
    assert (means["exact_match"], means["choice_accuracy"]) == (0.5, 0.5)


def test_bleu_and_rouge_are_on_llama_factorys_scale():
    same, near, empty, dot = scores_of([("猫在睡觉", "猫在睡觉"), ("abcde fg", "abcde hi"), ("", "x"), (".", "x")])
    assert [same[name] for name in ("bleu-4", "rouge-1", "rouge-2", "rouge-l")] == pytest.approx([100] * 4)
    assert near["bleu-4"] == pytest.approx(100 * (6 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25)
    assert (near["rouge-1"], near["rouge-2"]) == pytest.approx((50, 0))
    assert set(empty.values()) == set(dot.values()) == {0}


def test_thinking_is_not_scored():
    assert without_thinking("assistant\n", "<think>\nA?\n</think>\n\nB") == "B"
    assert without_thinking("assistant\n<think>\n", "A?\n</think>\n\nB\n") == "B"
    assert without_thinking("assistant\n<think>\n", "A, or perhaps") == ""
    assert without_thinking("assistant\n<think>\n\n</think>\n\n", "A") == "A"
