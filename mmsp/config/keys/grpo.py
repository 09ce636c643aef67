"""The keys of GRPO, with TRL's names and defaults."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator

from mmsp.config.keys.fields import announced, fixed
from mmsp.config.keys.online import OnlineKeys

_CISPO_EPSILON_HIGH = 5.0

_SCALES = {"true": "group", "false": "none"}  # TRL also takes these.
_Scale = Annotated[
    Literal["group", "batch", "none"], BeforeValidator(lambda value: _SCALES.get(str(value).lower(), value))
]


class GrpoKeys(OnlineKeys):
    title: ClassVar[str] = "GRPO"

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
