"""KTO: single answers, each desirable or not, against the batch's divergence from the reference."""

import torch

from mmsp.config.keys import PreferenceKeys
from mmsp.objectives.base import Losses, Scores


def kto_losses(keys: PreferenceKeys, scores: Scores) -> Losses:
    sums, good = scores.sums[:, 0], scores.desirable
    ratio = sums - scores.reference[:, 0]
    gain = torch.where(good, ratio - scores.kl, scores.kl - ratio)
    losses = torch.where(good, keys.kto_chosen_weight, keys.kto_rejected_weight) * torch.sigmoid(-keys.pref_beta * gain)
    metrics = {"kl": scores.kl.expand_as(sums)}
    for name, applies in (("chosen", good), ("rejected", ~good)):
        metrics[f"rewards/{name}"] = torch.where(applies, keys.pref_beta * ratio, torch.nan)
        metrics[f"logps/{name}"] = torch.where(applies, sums, torch.nan)
    return losses - keys.pref_ftx * good * sums / scores.counts[:, 0], metrics
