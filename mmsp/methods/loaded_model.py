"""A loaded model that runs further passes over a step's rows, without decoding their frames again."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from mmsp.data.batch import Batch
from mmsp.data.kept_frames import KeptFrames
from mmsp.sharded_model.feed import Feed, Feeder
from mmsp.sharded_model.passes import ShardedModel
from mmsp.sharded_model.sums import score_tokens


@dataclass(frozen=True)
class LoadedModel:
    """Its passes take the frames that an earlier pass has left in `kept`, and decode only the others."""

    model: ShardedModel
    feeder: Feeder
    kept: KeptFrames

    @contextmanager
    def feeding(self, batch: Batch) -> Iterator[Feed]:
        """Gives a feed that is ready for the batch's micro-batches. All ranks call it."""
        sharder = self.feeder.sharder
        self.kept.fetch(sharder.select(batch.samples, groups).selection.frame_pairs for groups in batch.plan)
        sharder = replace(sharder, load_frames=partial(self.kept.load, otherwise=sharder.load_frames))
        with replace(self.feeder, sharder=sharder).feeding([batch]) as feed:
            next(iter(feed))
            yield feed

    @torch.no_grad()
    def token_scores(self, batch: Batch) -> Tensor:
        """Returns the log-probabilities as [rows, answers in a row, tokens], on the host."""
        with self.feeding(batch) as feed:
            return score_tokens(self.model, batch, feed).cpu()
