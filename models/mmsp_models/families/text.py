"""Defines the family of Qwen3, Qwen2 and Llama. Every other family is a subclass that says where it differs."""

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


def count_trained(*modules: nn.Module) -> int:
    return sum(weight.numel() for module in modules for weight in module.parameters() if weight.requires_grad)


def any_trains(parameters: Iterable[Tensor]) -> bool:
    return any(parameter.requires_grad for parameter in parameters)


def head_size(text_config: Any) -> int:
    return getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads


def windowed_layers(text_config: Any) -> int:
    """Returns the number of layers that have a sliding window."""
    if not getattr(text_config, "sliding_window", None):
        return 0
    config_class = type(text_config)
    if hasattr(config_class, "max_window_layers"):
        layer_types = getattr(text_config, "layer_types", None) or []
        return layer_types.count("sliding_attention")
    # Qwen3's mixtures of experts have a sliding window in all layers or in none.
    return text_config.num_hidden_layers if hasattr(config_class, "use_sliding_window") else 0


class Stage(NamedTuple):
    """Names the layers that a rank runs, which without a pipeline are all."""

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
    least_head_size = 8  # The head size of a shrunk copy.
    selects_keys = False  # Whether an indexer chooses what its attention sees.
    feature_layers = 0  # The first layers, after each of which the tower's features are added again.
    tensor_group = TensorGroup()
    first_word = 0  # Under tensor parallelism, this rank's part of the vocabulary starts at this id.

    def __init__(self, model: Any, recompute: bool) -> None:
        super().__init__()
        self.model = model
        self.v_head: nn.ModuleDict | None = None
        layer_count = len(self.decoder.layers)
        layers = []
        for number, stock in enumerate(self.decoder.layers):
            layer_class = self._layer_class(stock)
            layers.append(layer_class(stock, number, recompute, is_last=number == layer_count - 1))
        self.decoder.layers = nn.ModuleList(layers)
        self.stage = Stage(layers=range(layer_count), all_layers=layer_count)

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
        """Returns the width of the hidden states between two layers."""
        return self.decoder.config.hidden_size

    @property
    def feature_width(self) -> int:
        """Returns the values that the tower gives for one token: its embedding, and any DeepStack features."""
        return self.decoder.config.hidden_size * (1 + self.feature_layers)

    def experts(self) -> list[nn.Module]:
        """Returns the modules that each hold one layer's routed experts."""
        return [module for module in self.decoder.modules() if is_experts(module)]

    def add_value_head(self) -> None:
        """Adds a reward model's head in the place of `lm_head`, named as in LLaMA-Factory's files."""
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
        received: Tensor | None = None,
    ) -> Tensor:
        """Returns [scored rows, hidden] after the last norm. `media` holds the media tokens' rows and features.

        With `every_row` the last layer runs on all tokens too, as a balancing loss needs. In a pipeline, a later stage
        starts from the hidden states that it has `received`, and all but the last return [tokens, stream width].
        """
        if received is None:
            embeddings = self._embed(ids)
        else:
            # After the first stage the embeddings are a placeholder. The decoder reads only their shape and dtype.
            embeddings = received.detach()[:, : self.decoder.config.hidden_size]

        # The stock decoder hands these on to every layer.
        layer_arguments: dict[str, Any] = {
            "mixers": mixers,
            "output_rows": scored_rows,
            "every_row": every_row,
            "recomputation": recomputation,
        }
        if media:
            media_rows, features = media
            media_embeddings, feature_arguments = self._split_features(media_rows, features)
            layer_arguments |= feature_arguments
            if received is None:
                # This runs even with no rows: so a blank picture's features enter the graph, with zero gradient.
                embeddings = embeddings.index_copy(0, media_rows, media_embeddings.to(embeddings.dtype))
        layer_arguments["received"] = None if received is None else received[None]
        if torch.is_grad_enabled():
            stash = DividedStash(mixers.stash, self.tensor_group) if self.tensor_group.size > 1 else mixers.stash
            layer_arguments["inputs"] = LayerInputs(stash, recomputation.input_stride, self.stage.layers.start)

        output = self.decoder(
            inputs_embeds=embeddings[None],
            position_ids=self._position_ids(positions),
            use_cache=False,
            **self._decoder_arguments(ids),
            **layer_arguments,
        )
        hidden = output.last_hidden_state.squeeze(0)
        if self.stage.is_last and layer_arguments["output_rows"] is None:
            return hidden[scored_rows]
        return hidden

    def _embed(self, ids: Tensor) -> Tensor:
        embedding = self.decoder.embed_tokens
        if self.tensor_group.size == 1:
            return embedding(ids)
        # Each rank embeds the ids in its part of the vocabulary, and contributes zeros for the others.
        shifted_ids = ids - self.first_word
        local_ids = shifted_ids.clamp(0, len(embedding.weight) - 1)
        local_mask = (local_ids == shifted_ids)[:, None]
        return self.tensor_group.sum(embedding(local_ids) * local_mask)

    def _split_features(self, rows: Tensor, features: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """Returns the embeddings among the tower's features, and the layers' arguments that bring in the rest."""
        return features, {}

    def _decoder_arguments(self, ids: Tensor) -> dict[str, Any]:
        """Returns any further arguments that this family's stock decoder needs."""
        return {}

    def never_trained(self) -> list[nn.Module]:
        return []

    @staticmethod
    def empty_config(text: Any) -> None:
        """Changes the text config from which the empty model is built."""

    def open_tables(self, text: Any, tensors_under: Callable[[str], Mapping[str, Tensor]]) -> None:
        """Connects the weights that stay in their files.

        `text` is the true text config, and `tensors_under` returns the stored tensors whose names have a given start.
        """

    def _position_ids(self, positions: Tensor) -> Tensor:
        return positions[:1]

    def attention_heads(self) -> list[Heads]:
        """Returns the decoder's heads, and then those of any tower."""
        text = self.decoder.config
        return [(text.num_attention_heads, text.num_key_value_heads, head_size(text))]

    @staticmethod
    def count_experts(text: Any) -> int:
        """Returns the number of routed experts in a layer. `text` is the text model's config."""
        return 0

    @staticmethod
    def mlp_width(text: Any) -> int:
        """Returns the width of all the MLPs together that a token passes in one layer."""
        return text.intermediate_size

    @classmethod
    def token_cost(cls, text: Any) -> float:
        """Returns a token's work outside attention, counted in query-key pairs."""
        width = text.num_attention_heads * head_size(text)
        kv_width = text.num_key_value_heads * head_size(text)
        layer_weights = text.hidden_size * (2 * width + 2 * kv_width + 3 * cls.mlp_width(text))
        cost = layer_weights / (2 * width)  # A pair costs as much as that many weights.
        windowed_share = windowed_layers(text) / text.num_hidden_layers
        if not windowed_share:
            return cost
        # A window's work does not grow with the length, so it counts as the token's own.
        dense_share = max(1 - windowed_share, 1e-3)
        return (cost + windowed_share * text.sliding_window) / dense_share

    def sizes(self) -> ModelSizes:
        """Measures the model for the planner. No engine may hold it yet."""
        text = self.decoder.config
        layers = self.decoder.layers
        heads, kv_heads, size = self.attention_heads()[0]
        towers = [] if self.tower is None else [self.tower]
        head = self.v_head or self.model.lm_head
        trained_by_part = (
            count_trained(*towers),
            count_trained(self.decoder.embed_tokens),
            *(count_trained(layer) for layer in layers),
            count_trained(head),
        )
        largest_weights = [max(layer.parameters(), key=Tensor.numel) for layer in layers]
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
            outer_weights=count_weights(self) - count_weights(*layers, *towers),
            trained_weights=count_trained(self),
            embedding_weights=self.decoder.embed_tokens.weight.numel(),
            trained_by_part=trained_by_part,
            decoder_trains=any_trains(largest_weights),
        )

    @classmethod
    def text_keys(cls, shape: Shape) -> dict[str, Any]:
        """Returns the keys of the text model's config that give it this shape."""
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
        """Returns the keys of the text model's `rope_parameters` that depend on the shape."""
        return {}

    @staticmethod
    def make_sensitive(model: nn.Module) -> None:
        """Changes a stock model's random weights where they would hide a fault of sharding."""
