"""Draws the kinds of layers that a model has, and what each one needs from other ranks."""

from mmsp.commands.preview.elements import box, colour, lane, section
from mmsp_models.families.layer_kinds import FULL, INDEXED, LINEAR, WINDOW, Layers


def layer_kinds(layers: Layers) -> str:
    meanings = {
        FULL: "A token attends to all earlier ones, so keys travel between the ranks.",
        WINDOW: f"A token attends to the last {layers.window:,}, and a rank fetches only those.",
        INDEXED: f"An indexer scores all earlier tokens, and a token attends to the best {layers.window:,}.",
        LINEAR: "They have no mask. One state passes from each span to the next, whatever their length.",
    }
    fills = {kind: colour(number) for number, kind in enumerate(meanings)}
    total = len(layers.kinds)
    boxes = [box(number, number + 1, total, fill=fills[kind]) for number, kind in enumerate(layers.kinds)]
    notes = []
    for kind, meaning in meanings.items():
        count = layers.kinds.count(kind)
        if count:
            key = f'<span class="key" style="background:{fills[kind]}"></span>'
            notes.append(f'<p class="note">{key}{count} of {total} layers have {kind}. {meaning}</p>')
    return section("Layers", lane("layers", boxes) + "".join(notes))
