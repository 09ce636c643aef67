"""Pipeline parallelism: a stage has some consecutive layers. The first has the tower too, and the last the head."""

from typing import Any

from torch import Tensor, nn

from mmsp_models.errors import ModelError
from mmsp_models.families.text import Family, Stage, any_trains


class _Elsewhere(nn.Module):
    """Holds the place, and so the others' numbers, of a layer of another stage."""

    def __init__(self, is_earlier: bool) -> None:
        super().__init__()
        self._is_earlier = is_earlier

    def forward(self, hidden: Tensor, *, arrived: Tensor, **_: Any) -> Tensor:
        return arrived if self._is_earlier else hidden


def check_pipeline_size(family: Family, size: int) -> None:
    if size > (layers := len(family.decoder.layers)):
        raise ModelError(f"pipeline_parallel_size {size} is more than the model's {layers} layers.")


def keep_layers(family: Family, own: range) -> list[Tensor]:
    """Drops the rest. Returns a tied embedding if this is one of the two stages that each hold it."""
    decoder, embedding = family.decoder, family.decoder.embed_tokens.weight
    earlier = [decoder.embed_tokens, *filter(None, [family.tower]), *decoder.layers[: own.start]]
    follows_training = own.start > 0 and any(any_trains(module.parameters()) for module in earlier)
    family.stage = stage = Stage(own, len(decoder.layers), follows_training)
    for number in set(range(len(decoder.layers))) - set(own):
        decoder.layers[number] = _Elsewhere(number < own.start)
    is_tied = family.head_weight is embedding
    # A tied weight has the embedding's name in a checkpoint, so the head does not go without it.
    has_tied = is_tied and (stage.is_first or (stage.is_last and not family.v_head))
    if not (has_tied or stage.is_first):
        decoder.embed_tokens = None
    if not (has_tied if is_tied else stage.is_last):
        family.model.lm_head = None
    if not stage.is_first and family.tower is not None:
        family.model.model.visual = None
    is_shared = has_tied and not family.v_head
    if not stage.is_last:
        family.v_head = None
        for name, child in decoder.named_children():
            if name not in ("layers", "embed_tokens") and list(child.parameters()):
                setattr(decoder, name, nn.Identity())  # The last norm.
    return [embedding] * is_shared
