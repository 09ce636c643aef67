"""One adapter per family: where its parts are, and how they are called."""

from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


class TextAdapter(nn.Module):
    """Qwen3, Qwen2 and Llama."""

    auto_class = AutoModelForCausalLM

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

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
    def head_weight(self) -> torch.Tensor:
        return self.model.lm_head.weight

    def hidden_states(
        self, ids: torch.Tensor, positions: torch.Tensor, features: torch.Tensor | None, rows: torch.Tensor, attend: Any
    ) -> torch.Tensor:
        """[tokens, hidden] after the last norm. `features` replace the tokens at `rows`; positions are [3, tokens]."""
        embeddings = self.decoder.embed_tokens(ids)
        if features is not None:
            # Also with no rows: that is how a dummy picture's features enter the graph, with zero gradient.
            embeddings = embeddings.index_copy(0, rows, features.to(embeddings.dtype))
        output = self.decoder(
            inputs_embeds=embeddings[None], position_ids=self._position_ids(positions), use_cache=False, attend=attend
        )
        return output.last_hidden_state.squeeze(0)

    def _position_ids(self, positions: torch.Tensor) -> torch.Tensor:
        return positions[:1]


class QwenVLAdapter(TextAdapter):
    """Qwen2-VL and Qwen2.5-VL."""

    auto_class = AutoModelForImageTextToText

    @property
    def decoder(self) -> Any:
        return self.model.model.language_model

    @property
    def tower(self) -> Any:
        return self.model.model.visual

    @property
    def projectors(self) -> list[nn.Module]:
        return [self.tower.merger]

    def encode(self, pixels: torch.Tensor, grids: torch.Tensor, attend: Any) -> torch.Tensor:
        """[tokens, hidden] from [patches, values], where `grids` lists each piece's units, patch rows and columns."""
        return self.tower(pixels, grid_thw=grids, attend=attend).pooler_output

    def _position_ids(self, positions: torch.Tensor) -> torch.Tensor:
        return positions[:, None]


def adapter_class(config: Any) -> type[TextAdapter]:
    return QwenVLAdapter if hasattr(config, "vision_config") else TextAdapter
