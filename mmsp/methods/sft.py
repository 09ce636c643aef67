"""The next-token loss, for supervised fine-tuning and for pre-training."""

from mmsp.methods.base import Losses, Method, RowValues


class Sft(Method):
    averages_tokens = True

    def losses(self, rows: RowValues) -> Losses:
        return Losses(-rows["score"][:, 0], metrics={})
