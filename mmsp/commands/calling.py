"""Runs a command for a Python program, and brings back its outcome or the reason why it failed."""

import signal
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from mmsp.commands.entry import launch_ranks, nodes_to_launch
from mmsp.config import Config
from mmsp.config.keys.metrics import METRICS, REWARDS, GivenFunction, Role
from mmsp.distributed.caller import FAILURE, IS_ASYNC, OUTCOME, Functions, offering
from mmsp.errors import Interrupted, UserError
from mmsp.events import Event
from mmsp.scoring.choosing import load_function, name_in_caller
from mmsp.scoring.functions import Metric, describe_error

T = TypeVar("T")
Callback = Callable[[Event], object]
_STOPPED = {128 + number: number for number in (signal.SIGINT, signal.SIGTERM)}  # The signals by their exit status.


def call(config: Config, command: str, work: Callable[[Config], T], functions: Functions) -> T:
    """Does `work` here if this process is a rank, or the only one needed. Otherwise it starts ranks of `command`.

    Those call `functions`, and the config's own, in this process.
    """
    nodes = nodes_to_launch(config, command)
    if not nodes:
        return work(config)
    outcomes: list[T] = []
    reasons: list[str] = []
    offered: dict[str, Callable[..., Any]] = {
        **functions,
        OUTCOME: lambda outcome: outcomes.append(outcome),
        FAILURE: lambda reason: reasons.append(reason),
    }
    metrics = _given(config.eval_metrics, METRICS)
    rewards = _given(config.reward_funcs, REWARDS)
    given = metrics | rewards
    offered |= given
    offered[IS_ASYNC] = lambda function: given[function].is_async
    with offering(offered, in_threads=rewards) as caller:
        status = launch_ranks(config, command, nodes, caller)
    if not status:
        return outcomes[0]
    reason = next(filter(None, reasons), f"The ranks ended with status {status}, and gave no reason.")
    if status in _STOPPED:
        raise Interrupted(_STOPPED[status], reason)
    raise UserError(reason) from caller.cause


def _given(listed: Sequence[str | GivenFunction], role: Role) -> dict[str, Metric]:
    """Returns those of the listed functions that are this program's own, by the names that the ranks call."""
    own = [function for function in listed if isinstance(function, GivenFunction)]
    return {name_in_caller(function, role): load_function(function, role) for function in own}


def notify_all(callbacks: Sequence[Callback], event: Event) -> bool:
    """Gives the event to each callback, and returns whether one has asked the run to stop."""
    replies: list[Any] = []
    for callback in callbacks:
        try:
            replies.append(callback(event))
        except Exception as error:
            name = getattr(callback, "__name__", type(callback).__name__)
            raise UserError(f"The callback {name} raised {describe_error(error)}.") from error
    return any(_is_true(reply) for reply in replies)


def _is_true(reply: Any) -> bool:
    """A comparison of NumPy's or torch's numbers gives a truth value of that library."""
    is_scalar = getattr(reply, "ndim", None) == 0
    return (reply.item() if is_scalar else reply) is True
