"""One adapter per family: where its parts are, and how they are called."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from mmsp_models.layers.decoder import DecoderLayer, PatchProjection, TowerBlock
from mmsp_models.layers.tower import Chunk, run_in_chunks


class TextAdapter(nn.Module):
    """Qwen3, Qwen2 and Llama."""

    auto_class = AutoModelForCausalLM

    def __init__(self, model: Any, recompute: bool) -> None:
        super().__init__()
        self.model = model
        self.v_head: nn.ModuleDict | None = None
        layers = self.decoder.layers
        self.decoder.layers = nn.ModuleList(DecoderLayer(layer, recompute, layer is layers[-1]) for layer in layers)

    @property
    def decoder(self) -> Any:
        return self.model.model

    @property
    def tower(self) -> Any:
        return None

    @property
    def projectors(self) -> list[nn.Module]:
        """The parts of the tower that `freeze_multi_modal_projector` governs."""
        return []

    @property
    def head_weight(self) -> Tensor:
        return self.model.lm_head.weight

    def add_value_head(self) -> None:
        """A reward model's, named as in LLaMA-Factory's `value_head.safetensors`. The vocabulary head then idles."""
        self.v_head = nn.ModuleDict({"summary": nn.Linear(self.head_weight.size(1), 1, device="meta")})
        if self.head_weight is not self.decoder.embed_tokens.weight:
            self.model.lm_head.requires_grad_(False)

    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor,
        features: Tensor | None,
        media_rows: Tensor,
        scored_rows: Tensor,
        attend: Any,
    ) -> Tensor:
        """[scored rows, hidden] after the last norm. `features` replace the tokens at `media_rows`."""
        embeddings = self.decoder.embed_tokens(ids)
        extra: dict[str, Any] = {}
        if features is not None:
            features, extra = self._unpack(features, media_rows)
            # Also with no rows: that is how a blank picture's features enter the graph, with zero gradient.
            embeddings = embeddings.index_copy(0, media_rows, features.to(embeddings.dtype))
        output = self.decoder(
            inputs_embeds=embeddings[None],
            position_ids=self._position_ids(positions),
            use_cache=False,
            attend=attend,
            **{"kept_rows": scored_rows} | extra,
        )
        hidden = output.last_hidden_state.squeeze(0)
        return hidden[scored_rows] if "kept_rows" in extra else hidden

    def _unpack(self, features: Tensor, rows: Tensor) -> tuple[Tensor, dict[str, Any]]:
        """The embeddings among the tower's features, and the decoder's arguments for the rest."""
        return features, {}

    def _position_ids(self, positions: Tensor) -> Tensor:
        return positions[:1]


class QwenVLAdapter(TextAdapter):
    """Qwen2-VL and Qwen2.5-VL."""

    auto_class = AutoModelForImageTextToText

    def __init__(self, model: Any, recompute: bool) -> None:
        super().__init__(model, recompute)
        self.tower.patch_embed.proj = PatchProjection(self.tower.patch_embed.proj)
        self.tower.blocks = nn.ModuleList(TowerBlock(block, recompute) for block in self.tower.blocks)
        run_in_chunks(self.tower)

    @property
    def decoder(self) -> Any:
        return self.model.model.language_model

    @property
    def tower(self) -> Any:
        return self.model.model.visual

    @property
    def projectors(self) -> list[nn.Module]:
        return [self.tower.merger]

    def encode(self, anchor: Tensor, chunks: Sequence[Chunk], attention: Callable[[], Any], recompute: bool) -> Tensor:
        """[tokens, feature size] of all the chunks."""
        return self.tower(anchor, chunks=chunks, attention=attention, recompute=recompute)

    def _position_ids(self, positions: Tensor) -> Tensor:
        return positions[:, None]


class Qwen3VLAdapter(QwenVLAdapter):
    """Its tower also gives deepstack features, which the first layers add to a rank's own media tokens."""

    def _unpack(self, features: Tensor, rows: Tensor) -> tuple[Tensor, dict[str, Any]]:
        embeddings, *deepstack = features.split(self.decoder.config.hidden_size, dim=1)

        def add(layer: int, hidden: Tensor) -> Tensor:
            # By index: the stock decoder adds them through a mask, which makes the host wait for a GPU.
            return hidden.index_add(1, rows, deepstack[layer][None].to(hidden.dtype)) if deepstack[layer:] else hidden

        extra: dict[str, Any] = {"after_layer": add}
        # A last layer that is followed by such features must keep all its rows.
        return embeddings, extra | ({"kept_rows": None} if len(deepstack) >= len(self.decoder.layers) else {})


def adapter_class(config: Any) -> type[TextAdapter]:
    if config.model_type == "qwen3_vl":
        return Qwen3VLAdapter
    return QwenVLAdapter if hasattr(config, "vision_config") else TextAdapter
