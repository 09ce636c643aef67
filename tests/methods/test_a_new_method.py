"""Methods that mmsp has never seen are exact too, and need no more than a line in each of two tables."""

from contextlib import contextmanager

import pytest
import torch

from mmsp.commands.assembly.methods import METHODS
from mmsp.commands.plan.estimate import forecast
from mmsp.config import load_config
from mmsp.config.keys import OnlineKeys, RewardKeys
from mmsp.config.stages import STAGES, Stage
from mmsp.errors import UserError
from mmsp.methods.base import Collected
from mmsp.methods.sft import Sft
from stock import grpo, reference
from stock.answers import prompt_inputs
from support.data import MEDIA_ROWS
from support.predictions import read_lines
from support.runs import assert_exact, train

pytestmark = pytest.mark.ranks


def weighted(log_probabilities, places):
    """It is not linear in a token's value, so it cannot be computed from an answer's sum."""
    return (1 - log_probabilities.exp()) ** 2 * log_probabilities / (1 + places)


class Focal(Sft):
    def terms(self, scores, constants):
        return {"score": weighted(scores.values, scores.places)}


def as_the_method():
    METHODS["sft"] = lambda config: Focal()


@pytest.mark.quick
def test_terms_of_single_tokens_are_exact_across_ranks(tiny, dataset, media, tmp_path):
    folder = tiny("qwen2_5_vl")
    model = reference.load(folder)
    terms = []
    for row in MEDIA_ROWS:
        inputs = reference.model_inputs(folder, row, media)
        labels = inputs.pop("labels")[0, 1:]
        logits = model(**inputs, use_cache=False).logits[0, :-1]
        values = -torch.nn.functional.cross_entropy(logits, labels, reduction="none")[labels != -100]
        terms.append(weighted(values, torch.arange(len(values))))
    loss = -torch.cat(terms).mean()

    result = train(3, folder, tmp_path / "out", as_the_method, sequence_parallel_size=3, **dataset(MEDIA_ROWS))
    assert_exact(result, folder, (loss.item(), reference.gradients(model, loss)))


class BestOfGroup(Sft):
    """It trains on each row's best completion."""

    sampled_share = 1

    def go_online(self, online):
        self.online = online
        self.log = online.open_log()
        return self

    def batch(self, records, batcher):
        return self.online.rollouts.batch(records)

    @contextmanager
    def collect(self, batch, feed, state, trains):
        online = self.online
        online.forget_frames()
        rollouts = online.rollouts.sample(batch, feed, online.seed_of(state.global_step))
        tokens = [[answer.tokens for answer in of_row] for of_row in rollouts.completions]
        rewards = online.rewards(batch.records, tokens, state).values.sum(2)
        best = [of_row[place] for of_row, place in zip(tokens, rewards.argmax(1), strict=True)]
        records = [question.with_answers([ids]) for question, ids in zip(batch.records, best, strict=True)]
        if self.log:
            self.log.add(1, [{"row": record.row, "ids": ids} for record, ids in zip(records, best, strict=True)])
        answered = online.batcher.batch(records)
        with online.policy.feeding(answered) as answered_feed:
            yield Collected(answered, answered_feed)


# The values that `stage` takes are fixed by now, so the method takes another's name.
BEST_OF_GROUP = {"stage": "kto", "reward_funcs": "support.rewards:even_share", "max_completion_length": 5}
ITS_STAGE = Stage("question", (*OnlineKeys.model_fields, *RewardKeys.model_fields), has_rewards=True)


def as_a_stage():
    STAGES["kto"] = ITS_STAGE
    METHODS["kto"] = lambda config: BestOfGroup()


def test_a_method_that_samples_and_is_rewarded_is_exact_across_ranks(tiny, dataset, media, tmp_path):
    folder = tiny("qwen2_5_vl")
    keys = BEST_OF_GROUP | dataset(MEDIA_ROWS[:3]) | {"log_completions": True, "sequence_parallel_size": 2}
    result = train(2, folder, tmp_path / "out", as_a_stage, **keys)

    model = reference.load(folder)
    lines = read_lines(result.folder / "completions.jsonl")
    prompts = [prompt_inputs(folder, MEDIA_ROWS[line["row"]], media) for line in lines]
    scores = [grpo.log_probabilities(model, prompt, line["ids"]) for prompt, line in zip(prompts, lines, strict=True)]
    loss = -torch.cat(scores).mean()
    assert_exact(result, folder, (loss.item(), reference.gradients(model, loss)))


def test_it_gets_the_notices_the_refusals_and_the_plan_of_what_it_needs(tiny, dataset, monkeypatch):
    monkeypatch.setitem(STAGES, "kto", ITS_STAGE)
    monkeypatch.setitem(METHODS, "kto", lambda config: BestOfGroup())
    keys = BEST_OF_GROUP | dataset(MEDIA_ROWS[:3]) | {"model_name_or_path": str(tiny("qwen2_5_vl"))}
    (notice,) = load_config(**keys, epsilon=0.1, num_generations=2).notices
    assert notice.startswith("epsilon changes nothing")
    with pytest.raises(UserError, match="does not work with tensor_parallel_size"):
        load_config(**keys, tensor_parallel_size=2)
    plan = forecast(load_config(**keys, world_size=2)).facts
    assert plan["fits"] and plan["seconds_by_part"]["decoding"] > 0
