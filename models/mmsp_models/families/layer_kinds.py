"""The kinds of layers that a model has, by what a token attends to in each."""

from dataclasses import dataclass
from typing import Any

from mmsp_models.families.text import windowed_layers

FULL, WINDOW, INDEXED, LINEAR = "full attention", "a sliding window", "sparse attention", "linear attention"


@dataclass(frozen=True)
class Layers:
    kinds: list[str]
    window: int  # The tokens that a window or an indexer leaves a query.

    @classmethod
    def of(cls, text: Any) -> "Layers":
        """From a text model's config."""
        windowed, names = windowed_layers(text), {"linear_attention": LINEAR, "indexed_attention": INDEXED}
        stated = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        names |= {"sliding_attention": WINDOW} if windowed else {}
        window = text.sliding_window if windowed else getattr(text, "indexer_budget", 0)
        return cls([names.get(name, FULL) for name in stated], window)

    @property
    def widest(self) -> str:
        """The kind that sees most of a long sample."""
        return next(kind for kind in (FULL, INDEXED, WINDOW, LINEAR) if kind in self.kinds)
