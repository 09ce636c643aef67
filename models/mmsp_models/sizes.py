"""Describes the sizes of a model: of a small random one, of a real one for planning, and of its tiles."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

# A tile's widest activation has this many values: what stays in a CPU's cache, or what keeps a GPU busy.
_TILE_VALUES = {"cpu": 2**21, "gpu": 2**28}
_LOGITS_PER_CHUNK = 2**27  # 512 MiB in fp32.


def tile_rows(width: int, on_cpu: bool) -> int:
    """Returns the tokens in a tile whose widest activation has `width` values for each token."""
    return max(1, _TILE_VALUES["cpu" if on_cpu else "gpu"] // width)


def logit_rows(vocabulary: int) -> int:
    """Returns the number of tokens whose logits are computed at once."""
    return max(1, min(1024, _LOGITS_PER_CHUNK // vocabulary))


class SaveLevel(IntEnum):
    """Says what a decoder layer, or a tower that trains, saves for the backward pass. The rest is recomputed."""

    LEAST = 0  # A layer's input and its attention's output; a tower's pixels.
    MORE = 1  # Also the outputs of a layer's matmuls; the inputs and attention outputs of a tower's blocks.
    ALL = 2


class Recomputation(NamedTuple):
    """Says what one rank saves in one micro-batch. It changes time and memory, and no result."""

    first_more: float = math.inf  # The first layer at `SaveLevel.MORE` or above.
    first_all: float = math.inf  # The first layer at `SaveLevel.ALL`. It never comes before `first_more`.
    tower: SaveLevel = SaveLevel.LEAST
    projections: bool = True  # Whether a recomputed layer holds on to its q, k and v, or makes them a third time.
    input_stride: int = 1  # Only one in this many layers saves its input.
    weights: bool = False  # Whether sharded weights stay gathered until the step ends.

    def of_layer(self, number: int) -> SaveLevel:
        if number >= self.first_all:
            return SaveLevel.ALL
        if number >= self.first_more:
            return SaveLevel.MORE
        return SaveLevel.LEAST


class DeltaHeads(NamedTuple):
    """Describes a linear attention layer's heads. A key head serves several value heads, each with a state."""

    key_heads: int = 0
    value_heads: int = 0
    key_size: int = 0
    value_size: int = 0
    convolution_width: int = 0

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def qkv_width(self) -> int:
        return 2 * self.key_width + self.value_width

    @property
    def state_values(self) -> int:
        return self.value_width * self.key_size

    def divided(self, ranks: int) -> "DeltaHeads":
        return self._replace(key_heads=self.key_heads // ranks, value_heads=self.value_heads // ranks)

    def tile_rows(self, on_cpu: bool) -> int:
        """Returns the tokens in a tile of the recurrence. They are few, as it saves many fp32 tensors."""
        return tile_rows(4 * self.qkv_width, on_cpu)


class IndexHeads(NamedTuple):
    """Describes an indexer, which selects `budget` tokens for each query, in blocks of `block` tokens."""

    heads: int = 0
    head_size: int = 0
    budget: int = 0
    block: int = 1

    @property
    def pair_flops(self) -> float:
        """Returns the indexer's FLOPs for one query and one earlier token."""
        if not self.heads:
            return 0
        score_flops = 2 * self.heads * self.head_size
        memory_flops = 1000  # Writing and reading a score takes a GPU about as long as this many.
        return (score_flops + memory_flops) / self.block

    @property
    def token_cost(self) -> float:
        """Returns the cost of one query's attention over its selection, in dense attention's query-key pairs.

        It is an estimate. Each query reads its own keys, so memory sets the pace.
        """
        return 16 * self.budget


@dataclass(frozen=True)
class Shape:
    """Describes a model with random weights. Each family turns it into the keys of its own config."""

    hidden: int = 64
    heads: int = 4
    kv_heads: int = 2
    mlp: int = 96
    layers: int = 2
    vocabulary: int = 0  # The tokenizer's size, if that is larger.
    tied: bool = False
    tower_hidden: int = 32
    tower_heads: int = 2
    tower_mlp: int = 48
    tower_blocks: int = 2
    deepstack: int = 2  # The layers that get DeepStack features, in a family that has them.
    delta_heads: tuple[int, int] = (1, 2)  # Linear attention's key and value heads, which are half as large as `heads`.
    experts: int = 6  # The routed experts of a layer, in a family that has them. Each is `mlp` wide.
    top_k: int = 2  # The experts that a token goes to.
    index_heads: int = 4  # The indexer's heads, in a family that has one.
    budget: int = 24  # The tokens that the indexer selects.
    ngram_rows: int = 200  # The rows for each head of an n-gram table.
    stated_head_size: int = 0  # Set where the heads together are not as wide as `hidden`.
    initializer_range: float = 0.02

    @property
    def head_size(self) -> int:
        return self.stated_head_size or self.hidden // self.heads


@dataclass(frozen=True, kw_only=True)
class ModelSizes:
    """Holds what a family tells the cost and memory models. Weights are counts of parameters."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp: int  # The MLP's width. With experts, it is the width of all that a token passes.
    tile_width: int  # The width of the widest activation in a tile.
    vocabulary: int  # It is 1 for a value head.
    layer_weights: int  # The weights of one layer, or their mean where layers differ.
    projection_weights: int  # The weights of one layer that come before its mixer.
    outer_weights: int  # The weights of the embedding and the head.
    trained_weights: int
    embedding_weights: int = 0  # The head has as many.
    trained_by_part: tuple[int, ...] = ()  # The trained weights of the tower, the embedding, each layer, and the head.
    decoder_trains: bool = True  # Whether the decoder's own matrices get gradients, which under LoRA they do not.
    gate_width: int = 0  # The width of attention's output gate.
    norms_heads: bool = False  # Whether each head's queries and keys pass a norm.
    delta_layers: int = 0  # The layers that are linear attention.
    delta_heads: DeltaHeads = DeltaHeads()  # noqa: RUF009
    sparse_layers: int = 0  # The attention layers in which a query meets at most `window` keys.
    window: int = 0  # The length of a sliding window, or the budget of an indexer.
    index: IndexHeads = IndexHeads()  # noqa: RUF009
    streams: int = 1  # The residual stream is this many times `hidden`.
    ngram_width: int = 0  # The values that a token gets from n-gram tables, which are not among the weights.
    ngram_tail_tokens: int = 0  # The earlier tokens that an n-gram layer's convolution reads, summed over those layers.
    experts: int = 0  # The routed experts of one layer.
    top_k: int = 0
    expert_layers: int = 0
    expert_weights: int = 0  # The part of `layer_weights` that is in routed experts.
    trained_expert_weights: int = 0  # The part of `trained_weights` that is in routed experts.
    tower_weights: int = 0
    projector_weights: int = 0  # The part of `tower_weights` that merges patches into tokens.
    tower_width: int = 0
    tower_blocks: int = 0
    tower_block_values: int = 0  # The values that a block saves for one patch if it recomputes nothing.
    tower_full_blocks: int = 0  # The blocks that attend over a whole image or frame pair, and not within windows.
    feature_width: int = 0  # The values that the tower gives for one token.
    tower_trains: bool = False
    tower_blocks_train: bool = False  # If they do not, at most the tower's projector trains.

    @property
    def attention_layers(self) -> int:
        return self.layers - self.delta_layers

    @property
    def dense_layers(self) -> int:
        """Returns the number of layers that attend to all earlier tokens."""
        return self.attention_layers - self.sparse_layers

    @property
    def used_layer_weights(self) -> float:
        """Returns the weights of one layer that one token meets, which leaves out the experts that it skips."""
        skipped_share = 1 - self.top_k / max(1, self.experts)
        return self.layer_weights - self.expert_weights * skipped_share

    @property
    def width(self) -> int:
        """Returns the width of all query heads together."""
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        """Returns the width of all key heads together. The values are as wide."""
        return self.kv_heads * self.head_size

    @property
    def weights(self) -> int:
        return self.layers * self.layer_weights + self.outer_weights + self.tower_weights
