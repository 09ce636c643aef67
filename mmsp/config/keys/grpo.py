"""The keys of GRPO, with TRL's names and defaults."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator

from mmsp.config.keys.fields import announced, fixed, free, split_commas
from mmsp.config.keys.metrics import RewardList
from mmsp.config.keys.online import OnlineKeys

_CISPO_EPSILON_HIGH = 5.0

_Numbers = Annotated[
    tuple[float, ...], BeforeValidator(lambda value: [value] if _is_number(value) else split_commas(value))
]
_SCALES = {"true": "group", "false": "none"}  # TRL also takes these.
_Scale = Annotated[
    Literal["group", "batch", "none"], BeforeValidator(lambda value: _SCALES.get(str(value).lower(), value))
]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


class GrpoKeys(OnlineKeys):
    title: ClassVar[str] = "GRPO"

    reward_funcs: RewardList = announced(
        (),
        "The rewards, written as in `eval_metrics`. Default: those of "
        "each dataset's entry or preset, unless `reward_model` is set.",
    )
    reward_weights: _Numbers = announced(
        (), "A weight for each of `reward_funcs`, and then for `reward_model`. Default: 1 for all."
    )
    reward_timeout: float = free(600, "The seconds that one reward function may take for a step's completions.", gt=0)
    scale_rewards: _Scale = announced(
        "group", "Divide the advantages by the standard deviation of a row's rewards, of the batch's, or by nothing."
    )
    num_iterations: int = fixed(1, "The steps that are taken on the same completions.", ge=1)
    loss_type: Literal["dapo", "grpo", "dr_grpo", "cispo", "sapo"] = fixed("dapo", "The loss.")
    importance_sampling_level: Literal["token", "sequence"] = fixed(
        "token", "Whether each token has its own ratio to the policy that sampled it. `sequence` is GSPO."
    )
    epsilon: float = announced(0.2, "A ratio is clipped below 1 minus this.", ge=0)
    epsilon_high: float | None = announced(
        None,
        "A ratio is clipped above 1 plus this. Default: `epsilon`. For `cispo` it is the limit itself, and 5.",
        ge=0,
    )
    sapo_temperature_pos: float = announced(1.0, "SAPO's temperature for a positive advantage.", gt=0)
    sapo_temperature_neg: float = announced(1.05, "SAPO's temperature for any other.", gt=0)
    mask_truncated_completions: bool = fixed(
        False,
        "Leave completions that reached `max_completion_length` out of the loss. They still count in their group.",
    )
    dynamic_sample: bool = announced(
        False, "Replace the rows whose completions all have the same reward by other rows."
    )
    max_resample_times: int = announced(3, "The most further batches that `dynamic_sample` tries in a step.", ge=1)

    @property
    def highest_ratio(self) -> float:
        if self.loss_type == "cispo":
            return _CISPO_EPSILON_HIGH if self.epsilon_high is None else self.epsilon_high
        return 1 + (self.epsilon if self.epsilon_high is None else self.epsilon_high)
