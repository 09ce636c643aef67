"""The objective of each `stage`."""

from functools import partial

from mmsp.config.keys import PreferenceKeys
from mmsp.objectives.base import Objective
from mmsp.objectives.kto import kto_losses
from mmsp.objectives.preference import LOSSES, preference_losses, reward_model_losses
from mmsp.objectives.sft import next_token_losses


def choose_objective(stage: str, keys: PreferenceKeys) -> Objective:
    has_reference = LOSSES[keys.pref_loss].needs_reference
    return {
        "sft": Objective(next_token_losses, "dialogue", per_token=True),
        "pt": Objective(next_token_losses, "text", per_token=True),
        "dpo": Objective(partial(preference_losses, keys), "pair", needs_reference=has_reference),
        "rm": Objective(reward_model_losses, "pair", value_head=True),
        "kto": Objective(partial(kto_losses, keys), "verdict", needs_reference=True),
    }[stage]
