"""An evaluation during a run: the loss and its metrics, and the scores of generated answers."""

import difflib
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

from mmsp.config.keys import ScoreKeys
from mmsp.errors import UserError
from mmsp.experts.balance import Balance
from mmsp.generation.answering import Answerer
from mmsp.generation.coverage import count_rows
from mmsp.generation.questions import Questions
from mmsp.methods.base import Method
from mmsp.progress import working
from mmsp.reporting.log import with_derived
from mmsp.trainer.batches import Batches
from mmsp.trainer.step import Step
from mmsp.trainer.tally import Tally


@dataclass(frozen=True)
class Evaluation:
    keys: ScoreKeys
    step: Step
    batches: Batches
    questions: Questions | None = None
    answerer: Answerer | None = None
    beyond_limit: int = 0  # `max_samples` leaves this many rows of `eval_dataset` out.

    def __call__(self, before_batch: Callable[[], None]) -> dict[str, float]:
        """Returns metrics whose names start with `eval_`, the same on all ranks. There are none without any rows.

        `before_batch` may raise on all ranks, to stop the evaluation.
        """
        if not any(self.batches.sampler.evaluation_rows()):
            return {}
        tally = self._losses(before_batch)
        metrics = with_derived(tally.means())
        if self.keys.eval_on_each_dataset:
            for dataset in dict.fromkeys(record.dataset for record in tally.records):
                metrics |= {f"{dataset}_{name}": value for name, value in with_derived(tally.means(dataset)).items()}
        metrics |= self._scores_of_answers(before_batch)
        metrics |= self._counts(tally)
        of_first_rank = self.step.model.world.all_gather(metrics)[0]
        return {f"eval_{name}": value for name, value in of_first_rank.items()}

    def _losses(self, before_batch: Callable[[], None]) -> Tally:
        tally = self.step.new_tally()
        rows = len(self.batches.sampler.evaluation)
        with self.batches.evaluation() as feed, working("Evaluating", rows, "rows") as progress:
            for batch in feed:
                before_batch()
                self.step.evaluate(batch, feed, tally, self.keys.compute_accuracy)
                progress.advance(len(batch.records))
        tally.share(self.step.model.world)
        return tally

    def _scores_of_answers(self, before_batch: Callable[[], None]) -> dict[str, float]:
        """All ranks generate the answers, and only the first scores them."""
        if not (self.questions and self.answerer):
            return {}
        answers: dict[int, list[int]] = {}
        with closing(self.answerer.answers(self.questions)) as parts:
            for part in parts:
                answers |= part
                before_batch()
        if self.step.model.world.rank != 0:
            return {}
        lines = self.questions.lines(answers, skip_special_tokens=True)
        return self.questions.scores(answers) | count_rows(self.questions, lines)

    def _counts(self, tally: Tally) -> dict[str, int]:
        """Returns how many samples were scored, and how many were bad or listed to be skipped."""
        rows = self.batches.sampler.evaluation
        bad = sum(entry["dataset"] in rows.datasets for entry in rows.store.report["skipped"])
        counts = {"samples": len(tally.records), "skipped_samples": len(rows) - len(tally.records) + bad}
        if self.beyond_limit:
            counts["samples_beyond_limit"] = self.beyond_limit
        return counts


def check_metric(
    metric: str,
    keys: ScoreKeys,
    method: Method,
    balance: Balance | None,
    datasets: Iterable[str],
    questions: Questions | None,
) -> None:
    """Refuses a `metric_for_best_model` that no evaluation would report, before the first step."""
    of_losses = [*method.metric_names, "loss"]
    if keys.compute_accuracy:
        of_losses.append("accuracy")
    if balance and balance.weight:
        of_losses.append("moe_aux_loss")
    names = list(with_derived(dict.fromkeys(of_losses, 0.0)))
    if keys.eval_on_each_dataset:
        names += [f"{dataset}_{name}" for dataset in datasets for name in names]
    if questions:
        empty_answers = dict.fromkeys(range(len(questions)), ())
        names += questions.scores(empty_answers)
    asked = metric.removeprefix("eval_")
    if asked not in names:
        listed = difflib.get_close_matches(asked, names, n=12, cutoff=0)
        advice = "" if questions else " More come with compute_accuracy and predict_with_generate."
        raise UserError(f"metric_for_best_model is {metric}, and this run reports {', '.join(listed)}.{advice}")
