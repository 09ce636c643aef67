"""The scores of rows that have several samples."""

import pytest

from mmsp import compare, score
from mmsp.scoring.chance import estimate
from mmsp.scoring.coverage import count_rows, describe_coverage
from mmsp.scoring.folder import read_results, write_lines, write_origin
from mmsp.scoring.functions import TrainerState
from mmsp.scoring.metrics import Metrics


def lines_of(*rows):
    """Each row is its label, and then its samples."""
    return [
        {"dataset": "d", "row": row, "sample": sample, "prompt": "Q?", "predict": text, "label": label, "group": row}
        for row, (label, *texts) in enumerate(rows)
        for sample, text in enumerate(texts)
    ]


def scored(lines, *names):
    return Metrics(asked=names).score(lines, [{} for _ in lines], TrainerState())


@pytest.mark.parametrize(
    ("name", "row", "mean", "highest", "majority"),
    [
        ("choice_accuracy", ("B", "B", "The answer is B.", "A", "C"), 0.5, 1, 1),
        ("choice_accuracy", ("B", "B", "A", "(A)", "C"), 0.25, 1, 0),
        ("choice_accuracy", ("B", "B", "Hm.", "Hm.", "Hm."), 0.25, 1, 1),
        ("choice_accuracy", ("B", "B", "A", "Hm.", "Hm."), 0.25, 1, 0.5),
        ("choice_accuracy", ("B", "Hm.", "Hm.", "Hm.", "Hm."), 0, 0, 0),
        ("number_accuracy", ("3", "three", "It is 3.0", "4", "5"), 0.5, 1, 1),
        ("exact_match", ("A dog", "a dog.", "<think>Cat?</think>A dog", "A cat", "A cow"), 0.5, 1, 1),
    ],
)
def test_samples_vote_with_what_is_read_from_them(name, row, mean, highest, majority):
    values = scored(lines_of(row), name).values
    assert values == {name: mean, f"{name}_pass@4": highest, f"{name}_maj@4": majority}


def test_a_graded_score_has_its_highest_and_no_vote():
    values = scored(lines_of(("0 to 4 s", "0 to 2 s", "0 to 1 s")), "miou", "r@0.5").values
    assert values == {"miou": 0.375, "miou_max@2": 0.5, "r@0.5": 0.5, "r@0.5_pass@2": 1}


def test_repeating_an_answer_narrows_no_interval_and_counts_no_row_twice():
    said = "BABBAABABB"
    lines = lines_of(*(("B", *letter * 8) for letter in said), ("", *"B" * 8))
    scores = scored(lines, "choice_accuracy")
    assert scores.estimates["choice_accuracy"] == estimate([letter == "B" for letter in said], range(10))
    counts = count_rows(scores.lines, skipped=0, beyond_limit=0)
    assert [counts[name] for name in ("samples", "labelled_samples", "choice_samples", "answers")] == [11, 10, 10, 88]
    assert next(describe_coverage(scores, counts)).startswith("The scores cover 10 of 11 rows, and leave out 1 row")


def test_stored_samples_are_scored_again_and_compared_by_their_rows(tmp_path, capsys):
    folders = {"one": [("B", "A")] * 12, "three": [("B", "A", "B", "B")] * 12}
    for name, rows in folders.items():
        (tmp_path / name).mkdir()
        write_origin(tmp_path / name, {})
        write_lines(tmp_path / name, lines_of(*rows))
        assert score.main([str(tmp_path / name), "eval_metrics=choice_accuracy"]) == 0
    assert read_results(tmp_path / "three")["scores"]["choice_accuracy_maj@3"]["rows"] == 12
    capsys.readouterr()
    assert compare.main([str(tmp_path / name) for name in folders]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "choice_accuracy_pass@3 - 1.0000" in printed
    assert "on the 12 rows that both have answered: choice_accuracy +0.6667 beyond chance" in printed
