"""KTO: single answers, each labelled desirable or not, against the batch's divergence from the reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from mmsp.config.keys import PreferenceKeys
from mmsp.methods.base import Losses, RowValues, Scored
from mmsp.methods.reference import WithReference
from mmsp_processors.samples.stream import Record, Stream


@dataclass(frozen=True)
class Kto(WithReference):
    keys: PreferenceKeys
    cutoff_len: int

    metric_names = ("kl", "rewards/chosen", "logps/chosen", "rewards/rejected", "logps/rejected")

    def side_rows(self, records: Sequence[Record]) -> list[Record]:
        """Gives each prompt the next row's answer. The KL term is estimated on these mismatched rows."""
        following = [*records[1:], *records[:1]]
        mismatched = []
        for record, other in zip(records, following, strict=True):
            stream = _with_answer_of(record.streams[0], other.streams[0], self.cutoff_len)
            mismatched.append(replace(record, streams=(stream,)))
        return mismatched

    def constants(self, records: Sequence[Record], side: Scored | None) -> dict[str, Tensor]:
        assert side is not None
        log_ratios = side.sums - self.reference_sums(side.records).to(side.sums.device)
        kl = log_ratios.mean().clamp(min=0)
        return {
            "reference": self.reference_sums(records),
            "desirable": torch.tensor([record.desirable for record in records]),
            "kl": kl.expand(len(records)),
        }

    def losses(self, rows: RowValues) -> Losses:
        keys = self.keys
        log_probability = rows["score"][:, 0]
        log_ratio = log_probability - rows["reference"][:, 0]
        is_desirable = rows["desirable"]
        kl = rows["kl"]

        gain = torch.where(is_desirable, log_ratio - kl, kl - log_ratio)
        weights = torch.where(is_desirable, keys.kto_chosen_weight, keys.kto_rejected_weight)
        losses = weights * torch.sigmoid(-keys.pref_beta * gain)
        sft_losses = torch.where(is_desirable, -keys.pref_ftx * log_probability / rows["tokens"][:, 0], 0)

        metrics = {"kl": kl}
        for name, applies in (("chosen", is_desirable), ("rejected", ~is_desirable)):
            metrics[f"rewards/{name}"] = torch.where(applies, keys.pref_beta * log_ratio, torch.nan)
            metrics[f"logps/{name}"] = torch.where(applies, log_probability, torch.nan)
        return Losses(losses + sft_losses, metrics)

    def extra_forward_passes(self, new_share: float) -> float:
        """The policy and the reference both score the mismatched rows, which differ in each epoch."""
        return super().extra_forward_passes(new_share) + 2

    def warnings(self, batch_size: int) -> list[str]:
        if batch_size > 1:
            return []
        return [
            "Warning: KTO estimates its KL term by giving each prompt another row's answer, and a step of one row has "
            "no other. Raise global_batch_size."
        ]


def _with_answer_of(stream: Stream, other: Stream, cutoff_len: int) -> Stream:
    """Joins one stream's prompt with the other's answer, cut to fit. In both, only the last answer is supervised."""
    prompt = stream.text_ids[~stream.supervised]
    prompt_length = len(stream) - int(stream.supervised.sum())  # It includes the media's tokens.
    answer = other.text_ids[other.supervised][: cutoff_len - prompt_length]
    ids = np.concatenate([prompt, answer])
    supervised = np.arange(len(ids)) >= len(prompt)
    return Stream(ids, supervised, stream.media_spans)
