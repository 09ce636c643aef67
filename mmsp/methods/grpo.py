"""GRPO: the policy samples a group of completions for each row, and moves towards those that are rewarded more."""

import json
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from mmsp.checkpoints.output_dir import ROLLOUTS_FILE
from mmsp.config.keys import GrpoKeys
from mmsp.data.batch import Batch, Batcher
from mmsp.errors import UserError
from mmsp.files import write_json
from mmsp.generation.rollouts import Rollouts
from mmsp.methods.base import Collected, Losses, Method, RowValues
from mmsp.methods.completions_log import CompletionsLog
from mmsp.methods.groups import Group, advantages, deviations, log_lines, weighted_sums
from mmsp.methods.grpo_losses import TERMS, completion_losses, completion_weights, token_mean_weights, token_terms
from mmsp.methods.online import Online, longest_completed
from mmsp.scoring.functions import TrainerState
from mmsp.sharded_model.feed import Feed
from mmsp.sharded_model.outputs import TokenScores
from mmsp_processors.samples.stream import Record

_TRAINING, _EVALUATION, _OTHER_ROWS = range(3)  # These keep the seeds of different purposes apart.
_METRIC = "metric:"  # A constant whose name starts with this is logged as it is.


@dataclass
class _Round:
    """The completions on which `num_iterations` steps are taken."""

    first_step: int  # The steps that were done when they were sampled.
    groups: list[Group]
    # Each token's log-probability under the policy that `sampled` it and under the `reference` and the `teacher`.
    scores: dict[str, Tensor] = field(default_factory=dict)


