"""The keys that the stages share in which the model samples its own completions."""

from typing import Annotated, ClassVar

from pydantic import BeforeValidator

from mmsp.config.keys.fields import Keys, announced, fixed, free, split_commas
from mmsp.config.keys.metrics import RewardList

ROLLOUT_KEYS = ("temperature", "top_p", "top_k", "repetition_penalty", "stop_strings")  # These apply to completions.

_Numbers = Annotated[
    tuple[float, ...], BeforeValidator(lambda value: [value] if _is_number(value) else split_commas(value))
]


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


class OnlineKeys(Keys):
    title: ClassVar[str] = "GRPO and distillation"

    num_generations: int = fixed(8, "The completions that are sampled for each row. Default in stage gkd: 1.", ge=1)
    max_completion_length: int = fixed(512, "The most tokens in a completion, beside a prompt of `cutoff_len`.", ge=1)
    beta: float = fixed(
        0.0,
        "In stage grpo it is the weight of the KL term, and above 0 a reference model stays in memory. In stage gkd it "
        "chooses the divergence, from the forward KL at 0 to the reverse KL at 1, and is 0.5 by default.",
        ge=0,
    )
    reuse_prefill: bool = free(
        True, "Keep a long prompt's attention from sampling for the update, as far as spare host memory allows."
    )
    log_completions: bool = free(False, "Write each completion, with any rewards, to `completions.jsonl`.")


class RewardKeys(Keys):
    title: ClassVar[str] = "Rewards"

    reward_funcs: RewardList = announced(
        (),
        "The rewards, written as in `eval_metrics`. Default: those of "
        "each dataset's entry or preset, unless `reward_model` is set.",
    )
    reward_weights: _Numbers = announced(
        (), "A weight for each of `reward_funcs`, and then for `reward_model`. Default: 1 for all."
    )
    reward_timeout: float = free(600, "The seconds that one reward function may take for a step's completions.", gt=0)
