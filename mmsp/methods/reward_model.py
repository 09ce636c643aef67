"""A reward model: a value head on each answer's last token, trained with the Bradley-Terry loss."""

from torch.nn.functional import logsigmoid

from mmsp.methods.base import Losses, Method, RowValues
from mmsp.methods.preference import REWARD_METRICS, reward_metrics


class RewardModel(Method):
    metric_names = REWARD_METRICS

    def losses(self, rows: RowValues) -> Losses:
        chosen, rejected = rows["score"].T
        return Losses(-logsigmoid(chosen - rejected), reward_metrics(chosen, rejected))
