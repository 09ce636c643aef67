"""What the root module returns. These are tuples of tensors, since engines look through those for their hooks."""

from typing import NamedTuple

from torch import Tensor


class TokenScores(NamedTuple):
    """The model's output for one rank's supervised tokens, of which there may be none.

    The ranks of a tensor-parallel group have the same tokens, and their `values` add up to the true ones.
    """

    values: Tensor  # [tokens] in fp32: the target's log-probability or a reward, unless a `ReadOut` gives another.
    answers: Tensor  # [tokens]: the number of each token's answer. The batch's answers are numbered row by row.
    places: Tensor  # [tokens]: where each token stands among the supervised tokens of its answer.
    hits: Tensor  # [tokens]: whether the target is the likeliest token. It is empty unless it was asked for.
    router_sums: Tensor  # [answers, 2, experts]: this rank's picks and probabilities. It is empty without experts.
    expert_picks: Tensor  # [layers, experts]: the tokens that each expert got. It is empty without experts.


class StageOutput(NamedTuple):
    """What one stage of a pipeline hands to the next."""

    hidden: Tensor  # [tokens, width]
    features: Tensor  # [media tokens, width]: DeepStack's features. It is empty once all are added.
    router_sums: Tensor  # These two are as in `TokenScores`, for the stages so far.
    expert_picks: Tensor