class Grpo(Method):
    main_metric = "reward"
    metric_names = (
        "reward",
        "reward_std",
        "frac_reward_zero_std",
        "entropy",
        "completions/mean_length",
        "completions/clipped_ratio",
        "clip_ratio/region_mean",
    )

    def __init__(self, keys: GrpoKeys, teacher_weight: float = 0) -> None:
        self._keys = keys
        self._teacher_weight = teacher_weight
        self._round = _Round(first_step=0, groups=[])
        self._log: CompletionsLog | None = None

    @property
    def needs_reference(self) -> bool:
        return self._keys.beta > 0

    @property
    def sampled_share(self) -> float:
        return 1

    @property
    def steps_per_batch(self) -> int:
        return self._keys.num_iterations

    def reported_metrics(self, rewards: Sequence[str]) -> list[str]:
        names = [*self.metric_names, *(f"rewards/{name}/mean" for name in rewards)]
        if self.needs_reference:
            names.append("kl")
        if self._teacher_weight:
            names.append("teacher_kl")
        return names

    def longest_sample(self, longest_row: int, shares_prefix: bool) -> int:
        return longest_completed(self._keys, longest_row, shares_prefix)

    def go_online(self, online: Online) -> Self:
        assert online.rewards
        self._online = online
        self._rewards = online.rewards
        self._log = online.open_log() if self._keys.log_completions else None
        with online.policy.model.world.raising_on_all_ranks():
            if online.resumed and online.first_step % self.steps_per_batch:
                self._round = self._without_skipped(_read_round(online.resumed))
        return self

    def _without_skipped(self, round_: _Round) -> _Round:
        """Rows may have been added to `skip_rows` and `skip_media` since the round was sampled."""
        questions = [self._rewards.question((group.dataset, group.row)) for group in round_.groups]
        kept = [row for row, question in enumerate(questions) if question not in self._online.sampler.skips]
        scores = {name: values[kept] for name, values in round_.scores.items()}
        return _Round(round_.first_step, [round_.groups[row] for row in kept], scores)

    def save(self, checkpoint: Path) -> None:
        """A run that resumes between the steps of one round needs its completions."""
        round_ = self._round
        if self.steps_per_batch > 1:
            stored = {"first_step": round_.first_step, "groups": [asdict(group) for group in round_.groups]}
            scores = {name: values.tolist() for name, values in round_.scores.items()}
            write_json(checkpoint / ROLLOUTS_FILE, stored | {"scores": scores})

    def batch(self, records: Sequence[Record], batcher: Batcher) -> Batch:
        return self._online.rollouts.batch(records)

    @contextmanager
    def collect(self, batch: Batch, feed: Feed, state: TrainerState, trains: bool) -> Iterator[Collected]:
        seconds: dict[str, float] = defaultdict(float)
        round_ = self._round
        steps_into_round = state.global_step % self.steps_per_batch
        is_at_hand = round_.groups and state.global_step - steps_into_round <= round_.first_step < state.global_step
        is_new = not (trains and is_at_hand)
        if is_new:
            round_ = _Round(state.global_step, self._sample_groups(batch, feed, state, trains, seconds))
        groups = round_.groups
        all_advantages = advantages(groups, self._keys.scale_rewards)
        scored, constants = self._batch_to_score(groups, all_advantages)

        started = time.perf_counter()
        if self._online.reference and "reference" not in round_.scores:
            round_.scores["reference"] = self._online.reference.token_scores(scored)
        if self._online.teacher and "teacher" not in round_.scores:
            round_.scores["teacher"] = self._online.teacher.token_scores(scored)
        if trains and self.steps_per_batch > 1 and "sampled" not in round_.scores:
            round_.scores["sampled"] = self._online.policy.token_scores(scored)
        seconds["scoring_seconds"] = time.perf_counter() - started
        if trains:
            self._round = round_
            with self._online.policy.model.world.raising_on_all_ranks():
                if self._log and is_new:
                    self._log.add(state.global_step + 1, log_lines(groups, all_advantages))
            self._online.policy.feeder.budget.begin_step()  # Its predictions are of the update alone.
        with self._online.policy.feeding(scored) as scored_feed:
            yield Collected(scored, scored_feed, constants | round_.scores, dict(seconds))

    def _sample_groups(
        self, batch: Batch, feed: Feed, state: TrainerState, trains: bool, seconds: dict[str, float]
    ) -> list[Group]:
        """Returns a group for each row of the batch. With `dynamic_sample`, other rows may stand in for some."""
        online = self._online
        online.forget_frames()
        step = state.global_step
        seed = online.seed_of(_TRAINING, step, 0) if trains else online.seed_of(_EVALUATION)
        groups = self._rewarded(batch.records, online.rollouts.sample(batch, feed, seed), state, seconds)
        attempts = self._keys.max_resample_times if trains and self._keys.dynamic_sample else 0
        for attempt in range(1, attempts + 1):
            useless = [place for place, group in enumerate(groups) if not group.varies]
            others = online.sampler.random_rows(len(groups), online.seed_of(_OTHER_ROWS, step, attempt))
            if useless and others:
                rollouts = online.rollouts.sample_rows(others, online.seed_of(_TRAINING, step, attempt))
                useful = [group for group in self._rewarded(others, rollouts, state, seconds) if group.varies]
                for place, group in zip(useless, useful, strict=False):
                    groups[place] = group
        return groups

    def _rewarded(
        self, records: Sequence[Record], rollouts: Rollouts, state: TrainerState, seconds: dict[str, float]
    ) -> list[Group]:
        rewards = self._rewards
        started = time.perf_counter()
        tokens = [[answer.tokens for answer in of_row] for of_row in rollouts.completions]
        values, texts = rewards(records, tokens, state)
        totals = weighted_sums(values, rewards.weights)
        seconds["prefill_seconds"] += rollouts.prefill_seconds
        seconds["decoding_seconds"] += rollouts.decoding_seconds
        seconds["reward_seconds"] += time.perf_counter() - started
        groups = []
        for row, record in enumerate(records):
            by_name = dict(zip(rewards.names, values[row].T.tolist(), strict=True))
            entropies = rollouts.entropies[row].tolist()
            groups.append(
                Group(record.dataset, record.row, tokens[row], texts[row], entropies, by_name, totals[row].tolist())
            )
        return groups

    def _batch_to_score(self, groups: Sequence[Group], all_advantages: np.ndarray) -> tuple[Batch, dict[str, Tensor]]:
        """Returns the batch of the completions, whose plan leaves out rows without a gradient, and its constants."""
        keys = self._keys
        online = self._online
        tokens = torch.tensor([[len(completion) for completion in group.tokens] for group in groups])
        is_truncated = torch.tensor([list(map(online.rollouts.is_truncated, group.tokens)) for group in groups])
        is_counted = ~is_truncated if keys.mask_truncated_completions else torch.ones_like(is_truncated)
        advantage = torch.from_numpy(all_advantages).float()
        has_gradient = is_counted if keys.beta or self._teacher_weight else is_counted & (advantage != 0)

        questions = [self._rewards.question((group.dataset, group.row)) for group in groups]
        records = [question.with_answers(group.tokens) for question, group in zip(questions, groups, strict=True)]
        batch = online.batch(records, needed=has_gradient.any(1).nonzero().flatten().tolist())

        # The step takes the mean over the rows, so what should be their sum is multiplied by their number.
        rows = len(groups)
        constants = {
            "advantage": advantage,
            "loss_weight": rows * completion_weights(keys, tokens, is_counted),
            "token_weight": rows * token_mean_weights(tokens, is_counted),
        }
        metrics = _describe(groups, tokens, is_truncated)
        return batch, constants | {_METRIC + name: values for name, values in metrics.items()}

    def terms(self, scores: TokenScores, constants: RowValues) -> dict[str, Tensor]:
        def of_tokens(name: str) -> Tensor | None:
            return constants[name].flatten(0, 1)[scores.answers, scores.places] if name in constants else None

        advantage = constants["advantage"].flatten()[scores.answers]
        return token_terms(
            self._keys,
            scores.values,
            advantage,
            of_tokens("sampled"),
            of_tokens("reference"),
            of_tokens("teacher"),
            self._teacher_weight,
        )

    def losses(self, rows: RowValues) -> Losses:
        sums = {name: rows[name] for name in TERMS if name in rows}
        losses, clipped = completion_losses(self._keys, sums, rows["tokens"], rows["advantage"])
        metrics = {name.removeprefix(_METRIC): values for name, values in rows.items() if name.startswith(_METRIC)}
        metrics["clip_ratio/region_mean"] = (rows["token_weight"] * clipped).sum(1)
        if self._keys.beta:
            metrics["kl"] = (rows["token_weight"] * sums["kl"]).sum(1)
        if self._teacher_weight:
            metrics["teacher_kl"] = (rows["token_weight"] * sums["teacher_kl"]).sum(1)
        return Losses((rows["loss_weight"] * losses).sum(1), metrics)

    def losses_without_pass(self, rows: RowValues) -> Losses:
        zeros = torch.zeros_like(rows["advantage"])
        return self.losses({**rows, **dict.fromkeys(TERMS, zeros)})


