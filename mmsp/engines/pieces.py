"""A rank's share of a tensor, as the boxes of the whole one that `torch.distributed.checkpoint` saves and loads.

One DTensor cannot describe it: KV heads may be repeated, and matrices that lie side by side are each divided.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from mmsp_models.model_parallel.cuts import Cut


def _stretches(ranges: Sequence[range], held: range) -> Iterator[tuple[int, slice]]:
    """Where each stretch starts in the whole, and lies in what is `held` of the `ranges` end to end."""
    for own, start in zip(ranges, accumulate(map(len, ranges), initial=0), strict=False):
        first, stop = max(start, held.start), min(start + len(own), held.stop)
        if first < stop:
            yield own.start + first - start, slice(first - held.start, stop - held.start)


class Pieces(Tensor):
    """It has the whole tensor's shape, and nothing can be computed with it."""

    _boxes: dict[torch.Size, Tensor]  # By where each starts in the whole.

    @staticmethod
    def __new__(cls: Any, share: Tensor, cuts: Sequence[Cut]) -> Any:
        """FSDP cuts a `share` once more by rows."""
        local, held = share, [range(length) for length in share.shape]
        if isinstance(share, DTensor):
            local, mesh = share.to_local(), share.device_mesh
            first = mesh.get_local_rank() * math.ceil(len(share) / mesh.size())
            held[0] = range(first, first + len(local))
        ranges, shape = [[range(length)] for length in share.shape], list(share.shape)
        for cut in cuts:
            ranges[cut.dim], shape[cut.dim] = cut.ranges, sum(cut.parts)
        self = cls._make_wrapper_subclass(cls, shape, dtype=local.dtype, device="cpu")
        self._boxes = {}
        for box in product(*map(_stretches, ranges, held)):
            offsets, slices = zip(*box, strict=True)
            self._boxes[torch.Size(offsets)] = local[slices]
        return self

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        return NotImplemented

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, box.size()) for offsets, box in self._boxes.items()]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(self.dtype), self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        return self._boxes[index.offset]
