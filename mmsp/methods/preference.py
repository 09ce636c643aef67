"""DPO and its relatives. A loss is one function of a `Pair`, and one line in `LOSSES`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from mmsp.config.keys import PreferenceKeys
from mmsp.methods.base import Losses, RowValues, Scored
from mmsp.methods.reference import WithReference
from mmsp_processors.samples.stream import Record

REWARD_METRICS = ("rewards/chosen", "rewards/rejected", "rewards/accuracies", "rewards/margins")


class Pair(NamedTuple):
    """Each row's two log-probabilities. Where the loss has a reference, its log-probabilities are subtracted."""

    chosen: Tensor
    rejected: Tensor

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected


def _sigmoid(pair: Pair, keys: PreferenceKeys) -> Tensor:
    logit = keys.pref_beta * pair.margin
    smoothing = keys.dpo_label_smoothing
    return -(1 - smoothing) * logsigmoid(logit) - smoothing * logsigmoid(-logit)


def _hinge(pair: Pair, keys: PreferenceKeys) -> Tensor:
    return torch.relu(1 - keys.pref_beta * pair.margin)


def _ipo(pair: Pair, keys: PreferenceKeys) -> Tensor:
    return (pair.margin - 1 / (2 * keys.pref_beta)) ** 2


def _log_odds(log_probability: Tensor) -> Tensor:
    # A certain answer's odds are infinite. The clamp is below the resolution of an fp32 probability.
    return log_probability - torch.log(-torch.expm1(log_probability.clamp(max=-1e-9)))


def _orpo(pair: Pair, keys: PreferenceKeys) -> Tensor:
    log_odds_ratio = _log_odds(pair.chosen) - _log_odds(pair.rejected)
    return -pair.chosen - keys.pref_beta * logsigmoid(log_odds_ratio)


def _simpo(pair: Pair, keys: PreferenceKeys) -> Tensor:
    return -logsigmoid(keys.pref_beta * pair.margin - keys.simpo_gamma)


def _nca_pair(pair: Pair, keys: PreferenceKeys) -> Tensor:
    chosen = keys.pref_beta * pair.chosen
    rejected = keys.pref_beta * pair.rejected
    return -logsigmoid(chosen) - logsigmoid(-chosen) / 2 - logsigmoid(-rejected) / 2


class PreferenceLoss(NamedTuple):
    function: Callable[[Pair, PreferenceKeys], Tensor]
    on_means: bool = False  # Whether an answer's log-probability is the mean over its tokens, and not their sum.
    needs_reference: bool = True


LOSSES = {
    "sigmoid": PreferenceLoss(_sigmoid),
    "hinge": PreferenceLoss(_hinge),
    "ipo": PreferenceLoss(_ipo, on_means=True),
    "orpo": PreferenceLoss(_orpo, on_means=True, needs_reference=False),
    "simpo": PreferenceLoss(_simpo, on_means=True, needs_reference=False),
    "nca_pair": PreferenceLoss(_nca_pair),
}


@dataclass(frozen=True)
class Preference(WithReference):
    keys: PreferenceKeys

    metric_names = (*REWARD_METRICS, "logps/chosen", "logps/rejected")

    @property
    def needs_reference(self) -> bool:
        return LOSSES[self.keys.pref_loss].needs_reference

    def constants(self, records: Sequence[Record], side: Scored | None) -> dict[str, Tensor]:
        return {"reference": self.reference_sums(records)} if self.needs_reference else {}

    def losses(self, rows: RowValues) -> Losses:
        keys = self.keys
        loss = LOSSES[keys.pref_loss]
        divisor = rows["tokens"] if loss.on_means else 1
        log_probabilities = rows["score"] / divisor
        log_ratios = (rows["score"] - rows.get("reference", 0)) / divisor
        pair = Pair(*log_ratios.T)
        sft_losses = -keys.pref_ftx * rows["score"][:, 0] / rows["tokens"][:, 0]

        metrics = reward_metrics(keys.pref_beta * pair.chosen, keys.pref_beta * pair.rejected)
        metrics["logps/chosen"] = log_probabilities[:, 0]
        metrics["logps/rejected"] = log_probabilities[:, 1]
        return Losses(loss.function(pair, keys) + sft_losses, metrics)


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    return {
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": (chosen > rejected).float(),
        "rewards/margins": chosen - rejected,
    }
