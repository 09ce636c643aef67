"""What the root module takes. These are plain classes, since FSDP takes others apart at every module."""

import numpy as np

from mmsp.attention.cached.cache import Continuation, PromptCache
from mmsp.data.shard import Shard
from mmsp.sharded_model.outputs import StageOutput
from mmsp_models.sizes import Recomputation


class Scoring:
    """A shard whose supervised tokens are to be scored."""

    def __init__(
        self, shard: Shard, recomputation: Recomputation, received: StageOutput | None = None, counts_hits: bool = False
    ) -> None:
        self.shard = shard
        self.recomputation = recomputation
        self.received = received  # It comes from the stage before, in a pipeline.
        self.counts_hits = counts_hits


class Prefill:
    """A shard of prompts, whose keys and values go into `cache`."""

    def __init__(self, shard: Shard, recomputation: Recomputation, cache: PromptCache) -> None:
        self.shard = shard
        self.recomputation = recomputation
        self.cache = cache


class NextTokens:
    """The next tokens of the answers that this rank generates. Both arrays are [answers, tokens]."""

    def __init__(self, answers: Continuation, ids: np.ndarray, positions: np.ndarray) -> None:
        self.answers = answers
        self.ids = ids
        self.positions = positions
