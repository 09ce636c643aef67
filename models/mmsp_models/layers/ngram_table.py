"""Qwen4's table of n-gram embeddings. It stays in its files, which all ranks of a node map and so share."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from mmsp_models.errors import ModelError


class _Rows(nn.Module):
    """In the place of the stock `nn.Embedding`."""

    def __init__(self, shards: list[Tensor]) -> None:
        super().__init__()
        self._shards, self._starts = shards, list(accumulate(map(len, shards), initial=0))
        self.weight = shards[0]  # The stock code asks for its device.

    def forward(self, numbers: Tensor) -> Tensor:
        wanted, places = numbers.unique(return_inverse=True)
        parts = wanted.tensor_split(torch.searchsorted(wanted, torch.tensor(self._starts[1:-1], dtype=torch.long)))
        found = [shard[part - start] for shard, part, start in zip(self._shards, parts, self._starts, strict=False)]
        return torch.cat(found)[places]


class NgramTable:
    """It is no module, so no engine, device or checkpoint ever meets it. The stock module does the hashing."""

    def __init__(self, stock: Any) -> None:
        self._stock, self.earlier_ids = stock, stock.context_len

    def open(self, text: Any, tensors: Mapping[str, Tensor], name: str) -> None:
        """`text` is the model's true config, and `tensors` are the files' under the stock module's `name`."""
        stock, width = self._stock, self._stock.ngram_embedding.embedding_dim
        with torch.device("meta"):
            true = type(stock)(text, width * stock.ngram_heads, stock.layer_idx, stock.ple_layer_index)
        stock.ngram_heads_vocab_sizes, stock.ngram_heads_offsets = map(
            torch.tensor, (true.head_vocab_sizes, true.head_offsets)
        )
        for buffer in dict(stock.named_buffers()).keys() & tensors.keys():
            setattr(stock, buffer, tensors[buffer])
        found = {key: re.fullmatch(r"ngram_embedding\.(?:shard_(\d+)\.)?weight", key) for key in tensors}
        shards = [tensors[key] for _, key in sorted((int(match[1] or 0), key) for key, match in found.items() if match)]
        rows = sum(len(shard) for shard in shards if shard.shape[1:] == (width,))
        if rows != true.ngram_embedding.num_embeddings:
            raise ModelError(
                f"The weights hold {rows:,} rows of {name}ngram_embedding, and the model's config needs "
                f"{true.ngram_embedding.num_embeddings:,} that are {width} wide. Copy or download the model again."
            )
        stock.ngram_embedding = _Rows(shards)

    def look_up(self, pieces: list[Tensor]) -> Tensor:
        """For all but the first `earlier_ids` of each piece's ids. An id of -1 is before the start, and gives zeros."""
        ids = torch.cat(pieces)
        rows = self._stock(ids.masked_fill(ids < 0, self._stock.eos_token_id)[None], None)[0]
        rows = rows.masked_fill_(ids[:, None] < 0, 0).split([len(piece) for piece in pieces])
        return torch.cat([piece[self.earlier_ids :] for piece in rows])
