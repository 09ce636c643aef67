"""DPO and its relatives. A loss is one function of a `Pair`, and one line in `LOSSES`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from mmsp.config.keys import PreferenceKeys
from mmsp.objectives.base import Losses, Scores


class Pair(NamedTuple):
    """Log-probabilities, less the reference's where the loss has one."""

    chosen: Tensor
    rejected: Tensor

    @property
    def margin(self) -> Tensor:
        return self.chosen - self.rejected


def _sigmoid(pair: Pair, keys: PreferenceKeys) -> Tensor:
    logit, smoothing = keys.pref_beta * pair.margin, keys.dpo_label_smoothing
    return -(1 - smoothing) * logsigmoid(logit) - smoothing * logsigmoid(-logit)


def _hinge(pair: Pair, keys: PreferenceKeys) -> Tensor:
    return torch.relu(1 - keys.pref_beta * pair.margin)


def _ipo(pair: Pair, keys: PreferenceKeys) -> Tensor:
    return (pair.margin - 1 / (2 * keys.pref_beta)) ** 2


def _orpo(pair: Pair, keys: PreferenceKeys) -> Tensor:
    # A certain answer's odds are infinite; the clamp is below the resolution of an fp32 probability.
    chosen, rejected = (mean - torch.log(-torch.expm1(mean.clamp(max=-1e-9))) for mean in pair)
    return -pair.chosen - keys.pref_beta * logsigmoid(chosen - rejected)


def _simpo(pair: Pair, keys: PreferenceKeys) -> Tensor:
    return -logsigmoid(keys.pref_beta * pair.margin - keys.simpo_gamma)


def _nca_pair(pair: Pair, keys: PreferenceKeys) -> Tensor:
    chosen, rejected = keys.pref_beta * pair.chosen, keys.pref_beta * pair.rejected
    return -logsigmoid(chosen) - logsigmoid(-chosen) / 2 - logsigmoid(-rejected) / 2


class PreferenceLoss(NamedTuple):
    function: Callable[[Pair, PreferenceKeys], Tensor]
    on_means: bool = False
    needs_reference: bool = True


LOSSES = {
    "sigmoid": PreferenceLoss(_sigmoid),
    "hinge": PreferenceLoss(_hinge),
    "ipo": PreferenceLoss(_ipo, on_means=True),
    "orpo": PreferenceLoss(_orpo, on_means=True, needs_reference=False),
    "simpo": PreferenceLoss(_simpo, on_means=True, needs_reference=False),
    "nca_pair": PreferenceLoss(_nca_pair),
}


def preference_losses(keys: PreferenceKeys, scores: Scores) -> Losses:
    loss = LOSSES[keys.pref_loss]
    divisor = scores.counts if loss.on_means else 1
    pair, own = Pair(*((scores.sums - scores.reference) / divisor).T), scores.sums / divisor
    losses = loss.function(pair, keys) - keys.pref_ftx * scores.sums[:, 0] / scores.counts[:, 0]
    rewards = reward_metrics(keys.pref_beta * pair.chosen, keys.pref_beta * pair.rejected)
    return losses, rewards | {"logps/chosen": own[:, 0], "logps/rejected": own[:, 1]}


def reward_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    rewards = {"chosen": chosen, "rejected": rejected, "accuracies": (chosen > rejected).float()}
    return {f"rewards/{name}": values for name, values in (rewards | {"margins": chosen - rejected}).items()}


def reward_model_losses(scores: Scores) -> Losses:
    """Bradley-Terry."""
    chosen, rejected = scores.sums.T
    return -logsigmoid(chosen - rejected), reward_metrics(chosen, rejected)
