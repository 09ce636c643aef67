"""Distillation: at each token of an answer, the student learns the teacher's distribution of the next one."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from torch import Tensor

from mmsp.config.keys import GkdKeys
from mmsp.data.batch import Batch, Batcher
from mmsp.distributed.device import to_device
from mmsp.methods.base import Collected, Losses, Method, RowValues, Run
from mmsp.methods.completions_log import CompletionsLog
from mmsp.methods.online import Online, longest_completed
from mmsp.methods.stored_teacher import StoredTeacher, run_teacher_ahead
from mmsp.methods.teacher import Teacher
from mmsp.scoring.functions import TrainerState
from mmsp.sharded_model.feed import Feed
from mmsp.sharded_model.inputs import Head, ReadOut
from mmsp.sharded_model.outputs import TokenScores
from mmsp.sharded_model.token_states import TokenStates, token_numbers
from mmsp_models.layers.divergence import Logits, divergences
from mmsp_processors.samples.stream import Record

_TRAINING, _EVALUATION, _KIND_OF_STEP = range(3)  # These keep the seeds of different purposes apart.
_SEEDS = 2**32


class Gkd(Method):
    averages_tokens = True

    def __init__(self, keys: GkdKeys, temperature: float) -> None:
        self._keys = keys
        self._temperature = temperature
        self._online: Online | None = None
        self._log: CompletionsLog | None = None

    @property
    def sampled_share(self) -> float:
        return self._keys.lmbda

    def longest_sample(self, longest_row: int, shares_prefix: bool) -> int:
        return longest_completed(self._keys, longest_row, shares_prefix) if self.samples_answers else longest_row

    def prepare(self, run: Run) -> Self:
        if not self.samples_answers:
            self._take(run_teacher_ahead(run))
        return self

    def go_online(self, online: Online) -> Self:
        assert online.teacher
        self._online = online
        self._log = online.open_log() if self._keys.log_completions else None
        self._take(online.teacher)
        return self

    def _take(self, teacher: Teacher | StoredTeacher) -> None:
        self._teacher = teacher
        self._teacher_head = teacher.head()

    def batch(self, records: Sequence[Record], batcher: Batcher) -> Batch:
        return self._online.rollouts.batch(records) if self._online else batcher.batch(records)

    @contextmanager
    def collect(self, batch: Batch, feed: Feed, state: TrainerState, trains: bool) -> Iterator[Collected]:
        online = self._online
        if not online:
            read_out = self._read_out(batch, feed, self._teacher.states(batch.records), self._keys.sft_alpha)
            yield Collected(batch, feed, read_out=read_out)
            return

        online.forget_frames()
        is_sampled = self._is_sampled(online, state.global_step, trains)
        metrics = {"on_policy": float(is_sampled)}
        if is_sampled:
            records = self._sample(online, batch, feed, state.global_step, trains, metrics)
            student = online.policy
        else:
            records = batch.records
            online.keep_pixels(batch, feed)
            student = replace(online.policy, kept=online.pixels)
        started = time.perf_counter()
        states = self._teacher.states(records)
        metrics["teacher_seconds"] = time.perf_counter() - started

        answered = online.batcher.batch(records)
        if trains:
            student.feeder.budget.begin_step()  # Its predictions are of the update alone.
        with student.feeding(answered) as answered_feed:
            read_out = self._read_out(answered, answered_feed, states, 0 if is_sampled else self._keys.sft_alpha)
            yield Collected(answered, answered_feed, metrics=metrics, read_out=read_out)

    def _is_sampled(self, online: Online, step: int, trains: bool) -> bool:
        """An evaluation takes the dataset's answers if any step does, so that all evaluations can be compared."""
        if not trains:
            return self._keys.lmbda == 1
        return online.seed_of(_KIND_OF_STEP, step) < self._keys.lmbda * _SEEDS

    def _sample(
        self, online: Online, prompts: Batch, feed: Feed, step: int, trains: bool, metrics: dict[str, float]
    ) -> Sequence[Record]:
        """Returns the rows with the student's own completions, and adds what describes those to `metrics`."""
        seed = online.seed_of(_TRAINING, step) if trains else online.seed_of(_EVALUATION)
        rollouts = online.rollouts.sample(prompts, feed, seed)
        records = []
        lines = []
        for question, answers in zip(prompts.records, rollouts.completions, strict=True):
            records.append(question.with_answers([answer.tokens for answer in answers]))
            for answer in answers:
                text = online.rollouts.text_of(answer.tokens)
                name = {"dataset": question.dataset, "row": question.row}
                lines.append(name | {"completion": text, "completion_ids": answer.tokens})
        with online.policy.model.world.raising_on_all_ranks():
            if self._log and trains:
                self._log.add(step + 1, lines)
        completions = [answer.tokens for answers in rollouts.completions for answer in answers]
        metrics["completions/mean_length"] = sum(map(len, completions)) / len(completions)
        metrics["completions/clipped_ratio"] = sum(map(online.rollouts.is_truncated, completions)) / len(completions)
        metrics["prefill_seconds"] = rollouts.prefill_seconds
        metrics["decoding_seconds"] = rollouts.decoding_seconds
        return records

    def _read_out(self, batch: Batch, feed: Feed, states: TokenStates, sft_weight: float) -> ReadOut:
        """Fetches the teacher's states of this rank's tokens, and returns what gives each of those its loss."""
        keys = self._keys
        sharder = feed.sharder
        selections = [sharder.select(batch.samples, groups).selection for groups in batch.plan]
        local = states.moved(token_numbers(batch, selections), sharder.world)

        def token_losses(head: Head) -> Tensor:
            of_teacher = to_device(local.of(token_numbers(batch, [head.selection])), head.hidden.device)
            student = Logits(head.hidden / self._temperature, head.weight)
            teacher = Logits(of_teacher / self._temperature, self._teacher_head)
            losses = divergences(student, teacher, keys.beta, keys.gkd_logits_topk)
            return losses - sft_weight * head.log_probabilities() if sft_weight else losses

        return token_losses

    def terms(self, scores: TokenScores, constants: RowValues) -> dict[str, Tensor]:
        return {"token_losses": scores.values}

    def losses(self, rows: RowValues) -> Losses:
        return Losses(rows["token_losses"].sum(1), {})
