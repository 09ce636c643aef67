"""Makes the training method of each stage from its keys."""

from collections.abc import Callable

from mmsp.config import Config, keys
from mmsp.methods.base import Method
from mmsp.methods.gkd import Gkd
from mmsp.methods.grpo import Grpo
from mmsp.methods.kto import Kto
from mmsp.methods.preference import Preference
from mmsp.methods.reward_model import RewardModel
from mmsp.methods.sft import Sft

METHODS: dict[str, Callable[[Config], Method]] = {
    "sft": lambda config: Sft(),
    "pt": lambda config: Sft(),
    "dpo": lambda config: Preference(config.part(keys.PreferenceKeys)),
    "rm": lambda config: RewardModel(),
    "kto": lambda config: Kto(config.part(keys.PreferenceKeys), config.cutoff_len),
    "grpo": lambda config: Grpo(config.part(keys.GrpoKeys), config.teacher_weight),
    "gkd": lambda config: Gkd(
        config.part(keys.GkdKeys), config.rollout_defaults.get("temperature", config.temperature)
    ),
}


def make_method(config: Config) -> Method:
    return METHODS[config.stage](config)
