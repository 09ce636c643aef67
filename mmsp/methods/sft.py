"""The next-token loss, for supervised fine-tuning and for pre-training."""

from typing import ClassVar

from mmsp.methods.base import Losses, Method, RowValues
from mmsp_processors.conversation import RowKind


class Sft(Method):
    row_kind: ClassVar[RowKind] = "dialogue"
    averages_tokens = True

    def losses(self, rows: RowValues) -> Losses:
        return Losses(-rows["score"][:, 0], metrics={})


class PreTraining(Sft):
    row_kind = "text"
