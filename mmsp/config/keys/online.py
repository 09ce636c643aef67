"""The keys that the stages share in which the model samples its own completions, and their defaults in each."""

from typing import ClassVar

from mmsp.config.keys.fields import Keys, fixed, free

# The completions take these in place of a prediction's defaults, which would cut the distribution that the loss is
# about. A stage that is not listed samples none.
ROLLOUT_DEFAULTS = {
    "grpo": {"temperature": 1.0, "top_p": 1.0, "top_k": 0},
    "gkd": {"temperature": 0.9, "top_p": 1.0, "top_k": 0},
}
ROLLOUT_KEYS = ("temperature", "top_p", "top_k", "repetition_penalty", "stop_strings")  # These apply to completions.
STAGE_DEFAULTS = {"gkd": {"num_generations": 1, "beta": 0.5}}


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
