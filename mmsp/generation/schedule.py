"""Decides which answer is in which slot. Every rank keeps the whole schedule, so only the new tokens need to travel."""

import math
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from mmsp.generation.prompts import Prompt


@dataclass(eq=False)
class Running:
    """An answer that has a slot, or waits for one."""

    number: int  # Its place in the list of prompts.
    prompt: Prompt
    unread: list[int]  # The tokens that the model has yet to read before it can choose the next.
    position: int  # The rope position of the first of those.
    tokens: list[int] = field(default_factory=list)

    def read(self, count: int) -> list[int]:
        """Returns the next tokens for the model to read."""
        tokens = self.unread[:count]
        self.unread = self.unread[count:]
        self.position += count
        return tokens

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.unread.append(token)


class Schedule:
    """An *owner* is a place in `World.ranks`. Slots are numbered across all owners, in their order."""

    def __init__(self, prompts: Sequence[Prompt], owners: Mapping[int, int], owner_count: int, at_once: int) -> None:
        """There is one prompt for each answer. `owners` says who owns each row of the batch."""
        self._waiting: list[deque[Running]] = [deque() for _ in range(owner_count)]
        for number, prompt in enumerate(prompts):
            self._waiting[owners[prompt.row]].append(Running(number, prompt, list(prompt.rest), prompt.position))

        # Slots in proportion to their answers let the owners end at about the same time.
        at_once = min(at_once, len(prompts))
        counts = [math.ceil(at_once * len(waiting) / len(prompts)) for waiting in self._waiting]
        self.slots = [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]  # By owner.
        self.running: list[Running | None] = [None] * sum(counts)  # By slot.

    def fill(self) -> Iterator[tuple[int, Running]]:
        """Gives the free slots to waiting answers, and yields each after its slot."""
        for slots, waiting in zip(self.slots, self._waiting, strict=True):
            for slot in slots:
                if waiting and self.running[slot] is None:
                    self.running[slot] = answer = waiting.popleft()
                    yield slot, answer

    @property
    def is_done(self) -> bool:
        return not any(self.running) and not any(self._waiting)

    @property
    def fewest_unread(self) -> int:
        return min(len(answer.unread) for answer in self.running if answer)
