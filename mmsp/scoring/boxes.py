"""Scores an answer's boxes by their overlap with its label's."""

import re

import numpy as np

from mmsp.scoring.answers import Answer, final_part, without_thinking
from mmsp_processors.text.coordinates import find_coordinates

_THRESHOLD = 0.5
_NUMBER = r"(\d{1,9}(?:\.\d+)?)"
_CORNER = rf"[(\[]\s*{_NUMBER},\s*{_NUMBER}\s*[)\]]"
_NAMED = [rf"\b{axis}_?(?:{end})\W{{1,6}}{_NUMBER}" for end in ("1|min", "2|max") for axis in "xy"]
# These spell a box as x1=1, y1=2, x2=3, y2=4, or as two corners.
_LOOSE_BOXES = (re.compile(r"\W{1,20}".join(_NAMED), re.IGNORECASE), re.compile(rf"{_CORNER}[^\d(\[]{{0,60}}{_CORNER}"))


def read_boxes(text: str) -> np.ndarray:
    """Returns [boxes, 4]: the left, top, right and bottom of each box in the text."""
    lists = [numbers for numbers in find_coordinates(final_part(text), "boxes") if len(numbers) % 4 == 0]
    return np.array([number for numbers in lists for number in numbers], dtype=float).reshape(-1, 4)


def _read_loose_boxes(text: str) -> np.ndarray:
    """Returns [boxes, 4], in spellings that only an answer may have, since in a label they could be something else."""
    boxes = [numbers for pattern in _LOOSE_BOXES for numbers in pattern.findall(final_part(text))]
    return np.array(boxes, dtype=float).reshape(-1, 4)


def _areas(boxes: np.ndarray) -> np.ndarray:
    sides = boxes[..., 2:] - boxes[..., :2]
    return sides.clip(min=0).prod(axis=-1)


def _ious(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Returns [first boxes, second boxes]."""
    top_left = np.maximum(first[:, None, :2], second[None, :, :2])
    bottom_right = np.minimum(first[:, None, 2:], second[None, :, 2:])
    shared = _areas(np.concatenate([top_left, bottom_right], axis=-1))
    union = _areas(first)[:, None] + _areas(second)[None, :] - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def box_scores(answer: Answer) -> dict[str, float]:
    """Pairs the boxes so that they overlap most. A box of either text that has no partner counts as 0."""
    from scipy.optimize import linear_sum_assignment

    label = read_boxes(answer.expected)
    if not len(label):
        return {}
    given = read_boxes(answer.reply)
    if not len(given):
        # These were not mapped back to the dataset's coordinates, so the label is taken in the model's.
        given = _read_loose_boxes(answer.reply)
        label = read_boxes(without_thinking(answer.model_label or answer.label))
    ious = _ious(given, label)
    paired = ious[linear_sum_assignment(ious, maximize=True)]
    count = max(len(given), len(label))
    return {"box_iou": float(paired.sum() / count), "box_accuracy": float((paired >= _THRESHOLD).sum() / count)}


def is_box_row(answer: Answer) -> bool:
    return bool(_areas(read_boxes(answer.expected)).any())
