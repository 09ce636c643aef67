"""What the root module takes. These are plain classes, since FSDP takes others apart at every module."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from mmsp.attention.cached.cache import PromptCache
from mmsp.attention.cached.slots import Slots
from mmsp.data.shard import Shard
from mmsp.sharded_model.outputs import StageOutput
from mmsp.sharded_model.vision import KeepFeatures
from mmsp.sharding.selection import Selection
from mmsp_models.sizes import Recomputation


class Head(NamedTuple):
    """What the model has computed for one rank's supervised tokens, before its head."""

    hidden: Tensor  # [tokens, width], after the temperature.
    weight: Tensor  # [vocabulary, width]
    selection: Selection  # It says on the host which tokens these are.
    log_probabilities: Callable[[], Tensor]  # It gives those of the targets.


# Gives the `values` of `TokenScores` in place of the log-probabilities. Only during this call is the head gathered.
ReadOut = Callable[[Head], Tensor]


class Scoring:
    """A shard whose supervised tokens are to be scored."""

    def __init__(
        self,
        shard: Shard,
        recomputation: Recomputation,
        received: StageOutput | None = None,
        counts_hits: bool = False,
        temperature: float = 1.0,
        read_out: ReadOut | None = None,
    ) -> None:
        self.shard = shard
        self.recomputation = recomputation
        self.received = received  # It comes from the stage before, in a pipeline.
        self.counts_hits = counts_hits
        self.temperature = temperature
        self.read_out = read_out


class Prefill:
    """A shard of prompts, whose keys and values go into `cache`."""

    def __init__(
        self, shard: Shard, recomputation: Recomputation, cache: PromptCache, keep_features: KeepFeatures | None
    ) -> None:
        self.shard = shard
        self.recomputation = recomputation
        self.cache = cache
        self.keep_features = keep_features


class NextTokens:
    """The next tokens of this rank's slots. Both arrays are [slots, tokens]."""

    def __init__(self, slots: Slots, ids: np.ndarray, positions: np.ndarray, most_slots: int) -> None:
        self.slots = slots
        self.ids = ids
        self.positions = positions
        self.most_slots = most_slots  # Those of the fullest of all ranks.
