"""Plans whose groups all have one size."""

import math
from collections.abc import Sequence

from mmsp.planning.plan import Group, Plan, Workload


def plan_fixed(samples: Sequence[Workload], world_size: int, degree: int, max_tokens: int, token_cost: float) -> Plan:
    """The fewest rounds in which each group stays within `max_tokens` a rank, with the work spread evenly.

    `token_cost` is a token's work outside attention, in query-key pairs.
    """
    groups, room = world_size // degree, degree * max_tokens
    costs = [sample.pairs + token_cost * sample.tokens for sample in samples]
    rounds = math.ceil(sum(min(sample.tokens, room) for sample in samples) / (groups * room))
    while (bins := _fill(samples, costs, rounds * groups, room)) is None:
        rounds += 1
    # A round lasts as long as its slowest group, so bins of like cost go together.
    bins.sort(key=lambda members: -sum(costs[number] for number in members))
    return tuple(
        tuple(Group(range(g * degree, (g + 1) * degree), tuple(sorted(bins[r * groups + g]))) for g in range(groups))
        for r in range(rounds)
    )


def _fill(samples: Sequence[Workload], costs: Sequence[float], count: int, room: int) -> list[list[int]] | None:
    """Longest first, each into the least loaded bin with room. An empty bin takes any sample."""
    bins: list[list[int]] = [[] for _ in range(count)]
    tokens, loads = [0] * count, [0.0] * count
    for number in sorted(range(len(samples)), key=lambda number: -samples[number].tokens):
        fitting = [place for place in range(count) if not bins[place] or tokens[place] + samples[number].tokens <= room]
        if not fitting:
            return None
        place = min(fitting, key=loads.__getitem__)
        bins[place].append(number)
        tokens[place] += samples[number].tokens
        loads[place] += costs[number]
    return bins
