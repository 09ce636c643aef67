"""From texts to scores."""

import pytest

from mmsp.generation.scores import mean_scores, score_rows, without_thinking


@pytest.mark.parametrize(
    ("answer", "label", "is_right"),
    [
        ("B", "B", True),
        ("The best answer is (C).", "C. A dog", True),
        ("Answer: D", "(D)", True),
        ("Best option: C", "C.", True),
        ("A. Or B", "B", False),
        ("I think E", "E", True),
        ("no idea", "A", False),
        ("", "A", False),
    ],
)
def test_the_first_options_letter_counts(answer, label, is_right):
    assert score_rows([(answer, label)])[0]["choice_accuracy"] == is_right


def test_each_score_is_a_mean_over_the_rows_that_have_it():
    rows = score_rows([("a  dog.", "A dog"), ("A", "A"), ("B", "C"), ("A cat", "A dog")])
    means = mean_scores(rows)
    assert ["choice_accuracy" in row for row in rows] == [False, True, True, False]
    assert (means["exact_match"], means["choice_accuracy"]) == (0.5, 0.5)


def test_bleu_and_rouge_are_on_llama_factorys_scale():
    same, near, empty, dot = score_rows([("猫在睡觉", "猫在睡觉"), ("abcde fg", "abcde hi"), ("", "x"), (".", "x")])
    assert [same[name] for name in ("bleu-4", "rouge-1", "rouge-2", "rouge-l")] == pytest.approx([100] * 4)
    assert near["bleu-4"] == pytest.approx(100 * (6 / 8 * 5 / 7 * 4 / 6 * 3 / 5) ** 0.25)
    assert (near["rouge-1"], near["rouge-2"]) == pytest.approx((50, 0))
    assert set(empty.values()) == set(dot.values()) == {0}


def test_thinking_is_not_scored():
    assert without_thinking("assistant\n", "<think>\nA?\n</think>\n\nB") == "B"
    assert without_thinking("assistant\n<think>\n", "A?\n</think>\n\nB\n") == "B"
    assert without_thinking("assistant\n<think>\n", "A, or perhaps") == ""
    assert without_thinking("assistant\n<think>\n\n</think>\n\n", "A") == "A"
