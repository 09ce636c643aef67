"""Hands out the consecutive ranks of one micro-batch. A group that fits a node stays inside one."""

from mmsp.planning.types import Cluster


class FreeRanks:
    """Groups wider than a node are taken from the front of the world, and the others from its back."""

    def __init__(self, cluster: Cluster) -> None:
        self._size = cluster.node_size
        self._front, self._back = 0, cluster.ranks  # The untouched stretch.
        self._rests: list[range] = []  # What is left of nodes that are partly taken.

    def largest(self) -> int:
        return max([self._back - self._front, *map(len, self._rests)])

    def take(self, sp_size: int) -> range | None:
        if sp_size > self._size:
            if self._front + sp_size > self._back:
                return None
            self._front += sp_size
            return range(self._front - sp_size, self._front)
        while not (fitting := [rest for rest in self._rests if len(rest) >= sp_size]):
            if self._back == self._front:
                return None
            start = max(self._front, (self._back - 1) // self._size * self._size)
            self._rests.append(range(start, self._back))
            self._back = start
        rest = min(fitting, key=len)
        self._rests.remove(rest)
        if len(rest) > sp_size:
            self._rests.append(rest[sp_size:])
        return rest[:sp_size]
