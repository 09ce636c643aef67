"""The class behind `lmms-eval --model mmsp`, which answers a run's requests with mmsp's sharded generation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from lmms_eval.api.instance import GenerationResult, Instance, TokenCounts
from lmms_eval.api.model import lmms

from mmsp.console import say
from mmsp.errors import USER_ERRORS, Interrupted, RankFailure
from mmsp.serving.lmms_eval_answering import answer_requests, require_one_process
from mmsp.serving.lmms_eval_arguments import read_model_arguments
from mmsp.serving.lmms_eval_rows import Request


class Mmsp(lmms):
    is_simple = False  # lmms-eval then gives every task's requests as messages.

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        with _ending_on_mistakes():
            require_one_process()
            self._arguments = read_model_arguments(arguments)

    def generate_until(self, requests: Sequence[Instance]) -> list[GenerationResult]:
        """Answers the requests of all tasks in one prediction, and returns the answers in their order."""
        with _ending_on_mistakes():
            answers = answer_requests(map(self._read, requests), self._arguments)
        return [GenerationResult(answer.text, TokenCounts(output_tokens=answer.tokens)) for answer in answers]

    def loglikelihood(self, requests: Sequence[Instance]) -> NoReturn:
        _refuse("loglikelihood")

    def generate_until_multi_round(self, requests: Sequence[Instance]) -> NoReturn:
        _refuse("generate_until_multi_round")

    def _read(self, request: Instance) -> Request:
        _, doc_to_messages, generation_kwargs, doc_id, task, split = request.args
        doc = self.task_dict[task][split][doc_id]
        return Request(task, doc_id, doc_to_messages(doc), generation_kwargs)


def _refuse(output_type: str) -> NoReturn:
    say(f"error: A task has the output_type {output_type}, and mmsp answers only generate_until. Leave that task out.")
    raise SystemExit(2)


@contextmanager
def _ending_on_mistakes() -> Iterator[None]:
    """Ends the run as mmsp's commands do. For any other exception, lmms-eval prints a traceback and exits with 0."""
    try:
        yield
    except (*USER_ERRORS, RankFailure, OSError) as error:
        say(f"error: {error}")
        raise SystemExit(2) from None
    except Interrupted as stop:
        say(str(stop))
        raise SystemExit(stop.status) from None
