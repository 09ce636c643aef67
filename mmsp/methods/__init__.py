"""The training methods, one to a file. `base.py` says what a method is."""

from mmsp.config.keys import PreferenceKeys
from mmsp.methods.base import Method
from mmsp.methods.kto import Kto
from mmsp.methods.preference import Preference
from mmsp.methods.reward_model import RewardModel
from mmsp.methods.sft import PreTraining, Sft


def choose_method(stage: str, keys: PreferenceKeys, cutoff_len: int) -> Method:
    methods = {
        "sft": Sft(),
        "pt": PreTraining(),
        "dpo": Preference(keys),
        "rm": RewardModel(),
        "kto": Kto(keys, cutoff_len),
    }
    return methods[stage]
