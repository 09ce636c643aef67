"""Has a reward model score the samples of a prediction, or the answers that a dataset's rows hold themselves."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from mmsp.commands.answer.reward_model import compute_rewards, make_answer_encoder
from mmsp.commands.results.finding import Found
from mmsp.config.keys.metrics import REWARD
from mmsp.console import counted, say
from mmsp.data.conversations import ReadRow, read_again
from mmsp.distributed.world import World
from mmsp.errors import UserError
from mmsp.generation.questions import Questions
from mmsp.progress import working
from mmsp.scoring.answers import Answer, Line
from mmsp.scoring.samples import samples_by_row
from mmsp_processors.conversation import Conversation
from mmsp_processors.errors import RowError
from mmsp_processors.samples.stream import Record
from mmsp_processors.text.answered import each_branch, style_of_answers, with_answer
from mmsp_processors.text.grounding import BoxStyle

# A pair's scores have the names that they have in the log of stage rm.
PAIR_SCORES = ("rewards/accuracies", "rewards/margins", "rewards/chosen", "rewards/rejected")


class _Answers(NamedTuple):
    """The answers to one row's prompt."""

    dataset: str
    row: int
    conversations: list[Conversation]  # Each has one branch.
    boxes: BoxStyle | None


def with_rewards(found: Found, questions: Questions, lines: Sequence[Line], folder: Path, world: World) -> list[Line]:
    """Returns a prediction's lines with the score `reward`. All ranks call it."""
    rules = questions.preprocessor.rules
    pixel_boxes = bool(rules and rules.pixel_boxes)
    rows = zip(read_again(questions.preprocessor, questions.rows), samples_by_row(lines), strict=True)
    answers = (_samples_of(row, samples, pixel_boxes) for row, samples in rows)
    rewards = [reward for of_row in _rewards(found, answers, questions, folder, world) for reward in of_row]
    return [
        line | {"scores": {} if reward is None else {REWARD: reward}}
        for line, reward in zip(lines, rewards, strict=True)
    ]


def _samples_of(row: ReadRow, samples: Sequence[Line], pixel_boxes: bool) -> _Answers:
    conversations = [with_answer(row.question, Answer.of(line, {}).text) for line in samples]
    boxes = style_of_answers(row.boxes, row.question, pixel_boxes) if row.boxes else None
    return _Answers(row.dataset, row.number, conversations, boxes)


def rewarded_rows(found: Found, questions: Questions, folder: Path, world: World) -> list[Line]:
    """Returns a line for each row, with its own answer as `predict` and with its rewards. All ranks call it."""
    answers = map(_own_answers, read_again(questions.preprocessor, questions.rows))
    rewards = _rewards(found, answers, questions, folder, world)
    return [_own_line(line, of_row) for line, of_row in zip(questions.unanswered_lines(), rewards, strict=True)]


def _own_answers(row: ReadRow) -> _Answers:
    try:
        pair = row.as_pair()
    except RowError as error:
        say(f"Warning: {row.dataset} row {row.number} gets no rewards: {error}.")
        return _Answers(row.dataset, row.number, [], row.boxes)
    has_answer = row.question.branches[0][-1].trained
    conversations = each_branch(pair or row.question) if pair or has_answer else []
    return _Answers(row.dataset, row.number, conversations, row.boxes)


def _own_line(unanswered: Line, rewards: Sequence[float | None]) -> Line:
    """A pair's line has the fields `chosen` and `rejected`, which hold its rewards as in LLaMA-Factory."""
    line = {name: value for name, value in unanswered.items() if name not in ("scored", "tokens")}
    line |= {"predict": unanswered["label"], "label": "", "scores": {}}
    match rewards:
        case [float(reward)]:
            line["scores"] = {REWARD: reward}
        case [float(chosen), float(rejected)]:
            values = (float(chosen > rejected), chosen - rejected, chosen, rejected)
            line |= {"chosen": chosen, "rejected": rejected, "scores": dict(zip(PAIR_SCORES, values, strict=True))}
    return line


def _rewards(
    found: Found, rows: Iterable[_Answers], questions: Questions, folder: Path, world: World
) -> list[list[float | None]]:
    """Returns the reward of each answer of each row, or None for one that the reward model cannot read."""
    with world.raising_on_all_ranks(), working("Reading the answers for the reward model"):
        encoded = _encode(found, rows)
    records = []
    for of_row in encoded:
        if readable := [record for record in of_row if record]:
            records.append(replace(readable[0], streams=tuple(record.streams[0] for record in readable)))
    count = sum(len(record.streams) for record in records)
    say(f"Giving rewards to {counted(count, 'answer')} of {counted(len(records), 'row')}, with {found}.")
    if shortened := [record for record in records if record.shortened]:
        say(
            f"To fit the reward model's cutoff_len {found.config.cutoff_len}, the prompt is shortened in "
            f"{counted(len(shortened), 'row')}, such as {shortened[0].name}: {shortened[0].shortened}."
        )
    rewards = compute_rewards(found, records, questions.rows.store, folder, world)
    return [[rewards[record.streams[0].key] if record else None for record in of_row] for of_row in encoded]


def _encode(found: Found, rows: Iterable[_Answers]) -> list[list[Record | None]]:
    """Returns a record of one stream for each answer of each row."""
    encoder = make_answer_encoder(found.config)
    encoded = []
    problems = []
    for dataset, row, conversations, boxes in rows:
        of_row: list[Record | None] = []
        for conversation in conversations:
            try:
                of_row.append(encoder.encode(conversation, dataset, row, boxes))
            except RowError as error:
                of_row.append(None)
                problems.append(f"{dataset} row {row}: {error}")
        encoded.append(of_row)
    if not any(map(any, encoded)):
        reason = f"it cannot read {problems[0]}" if problems else "no row has an answer"
        raise UserError(f"The reward model {found.folder} has nothing to score, since {reason}.")
    if problems:
        say(f"Warning: the reward model cannot read {counted(len(problems), 'answer')}, such as one to {problems[0]}.")
    return encoded