def _describe(groups: Sequence[Group], tokens: Tensor, is_truncated: Tensor) -> dict[str, Tensor]:
    """Returns each row's value of the metrics that need no pass, under TRL's names."""
    totals = np.array([group.totals for group in groups])
    entropies = np.array([group.entropies for group in groups])
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # A row without a reward has NaN.
        metrics = {"reward": np.nanmean(totals, axis=1)}
        for name in groups[0].rewards:
            metrics[f"rewards/{name}/mean"] = np.nanmean([group.rewards[name] for group in groups], axis=1)
    metrics["reward_std"] = deviations(totals, axis=1)[:, 0]
    metrics["frac_reward_zero_std"] = np.array([not group.varies for group in groups])
    metrics["entropy"] = entropies.sum(1) * len(groups) / int(tokens.sum())
    metrics["completions/mean_length"] = tokens.numpy().mean(1)
    metrics["completions/clipped_ratio"] = is_truncated.numpy().mean(1)
    return {name: torch.from_numpy(values).float() for name, values in metrics.items()}


def _read_round(checkpoint: Path) -> _Round:
    path = checkpoint / ROLLOUTS_FILE
    try:
        stored = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        raise UserError(f"{path} is missing or damaged, and holds the completions of the next step.") from None
    scores = {name: torch.tensor(values) for name, values in stored["scores"].items()}
    return _Round(stored["first_step"], [Group(**group) for group in stored["groups"]], scores)
