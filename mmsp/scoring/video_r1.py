"""Video-R1's accuracy, which scores each row in the way that its column `problem_type` names."""

from statistics import fmean

from mmsp.errors import require_extra
from mmsp.scoring.answers import Answer, final_part
from mmsp.scoring.choices import Choice
from mmsp.scoring.numbers import number_scores

_NUMBER_SCORES = {"numerical": "number_accuracy", "regression": "relative_accuracy"}


def _word_accuracy(reply: str, label: str) -> float:
    """Returns 1 less the word error rate, and at least 0."""
    require_extra("nltk", "metrics", "Scoring Video-R1's OCR rows")
    from nltk import edit_distance

    words = label.split()
    return max(0.0, 1 - edit_distance(reply.split(), words) / max(1, len(words)))


def _mean_rouge(reply: str, label: str) -> float:
    require_extra("rouge_score", "metrics", "Scoring Video-R1's free-form rows")
    from rouge_score.rouge_scorer import RougeScorer

    scores = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True).score(label, reply)
    return fmean(score.fmeasure for score in scores.values())


def video_r1_accuracy(answer: Answer, choice: Choice | None) -> float | None:
    """Returns None for a row of another type, or one whose label does not suit its type."""
    problem_type = str(answer.columns.get("problem_type")).strip().casefold()
    reply = final_part(answer.reply)
    label = final_part(answer.expected)
    if problem_type == "multiple choice":
        return float(choice.is_right) if choice else None
    if problem_type in _NUMBER_SCORES:
        return number_scores(answer).get(_NUMBER_SCORES[problem_type])
    if problem_type == "ocr":
        return _word_accuracy(reply, label)
    if problem_type == "free-form":
        return _mean_rouge(reply, label)
    return None
