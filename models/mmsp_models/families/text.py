"""Qwen3, Qwen2 and Llama. Every other family is a subclass that says where it differs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from mmsp_models.layers.attention import AttentionLayer
from mmsp_models.layers.decoder import DecoderLayer
from mmsp_models.layers.experts import is_experts
from mmsp_models.layers.mixers import Mixers
from mmsp_models.layers.recomputing import DividedStash, LayerInputs
from mmsp_models.layers.tensor_group import TensorGroup
from mmsp_models.sizes import ModelSizes, Recomputation, Shape

Heads = tuple[int, int, int]  # Query heads, KV heads, and their size.


def count_weights(*modules: nn.Module) -> int:
    return sum(parameter.numel() for module in modules for parameter in module.parameters())


def _count_trained(module: nn.Module | None) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.requires_grad) if module else 0


def any_trains(parameters: Iterable[Tensor]) -> bool:
    return any(parameter.requires_grad for parameter in parameters)


def head_size(text_config: Any) -> int:
    return getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads


def windowed_layers(text_config: Any) -> int:
    """Qwen3's mixtures of experts have a sliding window in all layers or in none."""
    if not getattr(text_config, "sliding_window", None):
        return 0
    kinds = getattr(text_config, "layer_types", None)
    if hasattr(type(text_config), "max_window_layers"):
        return kinds.count("sliding_attention") if kinds else 0
    return text_config.num_hidden_layers * hasattr(type(text_config), "use_sliding_window")


class Stage(NamedTuple):
    """The layers that a rank runs, which without a pipeline are all."""

    layers: range
    all_layers: int
    follows_training: bool = False  # Whether an earlier stage needs a gradient.

    @property
    def is_first(self) -> bool:
        return self.layers.start == 0

    @property
    def is_last(self) -> bool:
        return self.layers.stop == self.all_layers


