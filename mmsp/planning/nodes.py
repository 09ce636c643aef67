"""Hands out the consecutive ranks of one micro-batch. A group that fits a node stays inside one."""

from mmsp.planning.types import Cluster


class FreeRanks:
    """Takes groups that are wider than a node from the front of the world, and the others from its back."""

    def __init__(self, cluster: Cluster) -> None:
        self._node_size = cluster.node_size
        # No rank from `_front` up to `_back` has been touched.
        self._front = 0
        self._back = cluster.ranks
        self._remainders: list[range] = []  # The free ranks of nodes that are partly taken.

    def largest(self) -> int:
        """Returns the length of the longest run of free ranks."""
        untouched = self._back - self._front
        return max([untouched, *map(len, self._remainders)])

    def take(self, sp_size: int) -> range | None:
        """Removes and returns `sp_size` consecutive ranks, or returns None if there is no room for them."""
        if sp_size > self._node_size:
            return self._take_from_front(sp_size)
        return self._take_within_node(sp_size)

    def _take_from_front(self, sp_size: int) -> range | None:
        if self._front + sp_size > self._back:
            return None
        self._front += sp_size
        return range(self._front - sp_size, self._front)

    def _take_within_node(self, sp_size: int) -> range | None:
        while not any(len(remainder) >= sp_size for remainder in self._remainders):
            if self._back == self._front:
                return None
            self._open_last_node()
        fitting = [remainder for remainder in self._remainders if len(remainder) >= sp_size]
        tightest = min(fitting, key=len)
        self._remainders.remove(tightest)
        if len(tightest) > sp_size:
            self._remainders.append(tightest[sp_size:])
        return tightest[:sp_size]

    def _open_last_node(self) -> None:
        node_start = (self._back - 1) // self._node_size * self._node_size
        start = max(self._front, node_start)
        self._remainders.append(range(start, self._back))
        self._back = start
