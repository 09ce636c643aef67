"""An evaluation during a run: the loss and its metrics, and the scores of generated answers."""

import difflib
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

import torch

from mmsp.config.keys import ScoreKeys
from mmsp.data.loader import DataLoader
from mmsp.errors import UserError
from mmsp.generation.answering import Answerer
from mmsp.generation.coverage import count_rows
from mmsp.generation.questions import Questions
from mmsp.objectives.balance import Balance
from mmsp.objectives.base import Objective, Scores
from mmsp.progress import working
from mmsp.reporting.log import with_derived
from mmsp.trainer.step import Step, Tally


@dataclass(frozen=True)
class Evaluation:
    keys: ScoreKeys
    step: Step
    loader: DataLoader
    questions: Questions | None = None
    answerer: Answerer | None = None

    def __call__(self, before_batch: Callable[[], None]) -> dict[str, float]:
        """Returns metrics whose names start with `eval_`, the same on all ranks. There are none without any rows.

        `before_batch` may raise on all ranks, to stop the evaluation.
        """
        if not any(self.loader.sampler.evaluation_rows()):
            return {}
        tally = Tally()
        rows = len(self.loader.sampler.evaluation)
        with self.loader.evaluation() as prefetcher, working("Evaluating", rows, "rows") as progress:
            for batch in prefetcher:
                before_batch()
                self.step.evaluate(batch, prefetcher, tally, self.keys.compute_accuracy)
                progress.advance(len(batch.records))
        tally.share(self.step.world)
        metrics, world = with_derived(tally.means()), self.step.world
        for dataset in dict.fromkeys(record.dataset for record in tally.records if self.keys.eval_on_each_dataset):
            metrics |= {f"{dataset}_{name}": value for name, value in with_derived(tally.means(dataset)).items()}
        metrics |= self._counts(tally)
        if self.questions and self.answerer:
            answers: dict[int, list[int]] = {}
            with closing(self.answerer.answers(self.questions)) as parts:
                for part in parts:
                    answers |= part
                    before_batch()
            if world.rank == 0:
                lines = self.questions.lines(answers, skip_special_tokens=True)
                metrics |= self.questions.scores(answers) | count_rows(self.questions, lines) | self._counts(tally)
        return {f"eval_{name}": value for name, value in world.all_gather(metrics)[0].items()}

    def _counts(self, tally: Tally) -> dict[str, int]:
        """Returns how many samples were scored, and how many were bad or listed to be skipped."""
        rows = self.loader.sampler.evaluation
        bad = sum(entry["dataset"] in rows.datasets for entry in rows.store.report["skipped"])
        return {"samples": len(tally.records), "skipped_samples": len(rows) - len(tally.records) + bad}


def check_metric(
    metric: str,
    keys: ScoreKeys,
    objective: Objective,
    balance: Balance | None,
    datasets: Iterable[str],
    questions: Questions | None,
) -> None:
    """Before the first step, and not at the first evaluation."""
    ones = torch.ones(1, 2)
    own = [*objective.losses(Scores(-ones, ones, -ones, torch.tensor([True]), torch.zeros(())))[1], "loss"]
    own += ["accuracy"] * keys.compute_accuracy + ["moe_aux_loss"] * bool(balance and balance.weight)
    names = list(with_derived(dict.fromkeys(own, 0.0)))
    names += [f"{dataset}_{name}" for dataset in datasets if keys.eval_on_each_dataset for name in names]
    names += questions.scores(dict.fromkeys(range(len(questions)), ())) if questions else []
    if (asked := metric.removeprefix("eval_")) not in names:
        listed = difflib.get_close_matches(asked, names, n=12, cutoff=0)
        advice = " More come with compute_accuracy and predict_with_generate." * (not questions)
        raise UserError(f"metric_for_best_model is {metric}, and this run reports {', '.join(listed)}.{advice}")
