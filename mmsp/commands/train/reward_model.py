"""Finds a reward model that stays beside the policy, and reads the rows for it."""

from collections.abc import Sequence
from typing import NamedTuple

from mmsp.commands import assembly
from mmsp.commands.answer.reward_model import find_reward_model, make_answer_encoder
from mmsp.commands.frozen.model import FrozenModel
from mmsp.commands.results.finding import Found
from mmsp.config import Config
from mmsp.data.conversations import read_again
from mmsp.data.datasets import Rows
from mmsp.data.stores import Preprocessor
from mmsp.errors import UserError
from mmsp.generation.rewards import ROWS_PER_BATCH, Rewarder
from mmsp.generation.rollout_reward_model import Asked, CompletionRewarder, RowName
from mmsp.methods.loaded_model import LoadedModel
from mmsp.planning.generation_planner import GenerationPlanner
from mmsp_processors.errors import RowError
from mmsp_processors.text.answered import AnswerEncoder, style_of_answers, with_answer


class RewardModelInputs(NamedTuple):
    found: Found
    encoder: AnswerEncoder
    rows: dict[RowName, Asked]


def read_reward_model(config: Config, preprocessor: Preprocessor, parts: Sequence[Rows]) -> RewardModelInputs:
    """Finds the model and reads the rows for it. It refuses one that cannot read the first row of a dataset."""
    found = find_reward_model(config)
    encoder = make_answer_encoder(found.config)
    pixel_boxes = bool(preprocessor.rules and preprocessor.rules.pixel_boxes)
    asked = {}
    for rows in parts:
        numbers = rows.by_dataset()
        for row in read_again(preprocessor.with_keys(dataset=tuple(numbers), eval_dataset=()), rows):
            boxes = style_of_answers(row.boxes, row.question, pixel_boxes) if row.boxes else None
            asked[row.dataset, row.number] = Asked(row.question, boxes)
        for dataset, (first, *_) in numbers.items():
            question, boxes = asked[dataset, first]
            try:
                encoder.encode(with_answer(question, "Yes."), dataset, first, boxes)
            except RowError as error:
                raise UserError(f"reward_model {found.folder} cannot read {dataset} row {first}: {error}.") from None
    return RewardModelInputs(found, encoder, asked)


def make_rewarder(
    inputs: RewardModelInputs, frozen: FrozenModel, planner: GenerationPlanner, loaded: LoadedModel
) -> CompletionRewarder:
    batcher = assembly.make_prompt_batcher(frozen.config, frozen.model, planner)
    rewarder = Rewarder(loaded.model, batcher, loaded.feeder, ROWS_PER_BATCH)
    return CompletionRewarder(rewarder, loaded.feeding, inputs.encoder, inputs.rows)
