"""Divides a model into pipeline stages of consecutive layers. The first has the tower too, and the last the head."""

from typing import Any

from torch import Tensor, nn

from mmsp_models.errors import ModelError
from mmsp_models.families.text import Family, Stage, any_trains


class _LayerPlaceholder(nn.Module):
    """Holds the place of another stage's layer, so that the local layers keep their numbers."""

    def __init__(self, is_earlier: bool) -> None:
        super().__init__()
        self._is_earlier = is_earlier

    def forward(self, hidden: Tensor, *, received: Tensor, **_: Any) -> Tensor:
        return received if self._is_earlier else hidden


def check_pipeline_size(family: Family, size: int) -> None:
    layers = len(family.decoder.layers)
    if size > layers:
        raise ModelError(f"pipeline_parallel_size {size} is more than the model's {layers} layers.")


def keep_layers(family: Family, layers: range) -> list[Tensor]:
    """Drops all that the stage with these layers does not need.

    Returns a tied embedding if this is one of the two stages that each hold it, and otherwise nothing.
    """
    decoder = family.decoder
    stage = Stage(layers, all_layers=len(decoder.layers), follows_training=_trains_before(family, layers.start))
    family.stage = stage
    for number in range(len(decoder.layers)):
        if number not in layers:
            decoder.layers[number] = _LayerPlaceholder(is_earlier=number < layers.start)
    tied_weights = _drop_embedding_and_head(family, stage)
    if not stage.is_first and family.tower is not None:
        family.model.model.visual = None
    if not stage.is_last:
        family.v_head = None
        for name, child in decoder.named_children():
            if name not in ("layers", "embed_tokens") and list(child.parameters()):
                setattr(decoder, name, nn.Identity())  # This is the last norm.
    return tied_weights


def _trains_before(family: Family, first_layer: int) -> bool:
    """Returns whether anything trains in the stages before the one that starts at `first_layer`."""
    if first_layer == 0:
        return False
    modules = [family.decoder.embed_tokens, *family.decoder.layers[:first_layer]]
    if family.tower is not None:
        modules.append(family.tower)
    return any(any_trains(module.parameters()) for module in modules)


def _drop_embedding_and_head(family: Family, stage: Stage) -> list[Tensor]:
    """Drops each of the two unless the stage needs it. Returns the tied weight if another stage holds it too."""
    embedding = family.decoder.embed_tokens.weight
    if family.head_weight is not embedding:
        if not stage.is_first:
            family.decoder.embed_tokens = None
        if not stage.is_last:
            family.model.lm_head = None
        return []
    # A tied weight has the embedding's name in a checkpoint, so the head does not go without it.
    uses_lm_head = not family.v_head
    if stage.is_first or (stage.is_last and uses_lm_head):
        return [embedding] if uses_lm_head else []
    family.decoder.embed_tokens = None
    family.model.lm_head = None
    return []
