"""Lets a rank meet the others under a watchdog, and agree with them on the outcome of what it did alone before."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

from mmsp.config.keys import ParallelKeys
from mmsp.distributed.sizes import ParallelSizes
from mmsp.distributed.watchdog import Rescue, Watchdog
from mmsp.distributed.world import World, join_world
from mmsp.errors import USER_ERRORS, UserError
from mmsp.progress import working

T = TypeVar("T")


class Joined(NamedTuple):
    world: World
    rescue: Any  # What `make_rescue` returned, if that was given.


@contextmanager
def joining(
    keys: ParallelKeys, sizes: ParallelSizes, make_rescue: Callable[[World], Rescue] | None = None
) -> Iterator[Joined]:
    with ExitStack() as stack:
        with working("Waiting for the other ranks"):
            world = stack.enter_context(join_world(keys.ddp_timeout, sizes))
        rescue = make_rescue(world) if make_rescue else None
        stack.enter_context(Watchdog(world, keys.rank_timeout, rescue))
        yield Joined(world, rescue)


def attempt(work: Callable[[], T]) -> T | Exception:
    """Does work that must come before the ranks meet, because it forks or may outlast their timeout.

    A user's mistake is returned, since the other ranks would wait forever for one that had raised it.
    """
    try:
        return work()
    except USER_ERRORS as error:
        return error


def agree_on(outcome: T | Exception, world: World) -> T:
    """Returns the outcome of `attempt`, or raises on all ranks the mistake that any of them has met."""
    with world.raising_on_all_ranks():
        if isinstance(outcome, Exception):
            raise outcome
    return outcome


def require_same_on_all_nodes(view: object, world: World) -> None:
    """Refuses a run whose ranks have read different things. `view` sums up what this rank has read."""
    if any(other != view for other in world.all_gather(view)):
        raise UserError("The nodes differ. Each needs the same config, model, datasets and media.")
