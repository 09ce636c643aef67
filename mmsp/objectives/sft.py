"""Next-token loss: the mean over all supervised tokens of the global batch."""

from torch import Tensor

from mmsp.objectives.base import Scores


class Sft:
    def weight(self, counts: Tensor) -> Tensor:
        return counts.sum()

    def losses(self, scores: Scores) -> Tensor:
        return -scores.sums[:, 0]
