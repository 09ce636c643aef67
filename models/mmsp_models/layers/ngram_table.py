"""Reads Qwen4's table of n-gram embeddings. It stays in its files, which all ranks of a node map and so share."""

import re
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from mmsp_models.errors import ModelError


class _MappedEmbedding(nn.Module):
    """Takes the place of the stock `nn.Embedding`, and reads rows from the shards of a table."""

    def __init__(self, shards: list[Tensor]) -> None:
        super().__init__()
        self._shards = shards
        self._starts = list(accumulate(map(len, shards[:-1]), initial=0))
        self.weight = shards[0]  # The stock code asks for its device.

    def forward(self, rows: Tensor) -> Tensor:
        unique_rows, inverse = rows.unique(return_inverse=True)
        boundaries = torch.searchsorted(unique_rows, torch.tensor(self._starts[1:], dtype=torch.long))
        embeddings = []
        for shard, start, shard_rows in zip(
            self._shards, self._starts, unique_rows.tensor_split(boundaries), strict=True
        ):
            embeddings.append(shard[shard_rows - start])
        return torch.cat(embeddings)[inverse]


def _shards_in_order(tensors: Mapping[str, Tensor]) -> list[Tensor]:
    """Returns the table's tensors, of which the files hold either one or several numbered ones."""
    numbered_keys = []
    for key in tensors:
        match = re.fullmatch(r"ngram_embedding\.(?:shard_(\d+)\.)?weight", key)
        if match:
            numbered_keys.append((int(match[1] or 0), key))
    return [tensors[key] for _, key in sorted(numbered_keys)]


class NgramTable:
    """Wraps the stock module, which hashes the ids. It is no module, so no engine, device or checkpoint meets it."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock
        self.earlier_ids = stock.context_len

    def open(self, text: Any, tensors: Mapping[str, Tensor], name: str) -> None:
        """Connects the table to `tensors`, which the files hold under the stock module's `name`.

        `text` is the model's true config. The stock module was built from one with a tiny table.
        """
        stock = self._stock
        width = stock.ngram_embedding.embedding_dim
        with torch.device("meta"):
            full_size = type(stock)(text, width * stock.ngram_heads, stock.layer_idx, stock.ple_layer_index)
        stock.ngram_heads_vocab_sizes = torch.tensor(full_size.head_vocab_sizes)
        stock.ngram_heads_offsets = torch.tensor(full_size.head_offsets)
        for buffer in dict(stock.named_buffers()).keys() & tensors.keys():
            setattr(stock, buffer, tensors[buffer])

        shards = _shards_in_order(tensors)
        rows = sum(len(shard) for shard in shards if shard.shape[1:] == (width,))
        needed_rows = full_size.ngram_embedding.num_embeddings
        if rows != needed_rows:
            raise ModelError(
                f"The weights hold {rows:,} rows of {name}ngram_embedding, and the model's config needs "
                f"{needed_rows:,} that are {width} wide. Copy or download the model again."
            )
        stock.ngram_embedding = _MappedEmbedding(shards)

    def look_up(self, pieces: list[Tensor]) -> Tensor:
        """Returns the embeddings of all but the first `earlier_ids` of each piece's ids, end to end.

        An id of -1 stands before the start of a sample, and gives zeros.
        """
        ids = torch.cat(pieces)
        is_before_start = ids < 0
        embeddings = self._stock(ids.masked_fill(is_before_start, self._stock.eos_token_id)[None], None)[0]
        embeddings.masked_fill_(is_before_start[:, None], 0)
        by_piece = embeddings.split([len(piece) for piece in pieces])
        return torch.cat([rows[self.earlier_ids :] for rows in by_piece])
