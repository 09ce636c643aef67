"""Draws the Answers tab: stored answers with their scores, beside their rows' frames."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from mmsp.commands.preview.answers import Answer, Answers
from mmsp.commands.preview.cards import whole_gallery
from mmsp.commands.preview.elements import folded, problem, section, text
from mmsp.commands.preview.rows import Row, RowReader
from mmsp.console import counted
from mmsp.errors import USER_ERRORS, UserError

_ANSWERS_PER_PAGE = 20
_RowName = tuple[str | None, int | None]


def answers_view(answers: Answers, page: int, reader_of: Callable[[str], RowReader], tokenizer: Any) -> str:
    total = len(answers.worst_first)
    pages = math.ceil(total / _ANSWERS_PER_PAGE)
    if not 1 <= page <= pages:
        raise UserError(f"Page is {page}, and must be from 1 to {pages:,}.")
    shown = answers.worst_first[(page - 1) * _ANSWERS_PER_PAGE :][:_ANSWERS_PER_PAGE]

    fault = answers.fault
    rows: dict[_RowName, Row] = {}
    frames: dict[_RowName, str] = {}
    if not fault:
        try:
            rows, frames = _rows_and_frames(shown, reader_of)
        except USER_ERRORS as error:
            fault = str(error)
    cards = []
    for answer in shown:
        name = answer.dataset, answer.row
        cards.append(_card(_with_texts(answer, rows.get(name), tokenizer), frames.get(name, "")))

    order = f"The lowest {text(answers.score)} comes first." if answers.score else "They have no scores."
    warning = problem(f"The frames cannot be shown. {fault}") if fault else ""
    return warning + section(counted(total, "answer"), "".join(cards), f"{order} This is page {page:,} of {pages:,}.")


def _rows_and_frames(
    answers: Sequence[Answer], reader_of: Callable[[str], RowReader]
) -> tuple[dict[_RowName, Row], dict[_RowName, str]]:
    numbers_by_dataset = defaultdict(set)
    for answer in answers:
        if answer.dataset is not None and answer.row is not None:
            numbers_by_dataset[answer.dataset].add(answer.row)
    rows: dict[_RowName, Row] = {}
    rules = None
    for dataset, numbers in numbers_by_dataset.items():
        reader = reader_of(dataset)
        rules = reader.preprocessor.rules
        rows |= {(dataset, number): row for number, row in reader.rows(numbers).items()}

    def frames_of(row: Row) -> str:
        if row.fault:
            return problem(f"This row can no longer be read: {row.fault}.")
        return "".join(whole_gallery(media, rules) for media in row.records[0].media) if rules else ""

    with ThreadPoolExecutor(4) as pool:
        return rows, dict(zip(rows, pool.map(frames_of, rows.values()), strict=True))


def _with_texts(answer: Answer, row: Row | None, tokenizer: Any) -> Answer:
    """Gives a completion the prompt and the label of its row."""
    if answer.prompt is not None or not row or row.fault:
        return answer
    question = row.records[0].streams[0]
    prompt = tokenizer.decode(question.text_ids[~question.supervised].tolist(), skip_special_tokens=True)
    label = tokenizer.decode(question.text_ids[question.supervised].tolist(), skip_special_tokens=True)
    return answer._replace(prompt=prompt, label=label)


def _card(answer: Answer, frames: str) -> str:
    title = "An answer" if answer.row is None else f"{answer.dataset} row {answer.row}"
    if answer.step is not None:
        title += f", step {answer.step}"
    scores = [f"{text(name)} <b>{value:.3g}</b>" for name, value in answer.scores.items() if value is not None]
    parts = {"prompt": answer.prompt, "answer": answer.text, "label": answer.label}
    texts = []
    for name, words in parts.items():
        if words or name == "answer":
            texts.append(f'<div class="span {name}"><small>{name}</small><div>{folded(words or "")}</div></div>')
    body = f"<div>{''.join(texts)}</div>" + (f"<div>{frames}</div>" if frames else "")
    heading = f'<h4>{text(title)}</h4><p class="scores">{", ".join(scores)}</p>'
    return f'<div class="card">{heading}<div class="pair">{body}</div></div>'
