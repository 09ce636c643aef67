"""The kinds of layers that a model has, and what each one needs from other ranks."""

from dataclasses import dataclass
from typing import Any

from mmsp.ui.elements import box, colour, lane, section
from mmsp_models.families.text import windowed_layers

FULL, WINDOW, INDEXED, LINEAR = "full attention", "a sliding window", "sparse attention", "linear attention"


@dataclass(frozen=True)
class Layers:
    kinds: list[str]
    reach: int  # The tokens that a window or an indexer leaves a query.

    @classmethod
    def of(cls, text: Any) -> "Layers":
        """From a text model's config."""
        windowed, names = windowed_layers(text), {"linear_attention": LINEAR, "indexed_attention": INDEXED}
        stated = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        names |= {"sliding_attention": WINDOW} if windowed else {}
        reach = text.sliding_window if windowed else getattr(text, "indexer_budget", 0)
        return cls([names.get(name, FULL) for name in stated], reach)

    @property
    def widest(self) -> str:
        """The kind that sees most of a long sample."""
        return next(kind for kind in (FULL, INDEXED, WINDOW, LINEAR) if kind in self.kinds)


def layer_kinds(layers: Layers) -> str:
    meanings = {
        FULL: "A token attends to all earlier ones, so keys travel between the ranks.",
        WINDOW: f"A token attends to the last {layers.reach:,}, and a rank fetches only those.",
        INDEXED: f"An indexer scores all earlier tokens, and a token attends to the best {layers.reach:,}.",
        LINEAR: "They have no mask. One state passes from each span to the next, whatever their length.",
    }
    fills, total = {kind: colour(number) for number, kind in enumerate(meanings)}, len(layers.kinds)
    boxes = [box(number, number + 1, total, fill=fills[kind]) for number, kind in enumerate(layers.kinds)]
    notes = "".join(
        f'<p class="note"><span class="key" style="background:{fills[kind]}"></span>'
        f"{count} of {total} layers have {kind}. {meaning}</p>"
        for kind, meaning in meanings.items()
        if (count := layers.kinds.count(kind))
    )
    return section("Layers", lane("layers", boxes) + notes)