class Family(nn.Module):
    """Wraps a stock `transformers` model, whose layers it replaces with ones that call the same parts."""

    auto_class = AutoModelForCausalLM
    conversions = ""  # The entry of transformers' conversion mapping that knows former names of its tensors.
    least_head_size = 8  # Of a shrunk copy.
    selects_keys = False  # Whether an indexer chooses what its attention sees.
    feature_layers = 0  # The first layers, after each of which the tower's features are added again.
    tensor_group, first_word = (
        TensorGroup(),
        0,
    )  # Under tensor parallelism, where this rank's part of the vocabulary starts.

    def __init__(self, model: Any, recompute: bool) -> None:
        super().__init__()
        self.model = model
        self.v_head: nn.ModuleDict | None = None
        stock = self.decoder.layers
        layers = (self._layer_class(layer)(layer, n, recompute, layer is stock[-1]) for n, layer in enumerate(stock))
        self.decoder.layers = nn.ModuleList(layers)
        self.stage = Stage(range(len(stock)), len(stock))

    def _layer_class(self, stock: Any) -> type[DecoderLayer]:
        return AttentionLayer

    @property
    def decoder(self) -> Any:
        return self.model.model

    @property
    def tower(self) -> Any:
        return None

    @property
    def head_weight(self) -> Tensor:
        return self.model.lm_head.weight

    @property
    def stream_width(self) -> int:
        """Of the hidden states between two layers."""
        return self.decoder.config.hidden_size

    @property
    def feature_width(self) -> int:
        return self.decoder.config.hidden_size * (1 + self.feature_layers)

    def experts(self) -> list[nn.Module]:
        """The modules that hold a layer's routed experts."""
        return list(filter(is_experts, self.decoder.modules()))

    def add_value_head(self) -> None:
        """A reward model's, named as in LLaMA-Factory's `value_head.safetensors`. It takes the place of `lm_head`."""
        self.v_head = nn.ModuleDict({"summary": nn.Linear(self.head_weight.size(1), 1, device="meta")})
        if self.head_weight is not self.decoder.embed_tokens.weight:
            self.model.lm_head.requires_grad_(False)

    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor,
        media: tuple[Tensor, Tensor] | None,
        scored_rows: Tensor,
        mixers: Mixers,
        every_row: bool = False,
        recomputation: Recomputation = Recomputation(),  # noqa: B008
        arrived: Tensor | None = None,
    ) -> Tensor:
        """[scored rows, hidden] after the last norm. `media` holds the rows of media tokens, and their features.

        With `every_row` the last layer runs on all tokens too, as a balancing loss needs. In a pipeline, a stage
        starts from the hidden states that have `arrived`, and all but the last give [tokens, stream width].
        """
        # A later stage's only tell the stock decoder the shape and the type.
        embeddings = self._embed(ids) if arrived is None else arrived.detach()[:, : self.decoder.config.hidden_size]
        extra: dict[str, Any] = {}
        if media:
            features, extra = self._split_features(*media)
            if arrived is None:
                # Also with no rows: that is how a blank picture's features enter the graph, with zero gradient.
                embeddings = embeddings.index_copy(0, media[0], features.to(embeddings.dtype))
        extra |= self._decoder_arguments(ids) | {"every_row": every_row, "recomputation": recomputation}
        extra["arrived"] = arrived if arrived is None else arrived[None]
        if torch.is_grad_enabled():
            stash = DividedStash(mixers.stash, self.tensor_group) if self.tensor_group.size > 1 else mixers.stash
            extra["inputs"] = LayerInputs(stash, recomputation.input_stride, self.stage.layers.start)
        inputs = {"inputs_embeds": embeddings[None], "position_ids": self._position_ids(positions), "use_cache": False}
        output = self.decoder(**inputs, mixers=mixers, **{"output_rows": scored_rows} | extra)
        hidden = output.last_hidden_state.squeeze(0)
        return hidden[scored_rows] if "output_rows" in extra and self.stage.is_last else hidden

    def _embed(self, ids: Tensor) -> Tensor:
        if self.tensor_group.size == 1:
            return self.decoder.embed_tokens(ids)
        own = (ids := ids - self.first_word).clamp(0, len(self.decoder.embed_tokens.weight) - 1)
        return self.tensor_group.sum(self.decoder.embed_tokens(own) * (own == ids)[:, None])

    def _split_features(self, rows: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The embeddings among the tower's features, and the decoder's arguments for the rest."""
        return features, {}

    def _decoder_arguments(self, ids: Tensor) -> dict[str, Any]:
        return {}

    def never_trained(self) -> list[nn.Module]:
        return []

    @staticmethod
    def empty_config(text: Any) -> None:
        """Changes the text config from which the empty model is built."""

    def open_tables(self, text: Any, tensors_under: Callable[[str], Mapping[str, Tensor]]) -> None:
        """For weights that stay in their files. `text` is the true config, and the function takes a name's start."""

    def _position_ids(self, positions: Tensor) -> Tensor:
        return positions[:1]

    def attention_heads(self) -> list[Heads]:
        """The decoder's, and then any tower's."""
        text = self.decoder.config
        return [(text.num_attention_heads, text.num_key_value_heads, head_size(text))]

    @staticmethod
    def count_experts(text: Any) -> int:
        """The routed ones of a layer. `text` is the text model's config."""
        return 0

    @staticmethod
    def mlp_width(text: Any) -> int:
        """Of all the MLPs together that a token passes in one layer."""
        return text.intermediate_size

    @classmethod
    def token_cost(cls, text: Any) -> float:
        """A token's work outside attention, in query-key pairs."""
        width, kv_width = (heads * head_size(text) for heads in (text.num_attention_heads, text.num_key_value_heads))
        cost = text.hidden_size * (2 * width + 2 * kv_width + 3 * cls.mlp_width(text)) / (2 * width)
        # A window's work does not grow with the length, so it counts as the token's own.
        share = (windowed := windowed_layers(text)) / text.num_hidden_layers
        return (cost + share * text.sliding_window) / max(1 - share, 1e-3) if windowed else cost

    def sizes(self) -> ModelSizes:
        """No engine may hold the model yet."""
        text, layers, (heads, kv_heads, size) = self.decoder.config, self.decoder.layers, self.attention_heads()[0]
        parts = self.tower, self.decoder.embed_tokens, *layers, self.v_head or self.model.lm_head
        return ModelSizes(
            layers=len(layers),
            hidden=text.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=size,
            mlp=self.mlp_width(text),
            tile_width=max(layer.tile_width for layer in layers),
            norms_heads=any(name.endswith("q_norm") for name, _ in layers.named_modules()),
            sparse_layers=windowed_layers(text),
            window=text.sliding_window if windowed_layers(text) else 0,
            vocabulary=1 if self.v_head else text.vocab_size,
            layer_weights=count_weights(layers) // len(layers),
            projection_weights=text.hidden_size * (heads + 2 * kv_heads) * size,
            outer_weights=count_weights(self) - count_weights(*layers, *filter(None, [self.tower])),
            trained_weights=_count_trained(self),
            embedding_weights=self.decoder.embed_tokens.weight.numel(),
            trained_by_part=tuple(map(_count_trained, parts)),
            decoder_trains=any_trains(max(layer.parameters(), key=Tensor.numel) for layer in layers),
        )

    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        """The keys of the text model's config that give it this shape."""
        return {
            "hidden_size": shape.hidden,
            "num_attention_heads": shape.heads,
            "num_key_value_heads": shape.kv_heads,
            "head_dim": shape.head_size,
            "intermediate_size": shape.mlp,
            "num_hidden_layers": shape.layers,
            "initializer_range": shape.initializer_range,
        }

    @staticmethod
    def rope_keys(shape: Shape) -> dict[str, Any]:
        """Those of its `rope_parameters`."""
        return {}

    @staticmethod
    def make_sensitive(model: nn.Module) -> None:
        """Changes a stock model's random weights where they would hide a fault of sharding."""
