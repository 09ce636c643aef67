"""An evaluation during a run: the loss and its metrics, and the scores of generated answers."""

import difflib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mmsp.config.keys import ScoreKeys
from mmsp.errors import UserError
from mmsp.experts.balance import Balance
from mmsp.generation.questions import Questions
from mmsp.methods.base import Method
from mmsp.progress import working
from mmsp.reporting.log import with_derived
from mmsp.scoring.functions import TrainerState
from mmsp.trainer.answer_scores import AnswerScores
from mmsp.trainer.batches import Batches
from mmsp.trainer.step import Step
from mmsp.trainer.tally import Tally


class Evaluated(NamedTuple):
    metrics: dict[str, float]
    shown: list[str]  # The names of those that the evaluation's line shows.


@dataclass(frozen=True)
class Evaluation:
    keys: ScoreKeys
    step: Step
    batches: Batches
    answer_scores: AnswerScores | None
    beyond_limit: int  # `max_samples` leaves this many rows of `eval_dataset` out.
    decisive: str  # The score that chooses the best checkpoint, without `eval_`.
    is_whole_run: bool  # Whether the run does nothing but evaluate.

    def __call__(self, state: TrainerState, before_batch: Callable[[], None]) -> Evaluated:
        """Returns the same on all ranks. There are no metrics without any rows.

        `before_batch` may raise on all ranks, to stop the evaluation.
        """
        if not any(self.batches.sampler.evaluation_rows()):
            return Evaluated({}, [])
        tally = self._losses(state, before_batch)
        metrics = with_derived(tally.means())
        shown = ["loss", "accuracy"]
        if self.keys.eval_on_each_dataset:
            for dataset in dict.fromkeys(record.dataset for record in tally.records):
                metrics |= {f"{dataset}_{name}": value for name, value in with_derived(tally.means(dataset)).items()}
        if self.answer_scores:
            of_answers = self._scores_of_answers(self.answer_scores, state, before_batch)
            metrics |= of_answers.metrics
            shown += of_answers.shown
        metrics |= self._counts(tally)
        shown = [name for name in dict.fromkeys([*shown, self.decisive]) if name in metrics]
        metrics, shown = self.step.model.world.all_gather((metrics, shown))[0]
        return Evaluated({f"eval_{name}": value for name, value in metrics.items()}, [f"eval_{name}" for name in shown])

    def _losses(self, state: TrainerState, before_batch: Callable[[], None]) -> Tally:
        tally = self.step.new_tally()
        rows = len(self.batches.sampler.evaluation)
        with self.batches.evaluation() as feed, working("Evaluating", rows, "rows") as progress:
            for batch in feed:
                before_batch()
                self.step.evaluate(state, batch, feed, tally, self.keys.compute_accuracy)
                progress.advance(len(batch.records))
        tally.share(self.step.model.world)
        return tally

    def _scores_of_answers(
        self, scoring: AnswerScores, state: TrainerState, before_batch: Callable[[], None]
    ) -> Evaluated:
        """All ranks generate the answers, and only the first scores them."""
        world = self.step.model.world
        answers = scoring.answer(before_batch)
        evaluated = Evaluated({}, [])
        with world.raising_on_all_ranks():
            if world.rank == 0:
                scores, counts = scoring.score(answers, state)
                lacks_decisive = self.decisive in scores.missing
                scoring.report_failures(scores, state.global_step, is_fatal=self.is_whole_run or lacks_decisive)
                if lacks_decisive:
                    raise UserError(f"{self.decisive} is to choose the best checkpoint, and it is None for every row.")
                evaluated = Evaluated(scores.values | counts, scores.overall)
        return evaluated

    def _counts(self, tally: Tally) -> dict[str, int]:
        """Returns how many samples were scored, and how many were bad or listed to be skipped."""
        rows = self.batches.sampler.evaluation
        bad = sum(entry["dataset"] in rows.datasets for entry in rows.store.report["skipped"])
        counts = {"samples": len(tally.records), "skipped_samples": len(rows) - len(tally.records) + bad}
        if self.beyond_limit:
            counts["samples_beyond_limit"] = self.beyond_limit
        return counts


def find_decisive(
    metric: str | None,
    keys: ScoreKeys,
    method: Method,
    rewards: Sequence[str],
    balance: Balance | None,
    datasets: Iterable[str],
    questions: Questions | None,
) -> str:
    """Returns `metric_for_best_model` as evaluations spell it, without `eval_`, or refuses one that they lack."""
    of_losses = [*method.reported_metrics(rewards), "loss"]
    if keys.compute_accuracy:
        of_losses.append("accuracy")
    if balance and balance.weight:
        of_losses.append("moe_aux_loss")
    names = list(with_derived(dict.fromkeys(of_losses, 0.0)))
    if keys.eval_on_each_dataset:
        names += [f"{dataset}_{name}" for dataset in datasets for name in names]
    if balance:
        names.append("expert_load")
    if questions and (taken := [name for name in questions.metrics.functions if name in names]):
        raise UserError(f"This run reports a value of its own as eval_{taken[0]}, so rename your metric of that name.")
    if not metric:
        return method.main_metric
    if questions:
        names += questions.score_names()
    asked = metric.removeprefix("eval_")
    spellings = {name.casefold(): name for name in names} | {name: name for name in names}
    if found := spellings.get(asked) or spellings.get(asked.casefold()):
        return found
    listed = difflib.get_close_matches(asked, names, n=12, cutoff=0)
    advice = "" if questions else " More come with compute_accuracy and predict_with_generate."
    if questions and questions.metrics.added:
        advice = f" No row has a label or columns of the kind that {questions.metrics.added[0]} needs."
    raise UserError(f"metric_for_best_model is {metric}, and this run reports {', '.join(listed)}.{advice}")
