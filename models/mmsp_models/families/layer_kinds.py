"""Sorts a model's layers into kinds, by what a token attends to in each."""

from dataclasses import dataclass
from typing import Any

from mmsp_models.families.text import windowed_layers

FULL = "full attention"
WINDOW = "a sliding window"
INDEXED = "sparse attention"
LINEAR = "linear attention"


@dataclass(frozen=True)
class Layers:
    kinds: list[str]
    window: int  # The tokens that a window or an indexer leaves a query.

    @classmethod
    def of(cls, text: Any) -> "Layers":
        """Reads the layers' kinds from a text model's config."""
        kinds = {"linear_attention": LINEAR, "indexed_attention": INDEXED}
        if windowed_layers(text):
            kinds["sliding_attention"] = WINDOW
            window = text.sliding_window
        else:
            window = getattr(text, "indexer_budget", 0)
        # A config without `layer_types` has its window, if any, in all layers.
        layer_types = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        return cls([kinds.get(layer_type, FULL) for layer_type in layer_types], window)

    @property
    def widest(self) -> str:
        """Returns the model's kind of layer that sees most of a long sample."""
        return next(kind for kind in (FULL, INDEXED, WINDOW, LINEAR) if kind in self.kinds)
