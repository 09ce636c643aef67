"""Next-token loss, for SFT and pre-training."""

from mmsp.objectives.base import Losses, Scores


def next_token_losses(scores: Scores) -> Losses:
    return -scores.sums[:, 0], {}
