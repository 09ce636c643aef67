"""Presents a rank's share of a tensor as boxes of the whole one, which `torch.distributed.checkpoint` saves and loads.

One DTensor cannot describe it: KV heads may be repeated, and matrices that lie side by side are each divided.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from mmsp_models.model_parallel.cuts import Cut


def _stretches(ranges: Sequence[range], held: range) -> Iterator[tuple[int, slice]]:
    """Yields each contiguous stretch of one dimension as its start in the whole tensor and its slice of the local one.

    A share holds the whole tensor's `ranges` end to end, and the local tensor holds the part `held` of that share.
    """
    share_start = 0
    for whole_range in ranges:
        share_stop = share_start + len(whole_range)
        start = max(share_start, held.start)
        stop = min(share_stop, held.stop)
        if start < stop:
            yield whole_range.start + start - share_start, slice(start - held.start, stop - held.start)
        share_start = share_stop


class Pieces(Tensor):
    """Stands for the whole tensor in a checkpoint. It has that shape, and nothing can be computed with it."""

    _boxes: dict[torch.Size, Tensor]  # Each box is a view of the local tensor, under its offsets in the whole.

    @staticmethod
    def __new__(cls: Any, share: Tensor, cuts: Sequence[Cut]) -> Any:
        """Wraps the `share` that the `cuts` leave a rank. If it is a DTensor, FSDP has cut it once more by rows."""
        local = share
        held = [range(length) for length in share.shape]
        if isinstance(share, DTensor):
            local = share.to_local()
            mesh = share.device_mesh
            first_row = mesh.get_local_rank() * math.ceil(len(share) / mesh.size())
            held[0] = range(first_row, first_row + len(local))

        whole_shape = list(share.shape)
        ranges = [[range(length)] for length in share.shape]
        for cut in cuts:
            whole_shape[cut.dim] = sum(cut.parts)
            ranges[cut.dim] = cut.ranges

        self = cls._make_wrapper_subclass(cls, whole_shape, dtype=local.dtype, device="cpu")
        self._boxes = {}
        stretches_by_dim = [_stretches(ranges[dim], held[dim]) for dim in range(share.dim())]
        for box in product(*stretches_by_dim):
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
